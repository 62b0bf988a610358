"""Values as people type them: `128k`, `80%`, `$5`, `2m`, a URL with a trailing slash."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from proxy.errors import UserError

_AMOUNT = re.compile(r"(\d{1,3}(?:[,_ ]\d{3})+|\d+)(\.\d+)?\s*([a-z%]*)")
_TOKEN_UNITS = {"": 1, "tokens": 1, "k": 10**3, "m": 10**6}
_BYTE_UNITS = {"": 1, "b": 1} | {
    letter + ending: 1024**power for power, letter in enumerate("kmg", 1) for ending in ("", "b", "ib")
}
_SECOND_UNITS = {"": 1, "s": 1, "ms": Decimal("0.001"), "m": 60, "min": 60, "h": 3600}


def _amount(value: object, units: Mapping[str, int | Decimal], expected: str) -> Decimal:
    text = re.sub(r"^\.", "0.", str(value).strip().lower())
    if isinstance(value, float):
        text = format(Decimal(text), "f")
    found = _AMOUNT.fullmatch(text)
    if not found or found[3] not in units or re.match("0[,_ ]", text):
        raise ValueError(f"write {expected}")
    return Decimal(re.sub("[,_ ]", "", found[1]) + (found[2] or "")) * units[found[3]]


def parse_tokens(value: object) -> int:
    expected = "a whole number of tokens, such as 128000 or 128k"
    tokens = _amount(value, _TOKEN_UNITS, expected)
    # "128.000" means 128,000 in much of the world, and 128 elsewhere.
    if tokens != int(tokens) or tokens < 1 or re.fullmatch(r"\d+\.\d+", str(value).strip()):
        raise ValueError(f"write {expected}")
    return int(tokens)


def parse_share(value: object) -> float:
    expected = "a share up to 100%, such as 80% or 0.8"
    share = _amount(value, {"": 1, "%": Decimal("0.01")}, expected)
    if not 0 < share <= 1:
        raise ValueError(f"write {expected}")
    return float(share)


def _parse_share_or_zero(value: object) -> float:
    expected = "a share from 0 to 100%, such as 20% or 0.2"
    share = _amount(value, {"": 1, "%": Decimal("0.01")}, expected)
    if share > 1:
        raise ValueError(f"write {expected}")
    return float(share)


@dataclass(frozen=True)
class Threshold:
    """Where compaction must happen: at `tokens`, at a `share` of the window, or with neither set, `auto`."""

    tokens: int | None = None
    share: float | None = None
    is_off: bool = False
    """Calls are only watched, and no request is changed."""

    def __str__(self) -> str:
        if self.is_off:
            return "off"
        return str(self.tokens) if self.tokens else f"{self.share * 100:g}%" if self.share else "auto"


def parse_threshold(value: object) -> Threshold:
    text = str(value).strip().lower()
    if text in ("auto", "off"):
        return Threshold(is_off=text == "off")
    try:
        if text.endswith("%") or re.fullmatch(r"0?\.\d+", text):
            return Threshold(share=parse_share(text))
        tokens = parse_tokens(text)
    except ValueError:
        raise ValueError(
            "write auto, off, tokens such as 100k, or a share of the window such as 80%"
        ) from None
    if tokens <= 100:
        raise ValueError(f"that is {tokens} tokens; for a share of the window write {tokens}%")
    return Threshold(tokens=tokens)


def _parse_url(value: object) -> str:
    url = str(value).strip()
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("write a URL that starts with http:// or https://")
    return url


def _parse_base_url(value: object) -> str:
    parts = urlsplit(_parse_url(value))
    if parts.username or parts.password:
        raise ValueError("leave the credentials out of the URL, and name a key in the environment instead")
    # People paste a whole endpoint, or add a /v1 that was already there.
    path = re.sub(r"/(chat/completions|responses|messages)$", "", parts.path.rstrip("/"))
    return parts._replace(path=re.sub(r"(/v1)+$", "/v1", path), fragment="").geturl()


def checked_base_url(url: str, source: str) -> str:
    """An agent's base URL as an upstream. Raises UserError."""
    try:
        return _parse_base_url(url)
    except ValueError as fault:
        raise UserError(f"{source} will not do as an upstream; {fault}.") from None


def _parse_usd(value: object) -> Decimal:
    text = value.strip().removeprefix("$") if isinstance(value, str) else value
    return _amount(text, {"": 1, "usd": 1}, "dollars, such as 5 or 0.25")


def _parse_list(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as fault:
        raise ValueError(f"write a regular expression ({fault})") from None
    return pattern


Tokens = Annotated[int, BeforeValidator(parse_tokens)]
Share = Annotated[float, BeforeValidator(parse_share)]
ShareOrZero = Annotated[float, BeforeValidator(_parse_share_or_zero)]
ThresholdValue = Annotated[Threshold, PlainValidator(parse_threshold)]
Bytes = Annotated[
    int, BeforeValidator(lambda value: int(_amount(value, _BYTE_UNITS, "a size, such as 64MB"))), Field(gt=0)
]
Seconds = Annotated[
    float, BeforeValidator(lambda value: float(_amount(value, _SECOND_UNITS, "seconds, such as 30 or 2m")))
]
Usd = Annotated[Decimal, BeforeValidator(_parse_usd)]
Url = Annotated[str, BeforeValidator(_parse_url)]
BaseUrl = Annotated[str, BeforeValidator(_parse_base_url)]
Location = Annotated[Path, AfterValidator(Path.expanduser)]
Names = Annotated[tuple[str, ...], BeforeValidator(_parse_list)]
EventKind = Literal[
    "caller_changed",
    "context_level",
    "compaction_done",
    "compaction_fallback",
    "threshold_unmet",
    "budget_warning",
    "budget_reached",
    "loop",
    "spend_rate",
    "stopped",
    "resumed",
]
EventKinds = Annotated[tuple[EventKind, ...], BeforeValidator(_parse_list)]
Patterns = Annotated[
    tuple[Annotated[str, AfterValidator(_check_pattern)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
