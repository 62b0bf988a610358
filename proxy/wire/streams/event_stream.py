"""AWS's binary event stream, in which Bedrock wraps a model's events."""

import binascii
from collections.abc import Iterator

from proxy import jsonio
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.wire.streams.framing import Framing
from proxy.wire.streams.sse import SSE

_LENGTH_BYTES = 4
_EMPTY_FRAME_BYTES = 16  # two lengths and two checksums


class EventStream(Framing):
    """An event is a frame, which starts with its own length."""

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
        # Imported on first use, so that only Bedrock's users wait for it.
        from botocore.eventstream import EventStreamBuffer, ParserError

        frames = EventStreamBuffer()
        frames.add_data(event)
        try:
            frame = next(frames)
            headers, said = frame.headers, as_object(jsonio.loads(frame.payload or b"{}"))
            if kind := headers.get(":exception-type") or headers.get(":error-code"):
                message = as_text(said.get("message") or headers.get(":error-message"))
                return {"type": "error", "error": {"type": as_text(kind), "message": message}}
            if "bytes" not in said:  # Converse's events are not wrapped
                return said
            return as_object(jsonio.loads(binascii.a2b_base64(as_text(said.get("bytes")))))
        except (StopIteration, ParserError, ValueError):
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
        if size_bytes < _EMPTY_FRAME_BYTES or end > len(block):
            return
        yield end
