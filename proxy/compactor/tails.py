"""Notice a client that keeps changing the end of its history, as with a note that moves along."""

from dataclasses import dataclass, replace

from proxy.bounded import BoundedCache
from proxy.history.history import History

_WATCHED_MESSAGES = 128


@dataclass(frozen=True, slots=True)
class _Tail:
    """The end of a history as the last call sent it."""

    length: int
    chain: list[bytes]
    changed: tuple[int, int] = (0, 0)
    """How many messages at the end the last two calls have changed."""


class Tails:
    """Follows the histories that this process has seen lately."""

    def __init__(self) -> None:
        self._tails: BoundedCache[str, _Tail] = BoundedCache(2**24)

    def settled_end(self, history: History) -> int | None:
        """Take in a call. If the client keeps changing its last messages, return where those begin."""
        root, chain = history.root, history.index.chain
        before, now = self._tails.get(root), _Tail(len(history), chain[-_WATCHED_MESSAGES:])
        if before and before.length >= len(history):
            now = replace(now, changed=before.changed)
        elif before and chain[before.length - 1] != before.chain[-1]:
            again = chain[before.length - len(before.chain) : before.length]
            changed = sum(old != new for old, new in zip(before.chain, again, strict=True))
            now = replace(now, changed=(before.changed[1], changed if changed < len(again) else 0))
        self._tails.put(root, now, 60 * len(now.chain))
        return len(history) - max(now.changed) if all(now.changed) else None
