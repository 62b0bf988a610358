"""All reading and writing of JSON: through orjson and msgspec, and the standard library where they refuse."""

import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec
import orjson

JsonObject = dict[str, Any]
TypedDecoder = msgspec.json.Decoder
"""Reads JSON straight into a given type. It refuses lone surrogates, and raises `msgspec.DecodeError`."""
detect_encoding = json.detect_encoding
"""Names the Unicode encoding of some bytes, from their byte order mark or else their first characters."""

_NUMBER = (int, float)
_STRUCT_ENCODER = msgspec.json.Encoder()
_LENIENT_DECODER = json.JSONDecoder(strict=False)


class TooNested(ValueError):
    """The JSON is nested more deeply than any parser here can follow."""


def loads(data: bytes | str) -> Any:
    """Parse JSON, or raise ValueError. Lone surrogates survive; integers beyond 64 bits may become floats."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return loads_exact(data)


def loads_exact(data: bytes | str) -> Any:
    """Parse JSON and keep every digit, for values that are written out again. Slower than `loads`."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(data)
    except RecursionError:
        raise TooNested("JSON nested too deeply") from None


def loads_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends. Its strings may hold raw control characters."""
    return _LENIENT_DECODER.raw_decode(text, start)


def dumps(value: Any, *, sort_keys: bool = False) -> bytes:
    """Compact JSON in UTF-8."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort_keys else None)
    except orjson.JSONEncodeError:
        text = json.dumps(value, separators=(",", ":"), sort_keys=sort_keys)
    if "Infinity" in text or "NaN" in text:  # not JSON; orjson writes null for these
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), separators=(",", ":"))
    return text.encode()


def dumps_struct(record: msgspec.Struct) -> bytes:
    """Compact JSON of a struct's fields, with its tag if it has one."""
    try:
        return _STRUCT_ENCODER.encode(record)
    except UnicodeEncodeError:
        return dumps(msgspec.to_builtins(record))


def dumps_spaced(value: Any, *, ascii_only: bool = True, default: Callable[[Any], Any] | None = None) -> str:
    """JSON as Python programs usually spell it, with a space after each comma and colon."""
    return json.dumps(value, ensure_ascii=ascii_only, default=default)


def dumps_decimals(value: Any, spell: Callable[[Decimal], str], *, indent: bool = False) -> bytes:
    """JSON in which each Decimal is a number with exactly the digits that `spell` gives it."""

    def as_number(amount: object) -> orjson.Fragment:
        if not isinstance(amount, Decimal):
            raise TypeError(type(amount))
        return orjson.Fragment(spell(amount))

    option = orjson.OPT_INDENT_2 if indent else None
    try:
        return orjson.dumps(value, as_number, option)
    except orjson.JSONEncodeError:
        return orjson.dumps(_with_escaped_strings(value), as_number, option)


def _with_escaped_strings(value: Any) -> Any:
    """The value with its strings already written in ASCII, since orjson refuses lone surrogates."""
    if isinstance(value, dict):
        return {name: _with_escaped_strings(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_escaped_strings(item) for item in value]
    return orjson.Fragment(json.dumps(value)) if isinstance(value, str) else value


def as_object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int:
    """A token count as a server reported it. Anything that cannot be one is 0."""
    return int(value) if isinstance(value, _NUMBER) and 0 < value < 2**31 else 0
