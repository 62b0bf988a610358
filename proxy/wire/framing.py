"""How a streamed reply's bytes divide into events: server-sent events, a JSON array, or AWS's frames."""

import binascii
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from proxy import jsonio
from proxy.jsonio import JsonObject, as_object, as_text

_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")
_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
# A string, which may be unfinished, or a brace.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)
_LENGTH_BYTES = 4
_PRELUDE = struct.Struct(">4xI4x")  # the frame's length, that of its headers, and a checksum of both
_CHECKSUM_BYTES = 4
_STRING_HEADER = 7
_HEADER_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
"""By a header's type. A value of any other type starts with its length, in two bytes."""


class Framing(ABC):
    """A way of dividing a stream into events. A block is a run of bytes that starts where an event does."""

    event_endings: ClassVar[tuple[bytes, ...]] = ()
    """A block that ends with one of these holds only whole events. This saves a search of most chunks."""

    @abstractmethod
    def is_stream(self, content_type: str, body: bytes) -> bool:
        """Whether a reply that was read whole is a stream in this framing."""

    def of_reply(self, content_type: str, body: bytes = b"", *, asked: bool = False) -> "Framing | None":
        """The framing of a reply that is a stream: this one, or its alternative. `asked`: for a stream."""
        return self if self.is_stream(content_type, body) or (asked and "json" not in content_type) else None

    @abstractmethod
    def whole_events_end(self, block: bytearray, searched: int) -> int:
        """The offset at which the last whole event ends, or 0. None ends in the first `searched` bytes."""

    @abstractmethod
    def split(self, block: bytes, offset: int = 0) -> Iterator[bytes]:
        """Each event's bytes, then whatever is left. Events that end before `offset` may be left out."""

    @abstractmethod
    def payload(self, event: bytes) -> JsonObject:
        """The JSON object in an event. Empty if it holds none."""

    def payloads(self, block: bytes) -> list[JsonObject]:
        return list(filter(None, map(self.payload, self.split(block))))

    def edges(self, stream: bytes, events: int) -> bytes:
        """So many events from each end of a stream. Empty where they cannot be found cheaply."""
        return b""


class ServerSentEvents(Framing):
    """Events are lines of text, and each ends with a blank line."""

    event_endings = (b"\n\n",)

    def is_stream(self, content_type: str, body: bytes) -> bool:
        return "event-stream" in content_type or body.lstrip().startswith((b"data:", b"event:", b":"))

    def whole_events_end(self, block: bytearray, searched: int) -> int:
        start = max(0, searched - 2)  # a blank line may have begun in the part that was searched
        found = [(block.rfind(blank, start), len(blank)) for blank in _BLANK_LINES]
        return max((at + size for at, size in found if at >= 0), default=0)

    def split(self, block: bytes, offset: int = 0) -> Iterator[bytes]:
        start = block.rfind(b"\n\n", 0, offset) + 1
        for blank in _BLANK_LINE.finditer(block, start):
            yield block[start : blank.end()]
            start = blank.end()
        if start < len(block):
            yield block[start:]

    def payload(self, event: bytes) -> JsonObject:
        data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
        try:
            return jsonio.as_object(jsonio.loads(data)) if data.lstrip().startswith(b"{") else {}
        except ValueError:
            return {}

    def edges(self, stream: bytes, events: int) -> bytes:
        head, tail = 0, len(stream)
        for _ in range(events):
            head, tail = stream.find(b"\n\n", head) + 2, stream.rfind(b"\n\n", 0, max(0, tail - 1))
        return stream[:head] + stream[tail + 2 :] if 1 < head < tail and b"\r" not in stream else b""


SSE: Framing = ServerSentEvents()


class JsonArray(Framing):
    """One JSON array of objects. An event is an element, with the bracket or comma before it."""

    def is_stream(self, content_type: str, body: bytes) -> bool:
        return body.lstrip().startswith(b"[")

    def whole_events_end(self, block: bytearray, searched: int) -> int:
        return max(_element_ends(bytes(block)), default=0) if block.find(b"}", searched) >= 0 else 0

    def split(self, block: bytes, offset: int = 0) -> Iterator[bytes]:
        start = 0
        for end in _element_ends(block):
            yield block[start:end]
            start = end
        if start < len(block):
            yield block[start:]

    def payload(self, event: bytes) -> JsonObject:
        try:
            return jsonio.as_object(jsonio.loads(event.lstrip(b"[, \t\r\n")))
        except ValueError:
            return {}


