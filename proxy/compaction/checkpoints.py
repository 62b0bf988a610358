"""Make the record of a new checkpoint. Plain functions, slow enough to belong in a thread."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from proxy import jsonio
from proxy.compaction.allowance import SUMMARY_TOKENS, checkpoint_tokens, share_out
from proxy.compaction.call import Call
from proxy.compaction.flatten import fenced
from proxy.compaction.ladder import Brief, fold
from proxy.compaction.passages import Passage, find_passages
from proxy.compaction.policy import FULL_SHARE
from proxy.compaction.prefixes import end_of, prefix_of, record_id, result_hashes
from proxy.compaction.summary_text import topics_of
from proxy.compaction.view import Checkpoint, Kept, Layout, View, Written
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.settings import Settings
from proxy.spend.rows import label
from proxy.store.records import CheckpointRecord, SummaryRecord

_QUESTION_CHARS = 4000


@dataclass(frozen=True, slots=True)
class Demand:
    reason: str
    limit_tokens: int | None
    """In the provider's tokens."""
    repair: bool = False
    forced: bool = False


def standing_tokens(view: View) -> int:
    history = view.request.history
    return view.request.fixed_tokens + history.tokens(history.leading, history.opening_end)


def allowed_tokens(call: Call, view: View, limit_tokens: int | None, settings: Settings) -> int:
    history, standing, limit = view.request.history, standing_tokens(view), call.unscaled(limit_tokens)
    removable = view.tokens() - standing - history.tokens(history.newest_start)
    return checkpoint_tokens(removable, None if limit is None else limit - standing, settings.keep_share)


def compacted(
    call: Call, view: View, summary: SummaryRecord | None, demand: Demand, settings: Settings, count: Count
) -> CheckpointRecord:
    history, before = call.request.history, view.checkpoint
    text = summary.text if summary else before.record.summary if before else ""
    summary_end = end_of(history, summary.prefix) if summary else view.summary_end
    unseen = SUMMARY_TOKENS if settings.shadow and settings.summarizer.lower() != "none" else 0
    # A repair is about validity, not size, so it keeps all that it can.
    total = view.tokens() if demand.repair else allowed_tokens(call, view, demand.limit_tokens, settings)
    brief = Brief(
        share_out(max(total // 2, total - unseen)),
        call.unscaled(demand.limit_tokens),
        call.unscaled(int(FULL_SHARE * call.window_tokens) if call.window_tokens else None),
        text,
        before.record.digest if before else "",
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
    record = _record(call, view, end, layout, folded.method, demand.reason, settings)
    if folded.method == "summary" and not summary:
        record.method = "digest"
    record.text, record.summary, record.digest = "\n\n".join(folded.draft.texts), text, folded.shape.digest
    record.topics = [label(topic) for topic in topics_of(text)]
    return record


def with_recall(
    call: Call, view: View, documents: Sequence[Passage], settings: Settings, count: Count
) -> CheckpointRecord | None:
    """The current checkpoint, extended through the newest message with passages attached to that."""
    history, before = call.request.history, view.checkpoint
    layout = before.layout if before else Layout([], 0, 0, 0)
    turns, folded_end = history.turns(), history.leading + layout.folded_end
    folded = [turn for turn in turns[1:] if turn.end <= folded_end]
    seen = [
        counted_text(m) for turn in turns if not turn.number or turn.end > folded_end for m in turn.messages
    ]
    passages = find_passages(
        turns[-1].messages[-1].text[-_QUESTION_CHARS:],
        folded,
        visible="\n".join([*seen, _written_text(call, layout)]),
        documents=documents,
        limit=settings.recall_passages,
        min_score=settings.recall_min_score,
        passage_tokens=settings.recall_passage_tokens,
    )
    if not passages:
        return None
    quoted = "\n\n".join(f"[{passage.source}]\n{passage.text}" for passage in passages)
    attachment, last = fenced("Passages that Pleat found for the message above", quoted), len(history) - 1
    if view.end == len(history):  # the message is already part of one that Pleat wrote
        *pieces, newest = view.pieces()
        assert isinstance(newest, Written)
    else:
        pieces, newest = view.pieces(last), Written(history.raw(last), history.tokens(last))
    pieces.append(
        Written(call.request.wire.with_text(newest.raw, attachment), newest.tokens + count(attachment))
    )
    layout = msgspec.structs.replace(layout, pieces=pieces)
    record = _record(
        call, view, len(history), layout, "recall", "the user's message bears on earlier text", settings
    )
    record.text = attachment
    record.recalled = [
        {"source": label(passage.source), "score": round(passage.score, 3)} for passage in passages
    ]
    if before:
        record.summary, record.digest = before.record.summary, before.record.digest
    return record


def _written_text(call: Call, layout: Layout) -> str:
    written = (piece.raw for piece in layout.pieces if isinstance(piece, Written))
    return "\n".join(counted_text(call.request.wire.decode(jsonio.loads(raw))) for raw in written)


def _record(
    call: Call, view: View, end: int, layout: Layout, method: str, reason: str, settings: Settings
) -> CheckpointRecord:
    history, row = call.request.history, call.row
    prefix, hashes = prefix_of(history, end), result_hashes(history, end)
    generation = view.checkpoint.record.generation + 1 if view.checkpoint else 0
    record = CheckpointRecord(
        id=record_id(prefix, hashes, generation),
        at_ms=row.at_ms,
        conversation=row.conversation,
        call_id=row.id,
        turn=row.turn,
        prefix=prefix,
        generation=generation,
        result_hashes=hashes,
        method=method,  # type: ignore[arg-type]
        reason=reason,
        shadow=settings.shadow,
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
