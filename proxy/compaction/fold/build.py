"""Make the record of a new checkpoint. Plain functions, slow enough to belong in a thread."""

from dataclasses import dataclass

import msgspec

from proxy.compaction.call import Call
from proxy.compaction.checkpoint.prefixes import end_of, prefix_of, record_id, result_hashes
from proxy.compaction.checkpoint.view import Checkpoint, Kept, Layout, View
from proxy.compaction.fold.ladder import FoldLimits, fold
from proxy.compaction.policy.allowance import SUMMARY_TOKENS, checkpoint_tokens, share_out
from proxy.compaction.policy.rules import AUTO_SHARE, FULL_SHARE
from proxy.compaction.summary.text import topics_of
from proxy.history.counting import Count
from proxy.settings import Settings
from proxy.spend.rows import label
from proxy.store.records import CheckpointRecord, DigestItems, Method, SummaryRecord


@dataclass(frozen=True, slots=True)
class CompactionRequest:
    reason: str
    limit_tokens: int | None
    """In the provider's tokens."""
    repair: bool = False
    forced: bool = False
    wants_summary: bool = False


def allowed_tokens(call: Call, view: View, limit_tokens: int | None, settings: Settings) -> int:
    history, standing, limit = view.request.history, view.request.standing_tokens, call.unscaled(limit_tokens)
    removable = view.tokens() - standing - history.tokens(history.newest_start)
    return checkpoint_tokens(removable, None if limit is None else limit - standing, settings.keep_share)


def compacted(
    call: Call,
    view: View,
    summary: SummaryRecord | None,
    demand: CompactionRequest,
    settings: Settings,
    count: Count,
) -> CheckpointRecord:
    history, before = call.request.history, view.checkpoint
    text = summary.text if summary else before.record.summary if before else ""
    summary_end = end_of(history, summary.prefix) if summary else view.summary_end
    unseen = SUMMARY_TOKENS if settings.shadow and settings.buys_summaries else 0
    # A repair is about validity, not size, so it keeps all that it can.
    total = view.tokens() if demand.repair else allowed_tokens(call, view, demand.limit_tokens, settings)
    brief = FoldLimits(
        share_out(max(total // 2, total - unseen)),
        call.unscaled(demand.limit_tokens),
        call.unscaled(int(FULL_SHARE * call.window_tokens) if call.window_tokens and call.may_clip else None),
        text,
        before.record.details.digest if before else DigestItems(),
        demand.repair,
    )
    folded = fold(call.request, brief, settings, count)
    # The key covers all that the summary tells of, and never less than the checkpoint that it replaces.
    end, shift = max(folded.draft.end, summary_end, view.end), history.leading
    kept = [Kept(folded.draft.end - shift, end - shift)] if end > folded.draft.end else []
    layout = Layout(
        [*folded.draft.pieces, *kept],
        len(history) - shift,
        folded.folded_end - shift,
        summary_end - shift,
        unseen,
    )
    if folded.method in ("clip", "window") and call.window_tokens and demand.limit_tokens:
        by_window = demand.limit_tokens >= int(AUTO_SHARE * call.window_tokens) or folded.method == "clip"
        layout = msgspec.structs.replace(layout, squeezed_for_tokens=call.window_tokens if by_window else 0)
    record = new_record(call, view, end, layout, folded.method, demand.reason)
    if folded.method == "summary" and not summary:
        record.method = "digest"
    record.text, record.summary, record.digest = (
        "\n\n".join(folded.draft.texts),
        text,
        folded.spec.digest.text,
    )
    record.details = folded.details
    record.topics = [label(topic) for topic in topics_of(text)]
    return record


def new_record(
    call: Call, view: View, end: int, layout: Layout, method: Method, reason: str
) -> CheckpointRecord:
    """The checkpoint after the view's own, covering the history up to `end`. Its texts are still empty."""
    history, row = call.request.history, call.row
    prefix, hashes = prefix_of(history, end), result_hashes(history, end)
    generation = view.checkpoint.record.generation + 1 if view.checkpoint else 0
    record = CheckpointRecord(
        id=record_id(prefix, hashes, generation, layout.squeezed_for_tokens),
        at_ms=row.at_ms,
        conversation=row.conversation,
        call_id=row.id,
        turn=row.turn,
        prefix=prefix,
        generation=generation,
        result_hashes=hashes,
        method=method,
        reason=reason,
        shadow=row.shadow,
        messages_before=view.message_count(),
        messages_after=0,
        tokens_before=call.scaled(view.tokens()),
        tokens_after=0,
        text="",
        summary="",
        digest="",
        layout=layout.encode(),
    )
    after = View(call.request, Checkpoint(record, layout))
    record.messages_after, record.tokens_after = after.message_count(), call.scaled(after.tokens())
    return record
