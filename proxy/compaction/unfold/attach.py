"""Attach what the newest turn's triggers find to that turn.

The attachment is stored as a checkpoint that extends the current one, so later calls repeat it exactly.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from proxy import jsonio
from proxy.call import Call, Sizes
from proxy.compaction.checkpoint.increments import as_increment
from proxy.compaction.checkpoint.records import new_record
from proxy.compaction.checkpoint.view import Kept, Piece, View, Written
from proxy.compaction.fold import wording
from proxy.compaction.fold.digest.excerpts import bare_lines
from proxy.compaction.unfold.corpora import Corpora
from proxy.compaction.unfold.documents import Documents
from proxy.compaction.unfold.finds import Find, find_file, find_instruction, find_turns
from proxy.compaction.unfold.search import find_passages, find_phrase
from proxy.compaction.unfold.triggers import Cause, Trigger
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.history.message import Role
from proxy.spend.labels import label
from proxy.store.records import CheckpointRecord
from proxy.text.fence import fenced

# The most that one trigger attaches, in tokens and as a share of the limit. In a small window, more would
# bring on the next compaction at once.
_MOST: dict[Cause, tuple[int, float]] = {
    "request": (24_000, 0.35),
    "unchanged": (24_000, 0.35),
    "failed edit": (8000, 0.2),
    "instruction": (12_000, 0.2),
    "file": (2200, 0.1),
    "recall": (2**31, 0.08),
}
_REASONS: dict[Cause, str] = {
    "request": "it was asked for",
    "unchanged": "a result points at an earlier one that is folded",
    "failed edit": "an edit failed on a file whose text is folded",
    "instruction": "a folded instruction came up again",
    "file": "a folded file came up again",
    "recall": "the user's message bears on earlier text",
}
_MOST_OF_LIMIT = 0.4  # for all triggers together
_FENCE_TOKENS, _LABEL_TOKENS = 70, 50
_FILLED_SHARE = 0.85  # finds are cut to size by an estimate
_LEAST_TOKENS = 40
_FENCE_BYTES = 600
_NO_ROOM = "[Its images and files are left out: the provider takes no more in one request.]"
_ASKED_PASSAGES, _ASKED_MIN_SCORE = 6, 0.05


@dataclass(frozen=True, slots=True)
class Found:
    """A find, what set it off, and its size."""

    trigger: Trigger
    find: Find
    tokens: int


class Unfolder:
    """Finds what triggers ask for, and makes the checkpoint that has it attached."""

    def __init__(self, count: Count) -> None:
        self._count, self._corpora = count, Corpora()
        self._documents = lru_cache(maxsize=1)(Documents)

    def find(
        self,
        call: Call,
        view: View,
        triggers: Sequence[Trigger],
        limit_tokens: int | None,
        room_tokens: int | None,
    ) -> list[Found]:
        """What the model does not see already, within the room. Slow enough to belong in a thread."""
        found: list[Found] = []
        visible, limit = "\n".join(_texts_in(view)), limit_tokens or 2**31
        room = min(int(_MOST_OF_LIMIT * limit), limit if room_tokens is None else room_tokens) - _FENCE_TOKENS
        for trigger in triggers:
            tokens, share = _MOST[trigger.cause]
            budget = int(min(tokens, share * limit, _FILLED_SHARE * room - _LABEL_TOKENS))
            for find in (
                self._finds(call, view, trigger, visible, budget, limit) if budget >= _LEAST_TOKENS else ()
            ):
                texts = find.texts
                size = (
                    sum(map(self._count, texts)) + 4 * len(texts) + sum(media.tokens for media in find.media)
                )
                if size <= room and not any(find == other.find for other in found):
                    found.append(Found(trigger, find, size))
                    room, visible = room - size, f"{visible}\n{find.text}"
        return found

    def tokens_of(self, found: Sequence[Found]) -> int:
        return _FENCE_TOKENS + sum(one.tokens for one in found)

    def attached(self, call: Call, view: View, found: Sequence[Found]) -> CheckpointRecord:
        """The record of the view's checkpoint with these finds attached."""
        history, before = call.request.history, view.checkpoint
        reason = "; ".join(dict.fromkeys(_REASONS[one.trigger.cause] for one in found))
        finds = [one.find for one in found]
        quoted = "\n\n".join(f"[{find.source}]\n{find.text}" for find in finds if find.text)
        texts = [fenced(f"Pleat brought this back, since {reason}", quoted)] if quoted else []
        texts += [f"{wording.label(one)}\n{one.text}" for find in finds for one in find.instructions]
        text, media = "\n\n".join(texts), [media for find in finds for media in find.media]

        earlier, last, later = _around_last_input(view)
        raw = last.raw if isinstance(last, Written) else history.raw(history.leading + last.start)
        raws = call.request.wire.with_attachment(raw, text, media)
        pieces = [*earlier, *(Written.of(one, call.request.wire, self._count) for one in raws), *later]
        layout = replace(view.layout, pieces=pieces)
        record = new_record(call, view, len(history), layout, "recall", reason)
        record.text = text
        record.recalled = [
            {"source": label(one.find.source), "score": one.find.score, "trigger": one.trigger.cause}
            for one in found
        ]
        return as_increment(record, before) if before else record

    def _finds(
        self, call: Call, view: View, trigger: Trigger, visible: str, budget_tokens: int, limit_tokens: int
    ) -> list[Find]:
        history, settings = call.request.history, call.settings
        layout = view.layout
        if trigger.turns is not None:
            last, named = history.turns_before(view.end), list(layout.folded_instructions)
            return find_turns(history, trigger.turns, last, named, budget_tokens, self._count)
        if trigger.origin:
            finds = find_instruction(history, trigger.origin, layout.folded_instructions[trigger.origin])
            return [find for find in finds if find.instructions[0].text not in visible]
        if trigger.path:
            return find_file(
                history,
                trigger.path,
                trigger.words,
                bare_lines(visible),
                budget_tokens,
                is_sure=trigger.is_sure,
            )
        asked = trigger.cause == "request"
        # In round sizes, since a new length means reading the folded turns again.
        passage_tokens = min(settings.recall_passage_tokens, 2 ** max(5, limit_tokens.bit_length() - 4))
        corpora = self._corpora.of(history, history.leading + layout.folded_end, passage_tokens)
        if settings.recall_folder:
            corpora = [
                self._documents(settings.recall_folder, settings.recall_passage_tokens).corpus(),
                *corpora,
            ]
        most = _ASKED_PASSAGES if asked else settings.recall_passages
        most = min(most, max(1, budget_tokens // passage_tokens))
        least_score = _ASKED_MIN_SCORE if asked else settings.recall_min_score
        passages = find_phrase(trigger.words, corpora, visible=visible, limit=most) if asked else []
        passages = passages or find_passages(
            trigger.words, corpora, visible=visible, limit=most, min_score=least_score
        )
        nothing = [Find(f'"{trigger.words}"', "No folded text has these words, but for what is above.", 0)]
        return [Find(one.source, one.text, one.score) for one in passages] or nothing * asked


def within_caps(found: Sequence[Found], sizes: Sizes, view: View) -> list[Found]:
    """The finds that the caps on bytes and images leave room for. One goes without its media if need be."""
    room_bytes = sizes.bytes_cap.amount - view.size_bytes() - _FENCE_BYTES if sizes.bytes_cap else math.inf
    room_images = sizes.images_cap.amount - view.images() if sizes.images_cap else math.inf
    fitting = []
    for one in found:
        bare = dataclasses.replace(one.find, text=f"{one.find.text}\n{_NO_ROOM}", media=())
        for find in (one.find, bare):
            size_bytes = len(jsonio.dumps([*find.texts, *(media.part for media in find.media)]))
            images = sum(media.is_image for media in find.media)
            if size_bytes <= room_bytes and images <= room_images:
                fitting.append(Found(one.trigger, find, one.tokens))
                room_bytes, room_images = room_bytes - size_bytes, room_images - images
                break
    return fitting


def _texts_in(view: View) -> Iterator[str]:
    """All the text that a prompt shows, the system text apart."""
    history, wire = view.request.history, view.request.wire
    for piece in view.pieces():
        if isinstance(piece, Written):
            messages = [wire.decode(jsonio.loads(piece.raw))]
        else:
            messages = [history.message(history.leading + at) for at in range(piece.start, piece.end)]
        for message in messages:
            yield counted_text(message)
            yield from (call.arguments.replace("\\n", "\n").replace('\\"', '"') for call in message.calls)


def _around_last_input(view: View) -> tuple[list[Piece], Piece, list[Piece]]:
    """The last message from the user or a tool, and the pieces before and after it."""
    history, wire, pieces, later = view.request.history, view.request.wire, view.pieces(), list[Piece]()
    while True:
        last = pieces.pop()
        if isinstance(last, Written):
            role = wire.decode(jsonio.loads(last.raw)).role
        else:
            pieces += [Kept(last.start, last.end - 1)] * (last.end - last.start > 1)
            last = Kept(last.end - 1, last.end)
            role = history.entries[history.leading + last.start].role
        if role in (Role.USER, Role.TOOL) or not pieces:
            return pieces, last, later
        later.insert(0, last)
