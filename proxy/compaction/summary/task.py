"""Which summary to buy for a call, if any."""

from dataclasses import dataclass

from proxy.call import Call
from proxy.compaction.checkpoint.origins import Origin
from proxy.compaction.checkpoint.prefixes import end_of
from proxy.compaction.checkpoint.view import View
from proxy.compaction.fold.cuts import summary_end
from proxy.compaction.policy import tuning
from proxy.compaction.policy.rules import Decision
from proxy.compaction.policy.situation import allowance_for
from proxy.store.records import SummaryRecord


@dataclass(frozen=True, slots=True)
class SummaryTask:
    """A summary that is to be written."""

    call: Call
    view: View
    end: int
    """It covers the history up to this position."""
    earlier: str
    """The summary that it continues."""
    earlier_end: int
    summary_tokens: int
    origin: Origin


def summary_task(
    call: Call, view: View, ready: SummaryRecord | None, decision: Decision
) -> SummaryTask | None:
    """The summary to buy, unless a recent one is `ready` or there is too little that is new."""
    settings, history = call.settings, call.request.history
    if not settings.buys_summaries or settings.shadow or not decision.wants_summary:
        return None
    if call.request.compacts:  # the client's own summary is about to replace this history
        return None
    end, earlier_end = summary_end(history, settings.keep_turns, decision.settled_end), view.summary_end
    earlier = view.checkpoint.record.summary if view.checkpoint else ""
    if ready:
        earlier, earlier_end = ready.text, end_of(history, ready.prefix)
    elif not earlier:  # a checkpoint of shadow mode only stands as if it had one
        earlier_end = history.leading
    uncovered = history.tokens(max(earlier_end, history.opening_end), end)
    if uncovered < max(tuning.WORTH_SUMMARIZING_TOKENS, len(earlier) // 2):  # twice its tokens
        return None
    if ready and uncovered < tuning.STALE_SUMMARY_SHARE * view.tokens():
        return None
    summary_tokens = allowance_for(call, view, decision.limit_tokens).total_tokens // 3
    origin = Origin.of(call.request, decision.settled_end or len(history))
    return SummaryTask(call, view, end, earlier, earlier_end, summary_tokens, origin)
