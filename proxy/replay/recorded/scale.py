"""Bring a log's histories to the size that the provider reported.

A log lacks the system text and tools, and the provider counts in its own way and reads things that the log
does not show. So a prompt's recorded size is taken as a fixed part, plus a factor times what can be counted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from proxy.history.message import Message
from proxy.replay.logs.reader import History, RecordedUsage
from proxy.replay.recorded.stretches import Step
from proxy.simulator import Usage

_FACTORS = (0.7, 2.0)
"""Beyond these, the growth of the prompts is not that of the logged text."""
_SHRUNK_SHARE = 0.9
"""Of the prompt before. Below it, something other than growth has happened."""
_MOST_FIXED_TOKENS = 200_000
"""No system text and tools are larger."""
_FITS = (0.7, 2.0)
"""A recorded size over the rebuilt one. Beyond these, the history is not what was sent."""


@dataclass(frozen=True, slots=True)
class Sized:
    """A step, and its prompt's size in counted tokens."""

    step: Step
    fixed_tokens: int
    """What stands in for the system text and tools."""
    tokens: int
    """With the fixed part."""


@dataclass(frozen=True)
class Scale:
    """How the histories of one stretch relate to its recorded usage."""

    factor: float
    """The provider's tokens for each counted one."""
    steps: list[Sized]
    """Those whose history accounts for their recorded size."""


def fitted(steps: Sequence[Step], count: Callable[[Message], int]) -> Scale:
    totals: dict[History, tuple[int, History]] = {}
    prompts = [_counted(step.history, count, totals) for step in steps]
    factor = _factor(steps, [tokens for tokens, _ in prompts])
    fixed: dict[tuple[str, ...], int] = {}
    sized = []
    for step, (tokens, opening) in zip(steps, prompts, strict=True):
        recorded = step.call.usage.input_tokens / factor
        lacking = min(max(0, round(recorded - tokens)), _MOST_FIXED_TOKENS)
        # A fork's file has a copy of the opening, so that is known by its text.
        fixed_tokens = fixed.setdefault((step.call.model, opening.message.text), lacking)
        if _FITS[0] <= recorded / max(1, fixed_tokens + tokens) <= _FITS[1]:
            sized.append(Sized(step, fixed_tokens, fixed_tokens + tokens))
    return Scale(factor, sized)


def _counted(
    reply: History, count: Callable[[Message], int], totals: dict[History, tuple[int, History]]
) -> tuple[int, History]:
    """The tokens of the prompt before a reply, and its first message. `totals` remembers them."""
    new, at = [], reply.before
    while at and at not in totals:
        new.append(at)
        at = at.before
    tokens, opening = totals[at] if at else (0, new[-1])
    for one in reversed(new):
        tokens += count(one.message)
        totals[one] = tokens, opening
    return tokens, opening


def _factor(steps: Sequence[Step], counted: Sequence[int]) -> float:
    """How much the recorded prompts grew for each token that the histories grew."""
    recorded_growth = counted_growth = 0
    latest: dict[object, tuple[int, int]] = {}
    for step, tokens in zip(steps, counted, strict=True):
        recorded, key = step.call.usage.input_tokens, (step.call.thread, step.call.model)
        recorded_before, tokens_before = latest.get(key, (recorded, tokens))
        if tokens > tokens_before and recorded >= _SHRUNK_SHARE * recorded_before:
            recorded_growth += recorded - recorded_before
            counted_growth += tokens - tokens_before
        latest[key] = recorded, tokens
    return min(max(recorded_growth / counted_growth, _FACTORS[0]), _FACTORS[1]) if counted_growth else 1.0


def as_recorded(recorded: RecordedUsage) -> Usage:
    return Usage(
        recorded.uncached_tokens,
        recorded.cache_read_tokens,
        recorded.cache_write_tokens,
        recorded.long_cache_write_tokens,
        recorded.output_tokens,
        recorded.reasoning_tokens,
    )


def shortened(recorded: RecordedUsage, tokens: int, reusable_tokens: int) -> Usage:
    """A recorded call's usage, had its prompt been of this size and shared so much with earlier ones.

    The cache gives no more than it really did, so a miss in the log is a miss here too. What is new is
    written to the cache, or not, as it really was.
    """
    read = min(recorded.cache_read_tokens, reusable_tokens, tokens)
    written = max(0, tokens - read - recorded.uncached_tokens) if recorded.cache_write_tokens else 0
    return replace(
        as_recorded(recorded),
        uncached_tokens=tokens - read - written,
        cache_read_tokens=read,
        cache_write_tokens=written,
        long_cache_write_tokens=written
        and written * recorded.long_cache_write_tokens // recorded.cache_write_tokens,
    )


def scaled(usage: Usage, factor: float) -> Usage:
    return replace(
        usage,
        uncached_tokens=round(usage.uncached_tokens * factor),
        cache_read_tokens=round(usage.cache_read_tokens * factor),
        cache_write_tokens=round(usage.cache_write_tokens * factor),
        long_cache_write_tokens=round(usage.long_cache_write_tokens * factor),
    )
