"""A stream that is one JSON array of objects, written an element at a time."""

import re
from collections.abc import Iterator

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.wire.streams.framing import Framing
from proxy.wire.streams.sse import ServerSentEvents

# A string, which may be unfinished, or a brace.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)


class JsonArray(Framing):
    """An event is an element, with the bracket or comma before it."""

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
