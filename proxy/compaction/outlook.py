"""What the policy learns by reading a history: what a checkpoint must hold, and where it must end."""

import asyncio
from dataclasses import dataclass, replace

from proxy.bounded import BoundedCache
from proxy.compaction.checkpoint.view import View
from proxy.compaction.fold.ladder import needs_of
from proxy.compaction.policy.allowance import Allowance
from proxy.compaction.policy.rules import Needs
from proxy.history.history import History
from proxy.settings import Settings

_WATCHED_MESSAGES = 128
_STALE_SHARE = 0.15
"""The needs are read again once the prompt has grown by this much."""


@dataclass(frozen=True, slots=True)
class _Tail:
    """The end of a history as the last call sent it."""

    length: int
    chain: list[bytes]
    changed: tuple[int, int] = (0, 0)
    """How many messages at the end the last two calls have changed."""


class Outlook:
    """Follows the histories that this process has seen lately."""

    def __init__(self) -> None:
        self._tails: BoundedCache[str, _Tail] = BoundedCache(2**24)
        self._needs: BoundedCache[tuple[str, int], tuple[int, Needs]] = BoundedCache(2**22)

    def settled_end(self, history: History) -> int | None:
        """Take in a call. If the client keeps moving a note or rebuilding its tail, where that begins."""
        root, chain = history.key(history.root_end), history.index.chain
        before, now = self._tails.get(root), _Tail(len(history), chain[-_WATCHED_MESSAGES:])
        if before and before.length >= len(history):
            now = replace(now, changed=before.changed)
        elif before and chain[before.length - 1] != before.chain[-1]:
            again = chain[before.length - len(before.chain) : before.length]
            changed = sum(old != new for old, new in zip(before.chain, again, strict=True))
            now = replace(now, changed=(before.changed[1], changed * (changed < len(again))))
        self._tails.put(root, now, 60 * len(now.chain))
        return len(history) - max(now.changed) if all(now.changed) else None

    async def needs(self, view: View, allowance: Allowance, settings: Settings) -> Needs:
        history, tokens = view.request.history, view.tokens()
        key = history.key(history.root_end), view.made_at
        known = self._needs.get(key)
        if known is None or abs(tokens - known[0]) > _STALE_SHARE * known[0]:
            known = tokens, await asyncio.to_thread(needs_of, history, allowance, settings)
            self._needs.put(key, known)
        return known[1]
