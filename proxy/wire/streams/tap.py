"""Read a streamed reply as it passes, without parsing every chunk."""

from collections import deque

from proxy.jsonio import JsonObject
from proxy.wire.base import UsageEvent, Wire
from proxy.wire.reply import Reply
from proxy.wire.streams.framing import Framing

_KEPT_BYTES = 32 * 2**20
_EDGE_EVENTS = 5


class StreamTap:
    """An observer of one stream on its way to the client. Its results do not depend on how chunks fall."""

    def __init__(self, wire: Wire, framing: Framing | None = None, *, hide_usage: bool = False) -> None:
        self.ended = False
        """The stream's last event has been seen whole."""
        self._wire, self._framing = wire, framing or wire.framing
        self._event_endings, self._last_event = self._framing.event_endings, wire.last_event
        self._hidden = wire.usage_event if hide_usage else None
        self._first = b""
        self._blocks: deque[bytes] = deque()  # each holds whole events
        self._kept_bytes = 0
        self._partial = bytearray()
        self._released = 0  # bytes of the partial event that the client already has

    def feed(self, chunk: bytes) -> bytes:
        """Take in a chunk, and return the bytes to pass on now."""
        aligned = not self._partial and chunk.endswith(self._event_endings)
        block = chunk if aligned else self._take_whole_events(chunk)
        if block:
            self._keep(block)
        return self._without_usage(block, self._hidden) if self._hidden else chunk

    def rest(self) -> bytes:
        """What was held back when the stream stopped."""
        return bytes(self._partial[self._released :]) if self._hidden else b""

    def opening(self) -> JsonObject | None:
        """The first event that is more than a preamble, once it has come."""
        events = (e for block in (self._first, *self._blocks) for e in self._framing.payloads(block))
        return next((event for event in events if not self._wire.is_preamble(event)), None)

    def reply(self, *, whole: bool = False) -> Reply:
        """The reply so far. Unless `whole`, its items are incomplete if the stream's ends give the usage."""
        stream = b"".join([self._first, *self._blocks, self._partial])
        if not whole and self.ended and (ends := self._framing.edges(stream, _EDGE_EVENTS)):
            reply = self._read(ends)
            if reply.usage and reply.usage.input_tokens and reply.model and reply.output_counted:
                return reply
        return self._read(stream)

    def _read(self, block: bytes) -> Reply:
        reply = self._wire.read_events(self._framing.payloads(block))
        reply.closed |= self.ended
        return reply

    def _take_whole_events(self, chunk: bytes) -> bytes:
        searched = len(self._partial)
        self._partial += chunk
        end = self._framing.whole_events_end(self._partial, searched)
        if not end and len(self._partial) > _KEPT_BYTES:
            end = len(self._partial)  # no provider's event is this long
        block = bytes(self._partial[:end])
        del self._partial[:end]
        return block

    def _keep(self, block: bytes) -> None:
        if self._last_event and (found := self._last_event.search(block)):
            self.ended |= any(map(self._is_last, self._framing.split(block, found.start())))
        if not self._first:
            self._first = block
            return
        self._blocks.append(block)
        self._kept_bytes += len(block)
        while self._kept_bytes > _KEPT_BYTES and len(self._blocks) > _EDGE_EVENTS:
            self._kept_bytes -= len(self._blocks.popleft())

    def _is_last(self, event: bytes) -> bool:
        if not (self._last_event and self._last_event.search(event)):
            return False
        # The pattern may have matched an object nested inside some other event.
        payload = self._framing.payload(event)
        return not payload or self._wire.is_last_event(payload)

    def _unless_usage(self, event: bytes, hidden: UsageEvent) -> bytes:
        # The start of an event that is ruled out may have gone to the client already.
        suspect = hidden.candidate.search(event) and not hidden.ruled_out.search(event)
        if suspect and hidden.confirm(self._framing.payload(event)):
            return event[: len(event) - len(event.lstrip(b"\r\n"))]
        return event

    def _without_usage(self, block: bytes, hidden: UsageEvent) -> bytes:
        if hidden.candidate.search(block):
            block = b"".join([self._unless_usage(event, hidden) for event in self._framing.split(block)])
        if block:
            block, self._released = block[self._released :], 0
        # A partial event waits only while it could still turn out to be the one to hide.
        if self._partial and (self._released or hidden.ruled_out.search(self._partial, 0, 2000)):
            block += self._partial[self._released :]
            self._released = len(self._partial)
        return block
