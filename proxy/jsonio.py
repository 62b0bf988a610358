"""JSON through orjson and msgspec, with the standard library for what they refuse."""

import json
from typing import Any

import msgspec
import orjson

JsonObject = dict[str, Any]
_NUMBER = (int, float)


class TooNested(ValueError):
    pass


def loads(data: bytes | str) -> Any:
    """Raises ValueError. Lone surrogates survive; integers beyond 64 bits may become floats."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return loads_exact(data)


def loads_exact(data: bytes | str) -> Any:
    """Slower, and keeps every digit. For values that are written out again."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(data)
    except RecursionError:
        raise TooNested("JSON nested too deeply") from None


def dumps(value: Any, *, sort_keys: bool = False) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort_keys else None)
    except orjson.JSONEncodeError:
        text = json.dumps(value, separators=(",", ":"), sort_keys=sort_keys)
    if "Infinity" in text or "NaN" in text:  # not JSON; orjson writes null for these
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), separators=(",", ":"))
    return text.encode()


def as_object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int:
    """A token count as a server reported it. Anything that cannot be one is 0."""
    return int(value) if isinstance(value, _NUMBER) and 0 < value < 2**31 else 0