class EventsOrArray(ServerSentEvents):
    """Google's streams: events for a URL with `alt=sse`, and otherwise an array."""

    def of_reply(self, content_type: str, body: bytes = b"", *, asked: bool = False) -> Framing | None:
        if "json" in content_type and (asked or JSON_ARRAY.is_stream(content_type, body)):
            return JSON_ARRAY
        return super().of_reply(content_type, body, asked=asked)


JSON_ARRAY, EVENTS_OR_ARRAY = JsonArray(), EventsOrArray()


def _element_ends(block: bytes) -> Iterator[int]:
    depth = 0
    for token in _TOKEN.finditer(block):
        if block[token.start()] == ord("{"):
            depth += 1
        elif block[token.start()] == ord("}") and not (depth := max(0, depth - 1)):
            yield token.end()


class EventStream(Framing):
    """AWS's binary stream, in which Bedrock wraps a model's events. Each frame starts with its length."""

    def is_stream(self, content_type: str, body: bytes) -> bool:
        return "vnd.amazon.eventstream" in content_type

    def of_reply(self, content_type: str, body: bytes = b"", *, asked: bool = False) -> Framing | None:
        """Some gateways unwrap the events."""
        return SSE.of_reply(content_type) or super().of_reply(content_type, body, asked=asked)

    def whole_events_end(self, block: bytearray, searched: int) -> int:
        return max(_frame_ends(block), default=0)

    def split(self, block: bytes, offset: int = 0) -> Iterator[bytes]:
        start = 0
        for end in _frame_ends(block):
            if end > offset:
                yield block[start:end]
            start = end
        if start < len(block):
            yield block[start:]

    def payload(self, event: bytes) -> JsonObject:
        """The model's event inside a frame. AWS's own exceptions become events of the type `error`."""
        try:
            headers, body = _read_frame(event)
            said = as_object(jsonio.loads(body or b"{}"))
            if kind := headers.get(":exception-type") or headers.get(":error-code"):
                message = as_text(said.get("message") or headers.get(":error-message"))
                return {"type": "error", "error": {"type": kind, "message": message}}
            if "bytes" not in said:  # Converse's events are not wrapped
                return said
            return as_object(jsonio.loads(binascii.a2b_base64(as_text(said.get("bytes")))))
        except (ValueError, struct.error):
            return {}

    def edges(self, stream: bytes, events: int) -> bytes:
        ends = list(_frame_ends(stream))
        return stream[: ends[events - 1]] + stream[ends[-events - 1] :] if len(ends) > 2 * events else b""


EVENT_STREAM = EventStream()


def _frame_ends(block: bytes | bytearray) -> Iterator[int]:
    end = 0
    while True:
        size_bytes = int.from_bytes(block[end : end + _LENGTH_BYTES])
        end += size_bytes
        if size_bytes < _PRELUDE.size + _CHECKSUM_BYTES or end > len(block):
            return
        yield end


def _read_frame(frame: bytes) -> tuple[dict[str, str], bytes]:
    """A frame's text headers and its payload. Raises ValueError or struct.error if it is damaged."""
    checked, checksum = frame[:-_CHECKSUM_BYTES], int.from_bytes(frame[-_CHECKSUM_BYTES:])
    if binascii.crc32(checked) != checksum:
        raise ValueError("the checksum is wrong")
    headers, at = {}, _PRELUDE.size
    headers_end = at + _PRELUDE.unpack_from(checked)[0]
    while at < headers_end:
        (name_bytes,) = struct.unpack_from("B", checked, at)
        name, kind = struct.unpack_from(f"{name_bytes}sB", checked, at + 1)
        at += name_bytes + 2
        if (value_bytes := _HEADER_VALUE_BYTES.get(kind)) is None:
            (value_bytes,) = struct.unpack_from(">H", checked, at)
            at += 2
        if kind == _STRING_HEADER:
            headers[name.decode()] = checked[at : at + value_bytes].decode()
        at += value_bytes
    return headers, checked[headers_end:]
