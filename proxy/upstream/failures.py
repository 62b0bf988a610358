"""Failed calls: their classes, when to try again, and what of an error's words may be stored."""

import errno
import re
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from enum import StrEnum

import aiohttp
from aiohttp import RequestInfo

from proxy.upstream.client import SocksProxy
from proxy.wire import headers as names
from proxy.wire.errors import LimitKind, ProviderError
from proxy.wire.headers import credentials_in

BACKOFF_SECONDS = (1, 2, 4)
_JITTER = 0.25
_LONGEST_WAIT_SECONDS = 120

_MASK = "[removed]"
_MOST_CHARS = 500
_QUOTED_CHARS = 8  # so much of a key counts as a quotation of it
_WORD = re.compile(r"[\w+/=*~%•-]+(?:\.+[\w+/=*~%•-]+)*")
# Keys that Pleat never saw, such as a gateway's own: known prefixes, masked ones, and long random words.
_LIKE_A_KEY = re.compile(
    r"\b(?:sk-|gsk_|xai-|hf_|AIza|AKIA|ASIA|ya29\.|eyJ)[\w*.-]{4}|\w(?:\*{3}|•{3})|\*{3}\w"
    r"|(?<![A-Za-z0-9])(?<!req_)(?=[A-Za-z]*\d)[A-Za-z0-9]{24}"
)
_USER_IN_URL = re.compile(r"(?<=://)[^/\s@]{1,500}@")
# Validators append the value that they refuse, which may be a whole message.
_ECHO = re.compile(r"""(?:['"](?:input|body)['"]\s*:|input_value=).*""", re.DOTALL)


class Failure(StrEnum):
    NETWORK = "network"
    TIMEOUT = "timeout"
    RATE_LIMIT = "rate_limit"
    SERVICE = "service"
    AUTHENTICATION = "authentication"
    QUOTA = "quota"
    NOT_FOUND = "not_found"
    VALIDATION = "validation"
    OVERFLOW = "overflow"
    OPEN_FILES = "open_files"

    @property
    def retryable(self) -> bool:
        return self in (
            Failure.NETWORK,
            Failure.TIMEOUT,
            Failure.RATE_LIMIT,
            Failure.SERVICE,
            Failure.OPEN_FILES,
        )

    @property
    def advice(self) -> str:
        return _ADVICE[self]


_ADVICE = {
    Failure.NETWORK: "check the upstream's URL, and that it is running and reachable",
    Failure.TIMEOUT: "the upstream was too slow; raise the timeout in the settings if that is normal for it",
    Failure.RATE_LIMIT: "the provider is limiting this key; slow down or raise the key's limits",
    Failure.SERVICE: "the provider has a fault or is still starting; see its log or status page",
    Failure.AUTHENTICATION: "the provider refused the key; check that it is right and may use this model",
    Failure.QUOTA: "the account is out of credit or over its spend limit; see the provider's billing page",
    Failure.NOT_FOUND: "check the model's name, and that the upstream's URL ends in /v1",
    Failure.VALIDATION: "the provider refused the request; check that the model takes these parameters",
    Failure.OVERFLOW: "the request is larger than the provider takes; set context_window to its input limit",
    Failure.OPEN_FILES: "raise Pleat's hard limit of open files (ulimit -Hn), or make fewer calls at once",
}


def classify(status: int, error: ProviderError) -> Failure:
    """`status` is 200 for an error that came inside a successful reply."""
    if error.quota or status == 402:
        return Failure.QUOTA
    if error.overflow and (status != 429 or error.overflow.kind is LimitKind.RATE):
        return Failure.OVERFLOW
    if status == 429 or error.rate_limit:
        return Failure.RATE_LIMIT
    if status in (401, 403) or error.bad_key:
        return Failure.AUTHENTICATION
    if status == 404:
        return Failure.NOT_FOUND
    if status in (408, 504):
        return Failure.TIMEOUT
    if status == 500 and error.about_history:  # a chat template has raised
        return Failure.VALIDATION
    return Failure.VALIDATION if 300 <= status < 500 and status != 409 else Failure.SERVICE


