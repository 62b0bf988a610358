"""Read a server-sent event stream as it passes, without parsing every chunk."""

import re
from collections import deque
from collections.abc import Iterator

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.wire.base import Wire
from proxy.wire.reply import Reply

_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")
_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
_SOME_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_SOME_CHOICE = re.compile(rb'"choices"\s*:\s*\[\s*\{')
_KEPT_BYTES = 32 * 2**20
_EDGE_EVENTS = 5


def split_events(block: bytes) -> Iterator[bytes]:
    """Each event with the blank line that ends it, then whatever is left."""
    start = 0
    for blank in _BLANK_LINE.finditer(block):
        yield block[start : blank.end()]
        start = blank.end()
    if start < len(block):
        yield block[start:]


def event_payload(event: bytes) -> JsonObject:
    """Empty for comments, `[DONE]` and anything else that is not a JSON object."""
    data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
    try:
        return jsonio.as_object(jsonio.loads(data)) if data.lstrip().startswith(b"{") else {}
    except ValueError:
        return {}


def payloads(block: bytes) -> list[JsonObject]:
    return list(filter(None, map(event_payload, split_events(block))))


def _ends_of(stream: bytes) -> bytes:
    """The first and last few events. Empty for a short stream, or one with unusual line ends."""
    head, tail = 0, len(stream)
    for _ in range(_EDGE_EVENTS):
        head, tail = stream.find(b"\n\n", head) + 2, stream.rfind(b"\n\n", 0, max(0, tail - 1))
    return stream[:head] + stream[tail + 2 :] if 1 < head < tail and b"\r" not in stream else b""


class StreamTap:
    """Sees each chunk on its way to the client, and gives one result however the bytes are split."""

    def __init__(self, wire: Wire, *, hide_usage: bool = False) -> None:
        self.ended = False
        """The stream's last event has been seen whole."""
        self._wire, self._hide_usage = wire, hide_usage
        self._last_event = wire.last_event.search
        self._first = b""
        self._blocks: deque[bytes] = deque()  # each holds whole events
        self._kept_bytes = 0
        self._partial = bytearray()
        self._released = 0  # of the partial event

    def feed(self, chunk: bytes) -> bytes:
        """Returns the bytes to pass on now."""
        aligned = not self._partial and chunk.endswith(b"\n\n")
        block = chunk if aligned else self._take_whole_events(chunk)
        if block:
            self._keep(block)
        return self._without_usage(block) if self._hide_usage else chunk

    def rest(self) -> bytes:
        """What was held back when the stream stopped."""
        return bytes(self._partial[self._released :]) if self._hide_usage else b""

    def opening(self) -> JsonObject | None:
        """The first event that is more than a preamble, once it has come."""
        events = (event for block in (self._first, *self._blocks) for event in payloads(block))
        return next(
            (e for e in events if jsonio.as_text(e.get("type")) not in self._wire.preamble_events), None
        )

    def reply(self, *, whole: bool = False) -> Reply:
        """Unless `whole`, its items are left incomplete when the ends of the stream tell the usage."""
        stream = b"".join([self._first, *self._blocks, self._partial])
        if not whole and self.ended and (ends := _ends_of(stream)):
            reply = self._read(ends)
            if reply.usage and reply.usage.input_tokens and reply.model and reply.output_counted:
                return reply
        return self._read(stream)

    def _read(self, block: bytes) -> Reply:
        reply = self._wire.read_events(payloads(block))
        reply.closed |= self.ended
        return reply

    def _take_whole_events(self, chunk: bytes) -> bytes:
        searched = max(0, len(self._partial) - 2)
        self._partial += chunk
        found = [(self._partial.rfind(blank, searched), len(blank)) for blank in _BLANK_LINES]
        end = max((at + size for at, size in found if at >= 0), default=0)
        if not end and len(self._partial) > _KEPT_BYTES:
            end = len(self._partial)  # no provider's event is this long
        block = bytes(self._partial[:end])
        del self._partial[:end]
        return block

    def _keep(self, block: bytes) -> None:
        if found := self._last_event(block):
            start = block.rfind(b"\n\n", 0, found.start()) + 1
            self.ended |= any(map(self._is_last, split_events(block[start:])))
        if not self._first:
            self._first = block
            return
        self._blocks.append(block)
        self._kept_bytes += len(block)
        while self._kept_bytes > _KEPT_BYTES and len(self._blocks) > _EDGE_EVENTS:
            self._kept_bytes -= len(self._blocks.popleft())

    def _is_last(self, event: bytes) -> bool:
        # The pattern may have matched an object nested inside some other event.
        payload = event_payload(event)
        own_type = jsonio.dumps({"type": payload.get("type")})
        return bool(self._last_event(own_type if payload else event))

    def _unless_usage(self, event: bytes) -> bytes:
        # The start of an event that names a choice may have gone to the client already.
        hidden = _SOME_USAGE.search(event) and not _SOME_CHOICE.search(event)
        if hidden and self._wire.is_usage_event(event_payload(event)):
            return event[: len(event) - len(event.lstrip(b"\r\n"))]
        return event

    def _without_usage(self, block: bytes) -> bytes:
        if _SOME_USAGE.search(block):
            block = b"".join(map(self._unless_usage, split_events(block)))
        if block:
            block, self._released = block[self._released :], 0
        # A partial event waits only while it could still turn out to be the one to hide.
        if self._partial and (self._released or _SOME_CHOICE.search(self._partial, 0, 2000)):
            block += self._partial[self._released :]
            self._released = len(self._partial)
        return block
