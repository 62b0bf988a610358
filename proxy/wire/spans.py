"""Find where a request's fields and messages lie in its bytes, so that they can be reused as they are."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from proxy import jsonio
from proxy.history.history import Span

_UNCOUNTED_BYTES = 2**21
_OBJECT = jsonio.TypedDecoder(dict[str, msgspec.Raw])
_ARRAY = jsonio.TypedDecoder(list[msgspec.Raw])
_KEY = re.compile(rb'\s*+[{,]\s*+"(?:[^"\\]|\\.)*+"\s*+:\s*+')
_GAP = re.compile(rb"\s*+[\[,]\s*+")
_END = re.compile(rb"\s*+}")
_MODEL = re.compile(rb'"model"\s{0,20}:\s{0,20}"([^"]{1,200})"')
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class Unreadable(Exception):
    """Pleat cannot make out this request. It is forwarded as it is, so that the provider answers."""


class TooDeep(Unreadable):
    """The body is nested too deeply."""


class TooMany(Unreadable):
    """The history has too many items."""


@dataclass(slots=True)
class Spans:
    """Where a body's top-level fields and its history's items lie."""

    fields: dict[str, Span]
    items: list[Span]


def find_spans(body: bytes, history_field: str, most_items: int) -> Spans:
    try:
        try:
            return _find(body, history_field, most_items)
        except msgspec.DecodeError:
            # msgspec refuses lone surrogates. A mask of the same length leaves every position as it was.
            return _find(_SURROGATE.sub(rb"\\u00", body), history_field, most_items)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Unreadable("the body is not a JSON object") from None
    except RecursionError:
        raise TooDeep from None


def _find(body: bytes, history_field: str, most_items: int) -> Spans:
    values = _OBJECT.decode(body)
    fields, at = {}, 0
    for name, value in values.items():
        key = _KEY.match(body, at)
        if not key or not body.startswith(value, key.end()):
            raise Unreadable("the body names a field twice")
        at = key.end() + len(value)
        fields[name] = (key.end(), at)
    if history_field not in fields:
        raise Unreadable("the request has no messages")
    if not _END.match(body, at):
        raise Unreadable("the body names a field twice")
    at, end = fields[history_field]
    if body[at] == ord('"'):
        return Spans(fields, [(at, end)])
    if body[at] != ord("["):
        raise Unreadable("the request has no messages")
    if end - at > _UNCOUNTED_BYTES and body.count(b",", at, end) >= most_items:
        _check_length(values[history_field], most_items)
    items = []
    for value in _ARRAY.decode(values[history_field]):
        gap = _GAP.match(body, at)
        assert gap
        at = gap.end() + len(value)
        items.append((gap.end(), at))
    return Spans(fields, items)


class _Counted:
    pass


def _check_length(array: msgspec.Raw, most_items: int) -> None:
    """Stop at the first item too many. Listing millions of tiny ones would take gigabytes."""
    counted, numbers = _Counted(), itertools.count(1)

    def count(kind: type, item: object) -> _Counted:
        if next(numbers) > most_items:
            raise TooMany
        return counted

    jsonio.TypedDecoder(list[_Counted], dec_hook=count, float_hook=len).decode(array)


def model_named_in(start: bytes) -> str:
    """The model that the start of an unparsed body names, as it was written, escapes included."""
    found = _MODEL.search(start)
    return found[1].decode(errors="replace").replace("\\/", "/") if found else ""


def splice(body: bytes, fields: Mapping[str, Span], changes: Mapping[str, bytes]) -> bytes:
    """The body with these fields set to these JSON values. Every other byte stays."""
    view, at = memoryview(body), 0
    pieces: list[bytes | memoryview] = []
    for name, (start, end) in fields.items():
        pieces += (view[at:start], changes[name]) if name in changes else (view[at:end],)
        at = end
    pieces += [b",%s:%s" % (jsonio.dumps(name), v) for name, v in changes.items() if name not in fields]
    return b"".join([*pieces, view[at:]])


def nesting(value: object) -> int:
    depth, level = 0, [value]
    while level := [found for found in level if isinstance(found, dict | list)]:
        depth += 1
        level = [inner for outer in level for inner in (outer.values() if isinstance(outer, dict) else outer)]
    return depth
