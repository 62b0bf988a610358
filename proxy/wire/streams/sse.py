"""Server-sent events, the framing of most streamed replies."""

import re
from collections.abc import Iterator

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.wire.streams.framing import Framing

_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")
_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")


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
