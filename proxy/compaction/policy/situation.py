"""Put a call into the numbers that the policy decides on."""

from bisect import bisect_left
from dataclasses import replace

from proxy.compaction.call import Call
from proxy.compaction.checkpoint.view import View
from proxy.compaction.policy.rules import Decision, Situation, Urgency, decide
from proxy.compaction.summary.summarizer import fit_to_summarize
from proxy.history.message import Role
from proxy.settings import Settings
from proxy.spend.prices import Prices

_SHORT_HISTORY_TOKENS = 2000
_SMALL_TOKENS = 1000  # below this, neither prices nor growth have any bearing


def decision_for(call: Call, view: View, settings: Settings, prices: Prices) -> Decision:
    history, situation = call.request.history, _situation(call, view, settings, prices)
    decision = decide(situation, settings)
    if call.wish != "force" or decision.urgency is Urgency.MUST or view.made_at == len(history):
        return decision
    turns = len(history.turn_starts)
    if turns < 2 or (turns <= settings.keep_turns + 1 and situation.removable_tokens < _SHORT_HISTORY_TOKENS):
        return replace(decision, urgency=Urgency.NONE, reason="the history is too short to compact")
    return replace(decision, urgency=Urgency.MUST, reason="x-pleat-compact forced it")


def _situation(call: Call, view: View, settings: Settings, prices: Prices) -> Situation:
    """What earlier calls cost is read off the history, so that it is the same after a restart."""
    history, row, tokens = call.request.history, call.row, view.tokens()
    earlier, size, end = [], tokens, len(history)
    if tokens > _SMALL_TOKENS:
        for start in reversed(history.turn_starts[bisect_left(history.turn_starts, view.made_at) :]):
            size, end = size - history.tokens(start, end), start
            earlier.append(call.scaled(size))
    replied = None
    if earlier and view.made_at == history.leading:
        replied = call.scaled(
            sum([entry.tokens for entry in history.entries if entry.role is Role.ASSISTANT])
        )
    assert call.own.threshold
    return Situation(
        tokens=call.scaled(tokens),
        standing_tokens=call.scaled(call.request.standing_tokens),
        newest_tokens=call.scaled(history.tokens(history.newest_start)),
        earlier_tokens=earlier[::-1],
        window_tokens=call.window_tokens,
        threshold=call.own.threshold,
        price=prices.find(row.upstream, row.request_model, row.at_ms) if earlier else None,
        buys_summaries=settings.buys_summaries,
        cache_expired=call.cache_warm is False,
        provider_caches=call.session.provider_caches,
        replied_tokens=replied,
        summary_from_cache=bool(earlier) and fit_to_summarize(view, len(history)),
    )
