"""Make checkpoints that meet the caps on bytes and images. Slow enough to belong in a thread."""

import dataclasses

from msgspec.structs import replace

from proxy.call import Call
from proxy.compaction.checkpoint.records import new_record
from proxy.compaction.checkpoint.view import Checkpoint, View
from proxy.compaction.fold.build import CompactionRequest, compacted
from proxy.compaction.fold.media import fold_media, media_bytes
from proxy.compaction.policy import tuning
from proxy.compaction.policy.caps import exceeded_cap
from proxy.history.counting import Count
from proxy.store.records import CheckpointRecord, Method, SummaryRecord

_MOST_SQUEEZES = 3
_SQUEEZE_SHARE = 0.9  # bytes and tokens are only roughly in proportion


def without_old_media(call: Call, view: View, reason: str, count: Count) -> CheckpointRecord | None:
    """A checkpoint that gives up old media and nothing else. None where that is not enough."""
    if not view.can_fold_media():
        return None
    record = _media_folded(call, view, view, "media", reason, count)
    after, cap = View(call.request, Checkpoint.of(record)), call.sizes.bytes_cap
    mostly_text = cap and after.size_bytes() - media_bytes(after) > tuning.PREPARE_SHARE * cap.amount
    return None if not record.text or mostly_text or exceeded_cap(call.sizes, after) else record


def compacted_within_caps(
    call: Call, view: View, summary: SummaryRecord | None, wanted: CompactionRequest, count: Count
) -> CheckpointRecord:
    """The checkpoint that follows the view's, with as much less text and media as the caps demand."""
    history, cap, squeezed = call.request.history, call.sizes.bytes_cap, call
    for squeezes_left in reversed(range(_MOST_SQUEEZES + 1)):
        record = compacted(squeezed, view, summary, wanted, count)
        after = View(call.request, Checkpoint.of(record))
        if not (cap and squeezes_left and after.size_bytes() > cap.amount):
            break
        room_bytes = max(cap.amount // 2, cap.amount - media_bytes(after, history.newest_start))
        if (text_bytes := after.size_bytes() - media_bytes(after)) <= room_bytes:
            break
        # The ladder knows only tokens, so it is given the window that these bytes come to.
        window = int(_SQUEEZE_SHARE * record.tokens_after * room_bytes / text_bytes) or 1
        squeezed = replace(call, sizes=replace(call.sizes, window_tokens=window, may_clip=not cap.unverified))
        wanted = dataclasses.replace(wanted, limit_tokens=window)
    if squeezed is call and not exceeded_cap(call.sizes, after):
        return record
    final = _media_folded(call, view, after, record.method, wanted.reason, count)
    final.text = "\n\n".join(filter(None, (record.text, final.text)))
    return final


def _media_folded(
    call: Call, before: View, view: View, method: Method, reason: str, count: Count
) -> CheckpointRecord:
    """The checkpoint after `before`'s, which is `view` with media folded."""
    folded = fold_media(view, call.sizes, tuning.MOST_OF_ROOM, count)
    layout = view.layout
    squeezed_for = (call.sizes.window_tokens or 0) if layout.squeezed_for_tokens else 0
    layout = replace(layout, pieces=folded.pieces, squeezed_for_tokens=squeezed_for)
    record = new_record(call, before, folded.end, layout, method, reason, view.checkpoint_id)
    record.text = "\n".join(folded.marks)
    if view.checkpoint:
        base = view.checkpoint.record
        record.summary, record.digest, record.details = base.summary, base.digest, base.details
        record.topics = base.topics
    return record
