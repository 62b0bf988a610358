"""AWS's binary event stream, in which Bedrock wraps a model's events."""

import binascii
import struct
from collections.abc import Iterator

from proxy import jsonio
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.wire.streams.framing import Framing
from proxy.wire.streams.sse import SSE

_LENGTH_BYTES = 4
_PRELUDE = struct.Struct(">4xI4x")  # the frame's length, that of its headers, and a checksum of both
_CHECKSUM_BYTES = 4
_STRING_HEADER = 7
_HEADER_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
"""By a header's type. A value of any other type starts with its length, in two bytes."""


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
