"""What the policy learns by reading a history: what a checkpoint must hold, and where it must end."""

import asyncio
from dataclasses import dataclass, replace

from proxy.bounded import BoundedCache
from proxy.call import Call
from proxy.compaction.checkpoint.view import View
from proxy.compaction.fold.ladder import needs_of
from proxy.compaction.policy.rules import Decision, Needs
from proxy.compaction.policy.situation import allowance_for, decision_for
from proxy.faults import contained
from proxy.history.history import History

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


@dataclass(frozen=True, slots=True)
class _Reading:
    """The needs of a history, and which history that was."""

    needs: Needs
    length: int
    key: str
    tokens: int

    def is_recent(self, view: View) -> bool:
        history, now_tokens, sizes = view.request.history, view.tokens(), [self.tokens]
        # A history that is first seen whole has a rough size, and counting it is no growth.
        # With a checkpoint, the new size would include text unfolded since, which is growth.
        if not view.checkpoint and self.length <= len(history) and history.key(self.length) == self.key:
            sizes.append(view.tokens(self.length))
        return any(abs(now_tokens - tokens) <= _STALE_SHARE * tokens for tokens in sizes)


class Outlook:
    """Follows the histories that this process has seen lately."""

    def __init__(self) -> None:
        self._tails: BoundedCache[str, _Tail] = BoundedCache(2**24)
        self._readings: BoundedCache[tuple[str, int], _Reading] = BoundedCache(2**22)

    def by_sizes(self, call: Call, view: View) -> Decision:
        """Take in a call, and decide as far as that can be done without reading its history."""
        decision, settled_end = decision_for(call, view), self._settled_end(call.request.history)
        return replace(decision, settled_end=settled_end) if settled_end else decision

    async def with_needs(self, call: Call, view: View, by_sizes: Decision) -> Decision:
        """The final decision. The history is read only once its sizes say that compacting pays."""
        if by_sizes.for_money:
            with contained("reading what is in use"):
                needs = self.known_needs(view) or await self._read_needs(call, view, by_sizes.limit_tokens)
                return replace(decision_for(call, view, needs), settled_end=by_sizes.settled_end)
        return by_sizes

    def known_needs(self, view: View) -> Needs | None:
        """What was read for an earlier call, if that is recent enough."""
        reading = self._readings.get(_needs_key(view))
        return reading.needs if reading and reading.is_recent(view) else None

    async def _read_needs(self, call: Call, view: View, limit_tokens: int | None) -> Needs:
        history, tokens = call.request.history, view.tokens()
        allowance = allowance_for(call, view, limit_tokens)
        needs = await asyncio.to_thread(needs_of, history, allowance, call.settings)
        self._readings.put(_needs_key(view), _Reading(needs, len(history), history.key(len(history)), tokens))
        return needs

    def _settled_end(self, history: History) -> int | None:
        """If the client keeps moving a note or rebuilding its tail, where that begins."""
        root, chain = history.root, history.index.chain
        before, now = self._tails.get(root), _Tail(len(history), chain[-_WATCHED_MESSAGES:])
        if before and before.length >= len(history):
            now = replace(now, changed=before.changed)
        elif before and chain[before.length - 1] != before.chain[-1]:
            again = chain[before.length - len(before.chain) : before.length]
            changed = sum(old != new for old, new in zip(before.chain, again, strict=True))
            now = replace(now, changed=(before.changed[1], changed * (changed < len(again))))
        self._tails.put(root, now, 60 * len(now.chain))
        return len(history) - max(now.changed) if all(now.changed) else None


def _needs_key(view: View) -> tuple[str, int]:
    history = view.request.history
    return history.root, view.made_at
