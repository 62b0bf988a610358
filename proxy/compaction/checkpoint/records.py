"""Start the record of a new checkpoint."""

from collections.abc import Sequence

from proxy.call import Call
from proxy.compaction.checkpoint.origins import origin_in, with_origin
from proxy.compaction.checkpoint.prefixes import prefix_of, record_id, result_hashes
from proxy.compaction.checkpoint.view import Checkpoint, Layout, View
from proxy.store.records import Anchor, CheckpointRecord, Method


def new_record(
    call: Call, view: View, end: int, layout: Layout, method: Method, reason: str, summary_id: str = ""
) -> CheckpointRecord:
    """The checkpoint after the view's own, covering the history up to `end`. Its texts are still empty.

    `summary_id` names the record that its summary comes from, if that is not the view's checkpoint.
    """
    history, labels = call.request.history, call.labels
    prefix, hashes = prefix_of(history, end), result_hashes(history, end)
    generation = view.checkpoint.record.generation + 1 if view.checkpoint else 0
    origin = origin_in(summary_id or view.checkpoint_id)
    record = CheckpointRecord(
        id=with_origin(record_id(prefix, hashes, generation, layout.squeezed_for_tokens), origin),
        at_ms=labels.at_ms,
        conversation=labels.conversation,
        call_id=labels.id,
        turn=labels.turn,
        prefix=prefix,
        generation=generation,
        result_hashes=hashes,
        method=method,
        reason=reason,
        shadow=labels.shadow,
        messages_before=view.message_count(),
        messages_after=0,
        tokens_before=call.sizes.scaled(view.tokens()),
        tokens_after=0,
        text="",
        summary="",
        digest="",
        layout=layout.encode(),
    )
    after = View(call.request, Checkpoint(record, layout))
    record.messages_after, record.tokens_after = after.message_count(), call.sizes.scaled(after.tokens())
    return record


def renumbered(record: CheckpointRecord, refused: Sequence[Anchor]) -> CheckpointRecord:
    """The record, in a generation whose id no refused checkpoint has."""
    while any(anchor.id == record.id for anchor in refused):
        record.generation += 1
        squeezed_for = Checkpoint.of(record).layout.squeezed_for_tokens
        plain_id = record_id(record.prefix, record.result_hashes, record.generation, squeezed_for)
        record.id = with_origin(plain_id, origin_in(record.id))
    return record
