"""A request that Pleat could read, and where its fields and messages lie in its bytes."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy import jsonio
from proxy.agents.registry import UNKNOWN_SENDER, Sender
from proxy.history.entry import Entry
from proxy.history.history import History, Span
from proxy.history.tokens import Tokenizer
from proxy.wire.base import Wire

_UNCOUNTED_BYTES = 2**21
_OBJECT = jsonio.TypedDecoder(dict[str, msgspec.Raw])
_ARRAY = jsonio.TypedDecoder(list[msgspec.Raw])
_KEY = re.compile(rb'\s*+[{,]\s*+"(?:[^"\\]|\\.)*+"\s*+:\s*+')
_GAP = re.compile(rb"\s*+[\[,]\s*+")
_END = re.compile(rb"\s*+}")
_MODEL = re.compile(rb'"model"\s{0,20}:\s{0,20}"([^"]{1,200})"')
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")

_REQUEST_TOKENS = 3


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


def find_spans(body: bytes, history_field: str, most_items: int, *, may_lack_history: bool = False) -> Spans:
    try:
        try:
            return _find(body, history_field, most_items, may_lack_history)
        except msgspec.DecodeError:
            # msgspec refuses lone surrogates. A mask of the same length leaves every position as it was.
            return _find(_SURROGATE.sub(rb"\\u00", body), history_field, most_items, may_lack_history)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Unreadable("the body is not a JSON object") from None
    except RecursionError:
        raise TooDeep from None


def _find(body: bytes, history_field: str, most_items: int, may_lack_history: bool) -> Spans:
    values = _OBJECT.decode(body)
    fields, at = {}, 0
    for name, value in values.items():
        key = _KEY.match(body, at)
        if not key or not body.startswith(value, key.end()):
            raise Unreadable("the body names a field twice")
        at = key.end() + len(value)
        fields[name] = (key.end(), at)
    if history_field not in fields and not may_lack_history:
        raise Unreadable("the request has no messages")
    if not _END.match(body, at):
        raise Unreadable("the body names a field twice")
    if history_field not in fields:
        return Spans(fields, [])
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


@dataclass(slots=True)
class Request:
    """A request's body, with its fields and messages located. `RequestReader` makes it."""

    wire: Wire
    fields: dict[str, Span]
    """Where each top-level field's value lies in the body."""
    history: History
    tools: Entry | None
    system: Entry | None
    """System text that stands outside the history."""
    sender: Sender = UNKNOWN_SENDER
    model: str = ""
    stream: bool = False
    reply_limit: int = 0
    """The most tokens that the reply may have, or 0 where the request sets no limit."""
    loaded_tokens: int = 0
    """The definitions of the deferred tools that the history has loaded."""
    compacts: bool = False
    """The client asks the provider to compact the history, not for a reply."""
    continues_reply: bool = False
    """It asks for more of a paused reply, and the provider refuses any prompt but that call's."""
    trigger: bytes = b""
    """An item that asks for a compaction. It must stay last, so it is no part of `history`."""
    before_markers: "Request | None" = None
    """The request as the client sent it, where Pleat has added cache markers to make this one."""

    @property
    def body(self) -> bytes:
        return self.history.body

    def field(self, name: str) -> Any:
        """The value of a top-level field, or None."""
        span = self.fields.get(name)
        try:
            return jsonio.loads(self.body[span[0] : span[1]]) if span else None
        except ValueError:
            return None

    def system_text(self) -> str:
        """The text of the system field and of the leading system messages."""
        wire, history = self.wire, self.history
        value = self.field(wire.system_field) or self.field(wire.system_field_alias)
        messages = [wire.decode_system(value)] if value else []
        messages += map(history.message, range(history.leading))
        return "\n".join(message.text for message in messages if not message.setting)

    @property
    def system_key(self) -> bytes:
        """A value that requests with the same system text share."""
        leading = self.history.entries[: self.history.leading]
        return b"".join([entry.fingerprint for entry in (self.system, *leading) if entry])

    def other_fields(self) -> jsonio.JsonObject:
        """A copy of every top-level field but the history.

        Raises ValueError if one cannot be read. To leave it out could drop a rule on where data may go.
        """
        spans = (item for item in self.fields.items() if item[0] != self.wire.history_field)
        return {name: jsonio.loads_exact(self.body[start:end]) for name, (start, end) in spans}

    @property
    def entries(self) -> list[Entry]:
        return [*filter(None, (self.tools, self.system)), *self.history.entries]

    @property
    def uncounted(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.uncounted is not None]

    def count(self, tokenizer: Tokenizer) -> None:
        """Replace rough sizes with counted ones. Takes time in proportion to the text that is new."""
        tokenizer.settle(self.uncounted)
        self.history.add_up()

    def tokens_before(self, end: int | None) -> int:
        """The tokens of this request with its history cut off at `end`."""
        outside = (self.tools.tokens if self.tools else 0) + (self.system.tokens if self.system else 0)
        return _REQUEST_TOKENS + outside + self.loaded_tokens + self.history.tokens(0, end)

    @property
    def fixed_tokens(self) -> int:
        """The tokens of the system prompt and the tools: what no compaction can touch."""
        return self.tokens_before(self.history.leading)

    @property
    def standing_tokens(self) -> int:
        """The fixed tokens and the opening task's: what every prompt of the conversation holds."""
        return self.tokens_before(self.history.opening_end)

    @property
    def tokens(self) -> int:
        return self.tokens_before(None)

    def compose(self, items: Sequence[bytes] | None, changes: Mapping[str, object] | None = None) -> bytes:
        """The body with these items for its history (None: unchanged), and these fields changed."""
        values = {name: jsonio.dumps(value) for name, value in (changes or {}).items()}
        if items is not None:
            values[self.wire.history_field] = b"[%s]" % b",".join(items)
        return splice(self.body, self.fields, values) if values else self.body
