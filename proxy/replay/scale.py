"""Bring a log's histories to the size that the provider reported.

A log lacks the system text and tools, and the provider counts in its own way and reads things that the log
does not show. So a prompt's recorded size is taken as a fixed part, plus a factor times what can be counted.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from proxy.history.message import Message
from proxy.replay.logs.reader import LoggedCall, MessageChain, ThreadKey
from proxy.wire.reply import Usage

_FACTORS = (0.7, 2.0)
"""Beyond these, the growth of the prompts is not that of the logged text."""
_SHRUNK_SHARE = 0.9
"""Of the prompt before. Below it, something other than growth has happened."""
_MOST_FIXED_TOKENS = 200_000
"""No system text and tools are larger."""
_FITS = (0.7, 2.0)
"""A recorded size over the rebuilt one. Beyond these, the history is not what was sent."""


@dataclass(frozen=True, slots=True)
class FittedCall:
    """A call whose history accounts for its recorded size."""

    call: LoggedCall
    history: MessageChain
    factor: float = 1.0
    """The provider's tokens for each counted one."""
    fixed_tokens: int = 0
    """The counted tokens that stand in for the system text and tools."""
    unseen_tokens: int = 0
    """What the provider read beyond the rebuilt prompt. Pleat is not credited with folding any of it."""
    unseen_before_tokens: int = 0
    """The same for the call before it in its thread."""

    def shortened(self, counted: Usage) -> Usage:
        """The recorded usage, had the prompt been one for which the simulator counts this.

        The cache gives no more than it really did, so a miss in the log is a miss here too. What is new is
        written to the cache, or not, as it really was.
        """
        recorded, usage = self.call.usage, self._scaled(counted)
        tokens = min(recorded.input_tokens, usage.input_tokens + self.unseen_tokens)
        read = min(recorded.cache_read_tokens, usage.cache_read_tokens + self.unseen_before_tokens, tokens)
        written = max(0, tokens - read - recorded.uncached_tokens) if recorded.cache_write_tokens else 0
        return replace(
            recorded,
            uncached_tokens=tokens - read - written,
            cache_read_tokens=read,
            cache_write_tokens=written,
            long_cache_write_tokens=written
            * recorded.long_cache_write_tokens
            // (recorded.cache_write_tokens or 1),
        )

    def of_summary(self, counted: Usage) -> Usage:
        """The usage of a summary that this call set off.

        One that shares its prompt reads the unseen part too.
        """
        usage = self._scaled(counted)
        if usage.cache_read_tokens:
            usage.cache_read_tokens += self.unseen_tokens
        return usage

    def _scaled(self, usage: Usage) -> Usage:
        return replace(
            usage,
            uncached_tokens=round(usage.uncached_tokens * self.factor),
            cache_read_tokens=round(usage.cache_read_tokens * self.factor),
            cache_write_tokens=round(usage.cache_write_tokens * self.factor),
            long_cache_write_tokens=round(usage.long_cache_write_tokens * self.factor),
        )


def fitted(histories: Mapping[LoggedCall, MessageChain], count: Callable[[Message], int]) -> list[FittedCall]:
    """Those of a stretch's calls whose histories fit their usage."""
    totals: dict[MessageChain, tuple[int, MessageChain]] = {}
    prompts = {call: _counted(history, count, totals) for call, history in histories.items()}
    factor = _factor({call: tokens for call, (tokens, _) in prompts.items()})
    fixed: dict[tuple[str, str], int] = {}
    unseen: dict[ThreadKey, int] = {}
    calls = []
    for call, (tokens, opening) in prompts.items():
        recorded = call.usage.input_tokens / factor
        lacking = min(max(0, round(recorded - tokens)), _MOST_FIXED_TOKENS)
        # A fork's file has a copy of the opening, so that is known by its text.
        fixed_tokens = fixed.setdefault((call.model, opening.message.text), lacking)
        if _FITS[0] <= recorded / max(1, fixed_tokens + tokens) <= _FITS[1]:
            unseen_tokens = max(0, call.usage.input_tokens - round((fixed_tokens + tokens) * factor))
            before_tokens = unseen.get(call.thread, unseen_tokens)
            calls.append(
                FittedCall(call, histories[call], factor, fixed_tokens, unseen_tokens, before_tokens)
            )
            unseen[call.thread] = unseen_tokens
    return calls


def _counted(
    reply: MessageChain, count: Callable[[Message], int], totals: dict[MessageChain, tuple[int, MessageChain]]
) -> tuple[int, MessageChain]:
    """The tokens of the prompt before a reply, and its first message. `totals` remembers them."""
    new, at = [], reply.before
    while at and at not in totals:
        new.append(at)
        at = at.before
    tokens, opening = totals[at] if at else (0, new[-1])
    for link in reversed(new):
        tokens += count(link.message)
        totals[link] = tokens, opening
    return tokens, opening


def _factor(counted: Mapping[LoggedCall, int]) -> float:
    """How much the recorded prompts grew for each token that the histories grew."""
    recorded_growth = counted_growth = 0
    latest: dict[tuple[ThreadKey, str], tuple[int, int]] = {}
    for call, tokens in counted.items():
        recorded, key = call.usage.input_tokens, (call.thread, call.model)
        recorded_before, tokens_before = latest.get(key, (recorded, tokens))
        if tokens > tokens_before and recorded >= _SHRUNK_SHARE * recorded_before:
            recorded_growth += recorded - recorded_before
            counted_growth += tokens - tokens_before
        latest[key] = recorded, tokens
    return min(max(recorded_growth / counted_growth, _FACTORS[0]), _FACTORS[1]) if counted_growth else 1.0
