"""Attach folded passages to the user's message that asks about them.

The attachment is stored as a checkpoint that extends the current one, so later calls repeat it exactly.
"""

from functools import lru_cache

import msgspec

from proxy import jsonio
from proxy.call import Call
from proxy.compaction.checkpoint.records import new_record
from proxy.compaction.checkpoint.view import Layout, View, Written
from proxy.compaction.plan import Plan
from proxy.compaction.recall.documents import Documents
from proxy.compaction.recall.passages import Passage, find_passages
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.history.message import Role
from proxy.spend.labels import label
from proxy.store.records import CheckpointRecord
from proxy.text.fence import fenced

_MOST_OF_WINDOW = 0.08  # more, and in a small window each question would bring on the next compaction


class Recall:
    """Searches the folded turns and the user's documents, and makes a checkpoint with its finds."""

    def __init__(self, count: Count) -> None:
        self._count = count
        self._documents = lru_cache(maxsize=1)(Documents)

    def applies(self, plan: Plan) -> bool:
        """Whether the plan ends in a user's message that the provider has not seen yet."""
        history, view, settings = plan.call.request.history, plan.view, plan.call.settings
        return bool(
            settings.recall_passages
            and history.entries[-1].role is Role.USER
            and not history.entries[-1].is_tool_output
            and (view.checkpoint or settings.recall_folder)
            and (view.end < len(history) or (plan.switched and view.ends_in_writing))
        )

    def attached(self, call: Call, view: View) -> CheckpointRecord | None:
        """The view's checkpoint with passages attached. It reads the whole history, so use a thread."""
        history, before = call.request.history, view.checkpoint
        layout = before.layout if before else Layout([], 0, 0, 0)
        passages = self._search(call, layout)
        if not passages:
            return None
        quoted = "\n\n".join(f"[{passage.source}]\n{passage.text}" for passage in passages)
        attachment, last = fenced("Passages that Pleat found for the message above", quoted), len(history) - 1
        if view.end == len(history):  # the message is already part of one that Pleat wrote
            *pieces, newest = view.pieces()
            assert isinstance(newest, Written)
        else:
            pieces, newest = view.pieces(last), Written(history.raw(last), history.tokens(last))
        raw = call.request.wire.with_text(newest.raw, attachment)
        pieces.append(Written(raw, newest.tokens + self._count(attachment)))
        layout = msgspec.structs.replace(layout, pieces=pieces)
        record = new_record(
            call, view, len(history), layout, "recall", "the user's message bears on earlier text"
        )
        record.text = attachment
        record.recalled = [
            {"source": label(found.source), "score": round(found.score, 3)} for found in passages
        ]
        if before:
            record.summary, record.digest = before.record.summary, before.record.digest
            record.details = before.record.details
        return record

    def _search(self, call: Call, layout: Layout) -> list[Passage]:
        history, settings = call.request.history, call.settings
        turns, folded_end = history.turns(), history.leading + layout.folded_end
        in_view = [m for turn in turns if not turn.number or turn.end > folded_end for m in turn.messages]
        in_view += [
            call.request.wire.decode(jsonio.loads(p.raw)) for p in layout.pieces if isinstance(p, Written)
        ]
        folder = settings.recall_folder
        room_tokens = int(_MOST_OF_WINDOW * call.sizes.window_tokens) if call.sizes.window_tokens else 10**9
        passage_tokens = min(settings.recall_passage_tokens, max(1, room_tokens))
        return find_passages(
            turns[-1].messages[-1].text,
            [turn for turn in turns[1:] if turn.end <= folded_end],
            visible="\n".join(map(counted_text, in_view)),
            documents=self._documents(folder, settings.recall_passage_tokens).passages() if folder else (),
            limit=min(settings.recall_passages, max(1, room_tokens // passage_tokens)),
            min_score=settings.recall_min_score,
            passage_tokens=passage_tokens,
        )
