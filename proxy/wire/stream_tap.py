"""Read a streamed reply as it passes, in memory and time that do not depend on its length.

A stream's usage, model and errors stand at its two ends, so only those are kept. Of its middle a few events
are read, to estimate the output of a stream that ends without its usage.
"""

import contextlib
import re
import zlib
from itertools import islice

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.wire.base import UsageEvent, Wire
from proxy.wire.framing import Framing
from proxy.wire.reply import Reply

_END_BYTES = 2**14
"""About this much of each end is kept: some seventy events, which take under a millisecond to parse."""
_LONGEST_EVENT_BYTES = 32 * 2**20
_NAME = re.compile(rb'"name": ?"([^"\\]{1,200})"')
_EDGE_EVENTS = 5
_SAMPLED_EVENTS = 8  # of each stretch of the middle, which has some hundreds

_LARGE_END_BYTES = 2**16
_KEY = re.compile(r'\s*[{,]\s*(?="[^"\\]*"\s*:)"([^"]*)"\s*:\s*')
_LATER_KEY = re.compile(rb',\s*"[^"\\]{1,64}"\s*:')
_MOST_TRIES = 300


class StreamTap:
    """An observer of one stream on its way to the client.

    How the chunks fall changes only its estimate of a long middle. With `whole`, that is kept, compressed.
    """

    def __init__(
        self, wire: Wire, framing: Framing | None = None, *, hide_usage: bool = False, whole: bool = False
    ) -> None:
        self.ended = False
        """The stream's last event has been seen whole."""
        self._wire, self._framing, self._whole = wire, framing or wire.framing, whole
        self._event_endings, self._last_event = self._framing.event_endings, wire.last_event
        self._hidden = wire.usage_event if hide_usage else None
        self._start, self._tail = b"", bytearray()  # each holds whole events
        self._middle: list[bytes] = []
        self._skipped_chars: float | None = None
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
        events = map(self._framing.payload, self._framing.split(self._kept()))
        return next((event for event in events if event and not self._wire.is_preamble(event)), None)

    def reply(self, *, whole: bool = False) -> Reply:
        """The reply so far. Its items are complete only if `whole`, here and when the tap was made."""
        stream = self._kept(whole=whole) + self._partial
        reply = self._reply(stream, whole=whole)
        # In a stream, only a call has a name, unless the stream repeats the tools and so ends with its items.
        if not reply.has_all_items and b'"tools"' not in stream:
            reply.called = [name.decode(errors="replace") for name in _NAME.findall(stream)]
        return reply

    def _reply(self, stream: bytes, *, whole: bool) -> Reply:
        if not whole and self.ended and (ends := self._framing.edges(stream, _EDGE_EVENTS)):
            reply = self._read(self._framing.payloads(ends))
            if reply.usage and reply.usage.input_tokens and reply.model and reply.output_counted:
                return reply
        reply = self._read(events := self._framing.payloads(stream))
        if self._skipped_chars is not None and not (whole and self._whole):
            reply.items = [self._wire.assistant_message("".join(map(self._wire.text_in, events)))]
            reply.unread_chars, reply.has_all_items = round(self._skipped_chars), False
        else:
            reply.has_all_items = True
        return reply

    def _kept(self, *, whole: bool = False) -> bytes:
        middle = map(zlib.decompress, self._middle) if whole else ()
        return b"".join([self._start, *middle, self._tail])

    def _read(self, events: list[JsonObject]) -> Reply:
        reply = self._wire.read_events(events)
        reply.closed |= self.ended
        return reply

    def _take_whole_events(self, chunk: bytes) -> bytes:
        searched = len(self._partial)
        self._partial += chunk
        end = self._framing.whole_events_end(self._partial, searched)
        if not end and len(self._partial) > _LONGEST_EVENT_BYTES:
            end = len(self._partial)  # no provider's event is this long
        block = bytes(self._partial[:end])
        del self._partial[:end]
        return block

    def _keep(self, block: bytes) -> None:
        if self._last_event and (found := self._last_event.search(block)):
            self.ended |= any(map(self._is_last, self._framing.split(block, found.start())))
        self._tail += block
        if len(self._tail) > 3 * _END_BYTES:
            self._start = self._start or self._take_from_tail(_END_BYTES) or self._take_first_event()
            self._skip(self._take_from_tail(len(self._tail) - _END_BYTES))

    def _take_from_tail(self, most_bytes: int) -> bytes:
        """Remove the oldest whole events, up to this size."""
        end = self._framing.whole_events_end(self._tail[: max(0, most_bytes)], 0)
        taken = bytes(self._tail[:end])
        del self._tail[:end]
        return taken

    def _take_first_event(self) -> bytes:
        return self._take_from_tail(len(next(self._framing.split(bytes(self._tail)))))

    def _skip(self, stretch: bytes) -> None:
        """Let go of a stretch of the middle, and note about how much output it held."""
        if sample := list(islice(self._framing.split(stretch), _SAMPLED_EVENTS)):
            chars = sum(len(self._wire.text_in(self._framing.payload(event))) for event in sample)
            self._skipped_chars = (self._skipped_chars or 0) + chars * len(stretch) / sum(map(len, sample))
            if self._whole:
                self._middle.append(zlib.compress(stretch, 1))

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


class LargeReplyTap(StreamTap):
    """Watches one JSON object pass. Its model and usage stand before or after the bulk, so they are read."""

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self._first_bytes = self._last_bytes = b""

    def feed(self, chunk: bytes) -> bytes:
        self._first_bytes += chunk[: _LARGE_END_BYTES - len(self._first_bytes)]
        self._last_bytes = (self._last_bytes + chunk[-_LARGE_END_BYTES:])[-_LARGE_END_BYTES:]
        return chunk

    def reply(self, *, whole: bool = False) -> Reply:
        reply = self._wire.read_reply(
            _leading_members(self._first_bytes) | _trailing_members(self._last_bytes)
        )
        reply.closed = self._last_bytes.rstrip().endswith((b"}", b"]"))
        return reply


def _leading_members(head: bytes) -> JsonObject:
    text, at, members = head.decode(errors="replace"), 0, {}
    with contextlib.suppress(ValueError, RecursionError):
        while key := _KEY.match(text, at):
            members[key[1]], at = jsonio.loads_at(text, key.end())
    return members


def _trailing_members(tail: bytes) -> JsonObject:
    """Only from a key of the outermost object do the brackets balance to the end."""
    members: JsonObject = {}
    for key in islice(reversed(list(_LATER_KEY.finditer(tail))), _MOST_TRIES):
        with contextlib.suppress(ValueError):
            members = jsonio.loads(b"{" + tail[key.start() + 1 :])
    return members