def advice_for(error_class: str, status: int) -> str:
    """What to do about a failed call, by its row. One whose reply was not read has only its status."""
    if error_class in list(Failure):
        return Failure(error_class).advice
    if status >= 300:
        return classify(status, ProviderError()).advice
    return "the reply ended before it was complete; look for a timeout at the provider or on the way to it"


def classify_exception(fault: BaseException) -> Failure:
    if isinstance(fault, OSError) and fault.errno in (errno.EMFILE, errno.ENFILE):
        return Failure.OPEN_FILES
    return Failure.TIMEOUT if isinstance(fault, TimeoutError) else Failure.NETWORK


def describe_exception(fault: BaseException) -> str:
    """In words of our own: aiohttp's can quote the URL, whose query may hold a key."""
    if isinstance(fault, SocksProxy):
        return fault.ADVICE
    if classify_exception(fault) is Failure.OPEN_FILES:
        return "Pleat has too many files and connections open"
    if isinstance(fault, aiohttp.ClientSSLError):
        return "its TLS certificate was not accepted (a private authority goes in ca_bundle)"
    if isinstance(fault, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return "the proxy named in the environment refused the connection"
    if isinstance(fault, aiohttp.ClientConnectorDNSError):
        return "its host name was not found"
    if isinstance(fault, aiohttp.ClientConnectorError):
        return "nothing accepts connections there"
    return "it did not answer in time" if isinstance(fault, TimeoutError) else "it broke off the connection"


def no_answer_message(fault: BaseException) -> str:
    """A row's `error_message` where the upstream sent none."""
    return f"No whole answer came: {describe_exception(fault)}."


def retry_delay_seconds(
    retries_done: int, headers: Mapping[str, str], now: float, chance: float
) -> float | None:
    """None when there is to be no retry. `chance` lies between 0 and 1."""
    if retries_done >= len(BACKOFF_SECONDS) or headers.get("x-should-retry") == "false":
        return None
    asked = _retry_after_seconds(headers, now)
    if asked is None:
        return BACKOFF_SECONDS[retries_done] * (1 + _JITTER * (2 * chance - 1))
    return max(0, asked) if asked <= _LONGEST_WAIT_SECONDS else None


def _retry_after_seconds(headers: Mapping[str, str], now: float) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", headers.get(name, "")):
            return float(headers[name]) / per_second
    try:
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - now
    except (ValueError, OverflowError):
        return None


def storable_message(text: str, request: RequestInfo, fields: object = None) -> str:
    """An error's text on one line, cut short, without the request's credentials or any word like a key.

    `fields` are those of the request's body.
    """
    secrets = sorted(filter(None, set(_credentials(request, fields))), key=len, reverse=True)
    text = _USER_IN_URL.sub("", _ECHO.sub(_MASK, text))
    for secret in secrets:
        if len(secret) < _QUOTED_CHARS:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _MASK, text)
        else:
            text = text.replace(secret, _MASK)
    ends = [end for s in secrets if len(s) > _QUOTED_CHARS for end in (s[:_QUOTED_CHARS], s[-_QUOTED_CHARS:])]

    def masked(word: re.Match[str]) -> str:
        return _MASK if _LIKE_A_KEY.search(word[0]) or any(end in word[0] for end in ends) else word[0]

    line = " ".join(_WORD.sub(masked, text).split())
    line = "".join(character if character.isprintable() else "?" for character in line[: _MOST_CHARS + 1])
    return line if len(line) <= _MOST_CHARS else f"{line[: _MOST_CHARS - 1]}…"


def _credentials(request: RequestInfo, fields: object) -> Iterator[str]:
    for name, value in request.headers.items():
        if name.lower() in (*names.CREDENTIALS, *names.ACCOUNT) or names.GATEWAY_CREDENTIAL.search(name):
            yield from (value, names.key_in(value))
    for name, value in request.url.query.items():
        if name in (*names.CREDENTIAL_PARAMETERS, "code", "sig") or names.GATEWAY_CREDENTIAL.search(name):
            yield value
    for value in credentials_in(fields):
        yield from (value, names.key_in(value))
