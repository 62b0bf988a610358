"""Read a JSON reply that is too large to hold, from its two ends."""

import contextlib
import re
from itertools import islice

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.wire.base import Wire
from proxy.wire.reply import Reply
from proxy.wire.stream_tap import StreamTap

_END_BYTES = 2**16
_KEY = re.compile(r'\s*[{,]\s*(?="[^"\\]*"\s*:)"([^"]*)"\s*:\s*')
_LATER_KEY = re.compile(rb',\s*"[^"\\]{1,64}"\s*:')
_MOST_TRIES = 300


class LargeReplyTap(StreamTap):
    """Watches one JSON object pass. Its model and usage stand before or after the bulk, so they are read."""

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self._first_bytes = self._last_bytes = b""

    def feed(self, chunk: bytes) -> bytes:
        self._first_bytes += chunk[: _END_BYTES - len(self._first_bytes)]
        self._last_bytes = (self._last_bytes + chunk[-_END_BYTES:])[-_END_BYTES:]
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
