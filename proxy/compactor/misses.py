"""Notice a client that keeps rewriting its past, so that no summary is bought only to be thrown away."""

from dataclasses import dataclass

from proxy.bounded import BoundedCache
from proxy.compaction import Prefix, begins_with, end_of, has_results, prefix_of, result_hashes
from proxy.history.entry import short_hash
from proxy.history.history import History
from proxy.history.message import Role

_TOLERATED = 2
_LOOKED_BACK_MESSAGES = 200


@dataclass(frozen=True, slots=True)
class _Trace:
    prefix: Prefix
    result_hashes: bytes
    misses: int


class Misses:
    """Counts a history's misses. Its hashes change, so it is followed by its latest replies, which do not."""

    def __init__(self) -> None:
        self._traces: BoundedCache[bytes, _Trace] = BoundedCache(2**24)

    def keeps_missing(self, history: History, end: int) -> bool:
        """Note that a summary up to `end` is wanted, and say whether the last few were wanted in vain."""
        keys = _reply_keys(history)
        if not keys:
            return False
        last = next(filter(None, map(self._traces.get, keys)), None)
        moved_on = self._traces.get(keys[0]) is None
        misses = 0
        if last and not _still_holds(history, last):
            misses = last.misses + 1 if moved_on else 0
        elif last and not moved_on:
            misses = last.misses
        hashes = result_hashes(history, end)
        self._traces.put(keys[0], _Trace(prefix_of(history, end), hashes, misses), 400 + len(hashes))
        return misses >= _TOLERATED


def _reply_keys(history: History) -> list[bytes]:
    """A key for each recent reply, the latest first."""
    recent = reversed(history.entries[-_LOOKED_BACK_MESSAGES:])
    owner = history.index.seed + short_hash(history.audience)
    return [owner + e.fingerprint for e in recent if e.role is Role.ASSISTANT and not e.leads]


def _still_holds(history: History, trace: _Trace) -> bool:
    return begins_with(history, trace.prefix) and has_results(
        history, end_of(history, trace.prefix), trace.result_hashes
    )
