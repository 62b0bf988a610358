"""Compare each finished call with the one that it goes on from."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from proxy.bounded import BoundedCache
from proxy.compactor import Plan
from proxy.spend.rows import Waste
from proxy.waste.cache_misses import LEAST_TOKENS, Step, diagnose
from proxy.waste.prompts import Overlap, Prompt, overlap, prompt_of, sent_view
from proxy.waste.tool_use import ToolSets
from proxy.wire.reply import Reply, Usage

_HISTORIES_PER_THREAD = 8  # a client may send several under one conversation's name
_LEAST_TOOL_TOKENS = 500
_MISSES_FOR_A_HABIT = 3


class _Latest(NamedTuple):
    """The latest call of one history."""

    prompt: Prompt
    ended: float
    """By `time.perf_counter`."""
    cause: str
    misses_in_a_row: int


class WasteWatch:
    """Remembers each live history's latest prompt. A process compares only the calls that it has served."""

    def __init__(self, limit_bytes: int) -> None:
        self._latest: BoundedCache[tuple[str, str, str], list[_Latest]] = BoundedCache(limit_bytes)
        self._tool_sets = ToolSets()

    def observe(self, plan: Plan, reply: Reply, started: float) -> Waste:
        """What a call wasted, by the usage that its provider reported."""
        usage, request, labels = reply.usage, plan.call.request, plan.call.labels
        if not usage or usage.input_tokens < LEAST_TOKENS or not labels.conversation or request.compacts:
            return Waste()
        key = (labels.caller, labels.conversation, labels.thread)
        known = self._latest.get(key) or []
        # A call that was still running when this one began may not have filled the cache yet.
        matches = [(overlap(one.prompt, request), one) for one in known if one.ended <= started]
        (shared, _), latest = max(matches, key=lambda match: match[0], default=(Overlap(), None))
        prompt = prompt_of(plan, usage, latest.prompt if latest else None)
        latest = latest if shared else None

        waste, in_a_row = self._tools(plan, prompt, reply, len(latest.prompt.entries) if latest else 0), 0
        # Usage that adds up a server-side tool's passes says little of the prompt itself.
        one_pass = reply.prompt_tokens in (None, usage.input_tokens) and not usage.web_searches
        step = _step(plan, latest.prompt, prompt, shared) if latest and one_pass else None
        if latest and step and (miss := diagnose(step)):
            in_a_row = latest.misses_in_a_row + 1 if latest.cause == miss.cause else 1
            phrase = " ".join(miss) + " on every call" * (in_a_row >= _MISSES_FOR_A_HABIT)
            waste = replace(
                waste, cache_miss=phrase, cache_miss_cause=miss.cause, cache_miss_tokens=step.missed_tokens
            )

        others = [one for one in known if one is not latest][: _HISTORIES_PER_THREAD - 1]
        kept = [_Latest(prompt, time.perf_counter(), waste.cache_miss_cause, in_a_row), *others]
        self._latest.put(key, kept, sum([one.prompt.size_bytes for one in kept]))
        return waste

    def _tools(self, plan: Plan, prompt: Prompt, reply: Reply, seen_messages: int) -> Waste:
        request, labels = plan.call.request, plan.call.labels
        # Only a history shows which tools a stream called, so jobs of one call are left out.
        if not (request.tools and request.tools.tokens >= _LEAST_TOOL_TOKENS and request.history.turn_starts):
            return Waste()
        tools, called = self._tool_sets.of(labels.caller, prompt.head.tools), []
        if tools.unused:
            start = min(seen_messages, prompt.newest_start) if tools.listed_ms is not None else 0
            called = [name for entry in prompt.entries[start:] for name in entry.called]
            called += [call.name for item in reply.items for call in request.wire.decode(item).calls]
        return Waste(tool_set=tools.id, unused_tools=tools.note(called, labels.at_ms))


def _step(plan: Plan, before: Prompt, after: Prompt, shared: int) -> Step | None:
    """None where the cache held all that it could have."""
    call, usage = plan.call, after.usage
    if before.usage.input_tokens - usage.cache_read_tokens < LEAST_TOKENS:
        return None
    request, history = call.request, call.request.history
    scale = usage.input_tokens / sent_view(plan).tokens()
    old_tokens = usage.input_tokens - round(scale * history.tokens(history.leading + shared))
    stated = request.wire.cache_lifetime_seconds(request, writes_billed=_writes(before.usage, usage))
    rates = price.base if (price := call.price) else None
    return Step(
        before=before,
        after=after,
        repeated_tokens=min(before.usage.input_tokens, old_tokens),
        head_tokens=round(scale * request.fixed_tokens),
        leading_messages=history.leading,
        compacted=plan.switched and not call.labels.shadow,
        lifetime_seconds=stated or call.settings.cache_lifetime_seconds,
        provider_caches=usage.input_tokens > usage.uncached_tokens
        or bool(rates and rates.cache_read < rates.input),
    )


def _writes(*usages: Usage) -> bool:
    return any(usage.cache_write_tokens for usage in usages)
