"""A period's avoidable costs, each with its remedy. `docs/costs.md` says how they are reckoned."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from proxy import jsonio
from proxy.ledger.costs import price_remedy
from proxy.ledger.money import usd
from proxy.store import Reader, Scope, Sums
from proxy.store.records import CallRecord

_LEAST_TOOL_CALLS = 10  # in fewer, a tool may just not have been needed yet
_MOST_TOOL_SETS = 5
_NAMED_TOOLS = 5
# A miss at a compaction is not here: it is the price of a saving, and the net savings count it.
_MISSES = {
    "system": (
        "The system text changes",
        "Keep the system text the same from call to call. Put a clock, or whatever else changes, at the end "
        "of the newest message.",
    ),
    "tools": (
        "The tool definitions change",
        "Send the same tools, in the same order, on every call of a conversation.",
    ),
    "history": (
        "Earlier messages change",
        "Have the client only append to its history. Turn off its own trimming, and let Pleat compact.",
    ),
    "settings": (
        "A setting changes",
        "Keep the reasoning effort, thinking, tool choice and output format the same within a conversation.",
    ),
    "model": (
        "The model changes",
        "Keep a conversation on one model and upstream, or switch while it is short. Each has its own cache.",
    ),
    "expired": (
        "The cache expires in a pause",
        'Ask for a longer lifetime: "ttl": "1h" in Claude\'s cache markers, or OpenAI\'s '
        "prompt_cache_retention or prompt_cache_options.",
    ),
    "unmarked": (
        "The history has no cache marker",
        "Set add_cache_markers = true. A client that places markers of its own must mark its newest message.",
    ),
    "unknown": (
        "The provider misses its cache",
        "Behind a gateway, keep a conversation on one provider and key. On OpenAI, set a prompt_cache_key.",
    ),
}


class AvoidableCost(Struct):
    """One finding."""

    kind: Literal["cache_miss", "unused_tools", "loop", "forgetting", "unpriced_model"]
    subject: str
    """A miss's cause, a set of tools or a model. Empty for the other kinds."""
    cost_nanos: int | None
    """None where the price is unknown."""
    calls: int
    title: str
    detail: str
    remedy: str
    # The latest example, if there is one.
    conversation: str = ""
    call_id: str = ""


def avoidable_costs(reader: Reader, scope: Scope, totals: Sums | None = None) -> list[AvoidableCost]:
    """The findings, costliest first. Those without a price come last. `totals` are the scope's, if known."""
    totals = totals or reader.totals(scope)
    found = [
        *_cache_misses(reader, scope),
        *_unused_tools(reader, scope),
        *_loops(reader, scope, totals),
        *_forgetting(reader, scope, totals),
        *_unpriced_models(reader, scope, totals),
    ]
    return sorted(found, key=lambda finding: (-(finding.cost_nanos or 0), -finding.calls))


def _example(call: CallRecord | None) -> tuple[str, str]:
    return (call.conversation, call.id) if call else ("", "")


def _known(nanos: int, sums: Sums) -> int | None:
    return None if sums.unpriced_calls and not nanos else nanos


def _cache_misses(reader: Reader, scope: Scope) -> Iterator[AvoidableCost]:
    for cause, sums in reader.sums("miss_cause", scope, list(_MISSES)).items():
        nanos = _known(sums.cache_miss_nanos, sums)
        if nanos != 0 and (latest := reader.latest_miss(scope, cause)):
            title, remedy = _MISSES[cause]
            yield AvoidableCost(
                "cache_miss", cause, nanos, sums.calls, title, latest.cache_miss, remedy, *_example(latest)
            )


def _unused_tools(reader: Reader, scope: Scope) -> Iterator[AvoidableCost]:
    used = reader.sums("tool_set", scope, names=["calls", "unpriced_calls", "tool_schema_nanos"])
    sets = [(name, sums) for name, sums in used.items() if name and sums.calls >= _LEAST_TOOL_CALLS]
    for tool_set, sums in sorted(sets, key=lambda item: -item[1].tool_schema_nanos)[:_MOST_TOOL_SETS]:
        # Each process lists what it has not seen called, so a tool is unused only if it is in every list.
        lists: list[dict[str, float]] = list(map(jsonio.loads, reader.unused_tool_lists(tool_set)))
        unused = {
            name: share for name, share in (lists or [{}])[0].items() if all(name in other for other in lists)
        }
        if not unused:
            continue
        names, share = sorted(unused, key=lambda name: -unused[name]), sum(unused.values())
        rest = f" and {len(names) - _NAMED_TOOLS} more" if len(names) > _NAMED_TOOLS else ""
        yield AvoidableCost(
            "unused_tools",
            tool_set,
            _known(round(sums.tool_schema_nanos * share), sums),
            sums.calls,
            "Tools are defined but never called",
            f"{', '.join(names[:_NAMED_TOOLS])}{rest}: {share:.0%} of the definitions",
            "Remove them from the client, or turn off the MCP server that brings them. Where the provider "
            "can search for tools, set defer_loading on them.",
            *_example(reader.latest_with_tools(scope, tool_set)),
        )


def _loops(reader: Reader, scope: Scope, totals: Sums) -> Iterator[AvoidableCost]:
    if totals.loop_calls:
        yield AvoidableCost(
            "loop",
            "",
            _known(totals.loop_nanos, totals),
            totals.loop_calls,
            "An agent goes round in a loop",
            "the same tool calls, with the same results, again and again",
            "End it with `pleat stop CONVERSATION`. A webhook hears of the next one at once, and a budget "
            'with per = "conversation" caps it.',
            *_example(reader.latest_in_loop(scope)),
        )


def _forgetting(reader: Reader, scope: Scope, totals: Sums) -> Iterator[AvoidableCost]:
    if totals.forgetting_calls:
        yield AvoidableCost(
            "forgetting",
            "",
            _known(totals.forgetting_nanos, totals),
            totals.forgetting_calls,
            "The model misses what was folded",
            f"folded files read again: {totals.files_reread:,}; failed edits of one: {totals.edits_failed:,}",
            "Compact later and keep more: raise saving_floor_tokens and keep_share, as `--config careful` "
            "does. Weigh this against the net savings.",
            *_example(reader.latest_forgetting(scope)),
        )


def _unpriced_models(reader: Reader, scope: Scope, totals: Sums) -> Iterator[AvoidableCost]:
    if not totals.unpriced_calls:
        return
    models = reader.unpriced_models(scope)
    for model, sums in reader.sums("model", scope, list(models)).items():
        stand_in, remedy = models[model], price_remedy(model)
        detail = f"about ${usd(sums.stand_in_nanos):,.2f} at the prices of {stand_in}"
        yield AvoidableCost(
            "unpriced_model",
            model,
            None,
            sums.unpriced_calls,
            f"{model} has no price",
            detail if stand_in else "its cost is in no total and no budget",
            f"{remedy[0].upper()}{remedy[1:]}.",
        )
