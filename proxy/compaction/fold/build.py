"""Make the record of a new checkpoint. Plain functions, slow enough to belong in a thread."""

from dataclasses import dataclass

import msgspec

from proxy.call import Call
from proxy.compaction.checkpoint.prefixes import end_of
from proxy.compaction.checkpoint.records import new_record
from proxy.compaction.checkpoint.view import Kept, Layout, View
from proxy.compaction.fold.ladder import FoldLimits, fold
from proxy.compaction.policy.allowance import Allowance
from proxy.compaction.policy.situation import allowance_for
from proxy.compaction.policy.tuning import SUMMARY_TOKENS
from proxy.history.counting import Count
from proxy.sizing import AUTO_SHARE, FULL_SHARE
from proxy.spend.labels import label
from proxy.store.records import CheckpointRecord, DigestItems, SummaryRecord
from proxy.text.summaries import topics_of


@dataclass(frozen=True, slots=True)
class CompactionRequest:
    """Why a checkpoint is wanted, and what it must fit."""

    reason: str
    limit_tokens: int | None
    """In the provider's tokens."""
    repair: bool = False
    forced: bool = False
    wants_summary: bool = False
    settled_end: int | None = None


def compacted(
    call: Call,
    view: View,
    summary: SummaryRecord | None,
    wanted: CompactionRequest,
    count: Count,
) -> CheckpointRecord:
    """The checkpoint that follows the view's."""
    history, before, settings = call.request.history, view.checkpoint, call.settings
    window = call.sizes.window_tokens
    text = summary.text if summary else before.record.summary if before else ""
    summary_end = end_of(history, summary.prefix) if summary else view.summary_end
    unseen = SUMMARY_TOKENS if settings.shadow and settings.buys_summaries else 0
    allowance = allowance_for(call, view, wanted.limit_tokens)
    # A repair is about validity, not size, so it keeps all that it can.
    total = view.tokens() if wanted.repair else allowance.total_tokens
    limits = FoldLimits(
        Allowance(max(total // 2, total - unseen), allowance.most_tokens - unseen, allowance.room_tokens),
        call.sizes.unscaled(wanted.limit_tokens),
        call.sizes.unscaled(int(FULL_SHARE * window) if window and call.sizes.may_clip else None),
        text,
        before.record.details.digest if before else DigestItems(),
        wanted.repair,
        summary_end,
        wanted.settled_end,
    )
    folded = fold(call.request, limits, settings, count)
    if unseen and wanted.wants_summary:  # as if it had been bought, so that the next is due when it would be
        summary_end = folded.folded_end
    # The key covers all that the summary tells of, and never less than the checkpoint that it replaces.
    end, shift = max(folded.draft.end, summary_end, view.end), history.leading
    kept = [Kept(folded.draft.end - shift, end - shift)] if end > folded.draft.end else []
    layout = Layout(
        [*folded.draft.pieces, *kept],
        len(history) - shift,
        folded.folded_end - shift,
        summary_end - shift,
        unseen,
        loaded_tools=folded.draft.loaded_tools,
        folded_files=folded.spec.digest.folded_files,
        folded_instructions={one.origin: one.turn for one in folded.spec.instructions.named},
    )
    if folded.method in ("clip", "window") and window and wanted.limit_tokens:
        by_window = wanted.limit_tokens >= int(AUTO_SHARE * window) or folded.method == "clip"
        layout = msgspec.structs.replace(layout, squeezed_for_tokens=window if by_window else 0)
    record = new_record(call, view, end, layout, folded.method, wanted.reason, summary.id if summary else "")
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
