"""Attach what the newest turn's triggers find to that turn. Slow enough to belong in a thread.

The attachment is stored as a checkpoint that extends the current one, so later calls repeat it exactly.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from proxy import jsonio
from proxy.compaction import wording
from proxy.compaction.files import KnownFile, known_files, lines_in
from proxy.compaction.finds import Find, find_file, find_instruction, find_turns
from proxy.compaction.increments import as_increment
from proxy.compaction.limits import Sizes
from proxy.compaction.plan import Case, new_record
from proxy.compaction.reading import Reading
from proxy.compaction.records import CheckpointRecord
from proxy.compaction.search import Corpus, find_passages, find_phrase
from proxy.compaction.triggers import Cause, Trigger
from proxy.compaction.view import Kept, Piece, View, Written
from proxy.history.message import Role
from proxy.text.fence import fenced

Searchable = Callable[[int], list[Corpus]]
"""From the length of a passage in tokens to all the passages that can be recalled."""

_MOST: dict[Cause, tuple[int, float]] = {
    "request": (24_000, 0.35),
    "unchanged": (24_000, 0.35),
    "failed edit": (8000, 0.2),
    "instruction": (12_000, 0.2),
    "recall": (2000, 0.25),
}
"""What one trigger attaches at most, in tokens and as a share of the limit. A surer need gets more."""
_LIMIT_SHARE = 0.4
"""For all triggers together. More would bring on the next compaction at once."""
_MOST_TRIGGERS = 24
"""Of one turn. More would each get only a scrap of the room."""
_FENCE_TOKENS, _FENCE_BYTES = 70, 600
_RECALLS = {"usual": (3, 0.3), "asked": (6, 0.05), "question in dialogue": (60, 0.2)}
"""The most passages and the least score, where no setting gives them."""
_REASONS: dict[Cause, str] = {
    "request": "it was asked for",
    "unchanged": "a result points at an earlier one that is folded",
    "failed edit": "an edit failed on a file whose text is folded",
    "instruction": "a folded instruction came up again",
    "recall": "the user's message bears on earlier text",
}
_NO_ROOM = "[Its images and files are left out: the provider takes no more in one request.]"


@dataclass(frozen=True, slots=True)
class Found:
    """A find, what set it off, and its size."""

    trigger: Trigger
    find: Find
    tokens: int


def find_missed(
    case: Case, triggers: Sequence[Trigger], searchable: Searchable, room_tokens: float = math.inf
) -> list[Found]:
    """What the triggers ask for and the model does not see already, within the room."""
    limit_tokens = case.sizes.unscaled(case.limit_tokens) or 2**31
    room_tokens = min(_LIMIT_SHARE * limit_tokens, room_tokens - _FENCE_TOKENS)
    found: list[Found] = []
    visible = "\n".join(case.view.texts())
    files = cache(lambda: known_files(Reading(case.view.request.history).actions))
    for trigger in triggers[:_MOST_TRIGGERS]:
        most_tokens, share = _MOST[trigger.cause]
        budget_tokens = int(min(most_tokens, share * limit_tokens, room_tokens))
        for find in (
            _finds(case, trigger, searchable, files, visible, budget_tokens) if budget_tokens > 0 else ()
        ):
            tokens = sum(case.count(text) + 2 for text in find.texts) + sum(
                media.tokens for media in find.media
            )
            if tokens <= room_tokens and not any(find == other.find for other in found):
                found.append(Found(trigger, find, tokens))
                room_tokens, visible = room_tokens - tokens, f"{visible}\n{find.text}"
    return found


def tokens_of_found(found: Sequence[Found]) -> int:
    return _FENCE_TOKENS + sum(item.tokens for item in found)


def _finds(
    case: Case,
    trigger: Trigger,
    searchable: Searchable,
    files: Callable[[], dict[str, KnownFile]],
    visible: str,
    budget_tokens: int,
) -> list[Find]:
    view, history, layout = case.view, case.view.request.history, case.view.layout
    text_tokens = budget_tokens - _FENCE_TOKENS  # the rest is for its labels
    if trigger.turns is not None:
        last, named = history.turns_before(view.end), list(layout.folded_instructions)
        return find_turns(history, trigger.turns, last, named, text_tokens * 9 // 10, case.count)
    if trigger.origin:
        finds = find_instruction(history, trigger.origin, layout.folded_instructions[trigger.origin])
        return [find for find in finds if find.instructions[0].text not in visible]
    if trigger.path:
        return find_file(files(), trigger, lines_in([visible]), text_tokens, case.count)
    return _passages(case, trigger, searchable, visible, budget_tokens)


def _passages(
    case: Case, trigger: Trigger, searchable: Searchable, visible: str, budget_tokens: int
) -> list[Find]:
    settings, words, asked = case.settings, trigger.words, trigger.cause == "request"
    is_dialogue = not any(entry.is_tool_output for entry in case.view.request.history.entries)
    widely = is_dialogue and not asked and any(mark in words for mark in "?？؟")
    most, least_score = _RECALLS["asked" if asked else "question in dialogue" if widely else "usual"]
    if not asked:
        most = most if settings.recall_passages is None else settings.recall_passages
        least_score = least_score if settings.recall_min_score is None else settings.recall_min_score
    # In round sizes, since a new length means reading the folded turns again.
    longest_tokens = 2 ** max(5, (case.limit_tokens or 2**31).bit_length() - 4)
    corpora = searchable(min(settings.recall_passage_tokens, longest_tokens))
    passages = find_phrase(words, corpora, visible=visible, limit=most) if asked else []
    passages = passages or find_passages(
        words, corpora, visible=visible, limit=most, min_score=least_score, widely=widely
    )
    if not passages and asked:
        return [Find(f'"{words}"', "No folded text has these words, but for what is above.", 0)]
    fitting = [
        segment
        for segment in passages
        if (budget_tokens := budget_tokens - case.count(f"[{segment.source}]\n{segment.text}") - 2) >= 0
    ]
    if widely:
        fitting.sort(key=lambda passage: passage.place)
    return [Find(passage.source, passage.text, passage.score) for passage in fitting]


def attached(case: Case, found: Sequence[Found]) -> CheckpointRecord:
    """The record of the case's checkpoint with these finds attached."""
    view, history, wire = case.view, case.view.request.history, case.view.request.wire
    reason = "; ".join(dict.fromkeys(_REASONS[hit.trigger.cause] for hit in found))
    finds = [hit.find for hit in found]
    quoted = "\n\n".join(f"[{find.source}]\n{find.text}" for find in finds if find.text)
    texts = [fenced(f"Pleat brought this back, since {reason}", quoted)] if quoted else []
    texts += [f"{wording.label(segment)}\n{segment.text}" for find in finds for segment in find.instructions]
    text, media = "\n\n".join(texts), [media for find in finds for media in find.media]

    earlier, last, later = _around_last_input(view)
    raw = last.raw if isinstance(last, Written) else history.raw(history.leading + last.start)
    first, *added = (Written.of(item, wire, case.count) for item in wire.with_attachment(raw, text, media))
    layout = replace(view.layout, pieces=[*earlier, first.in_place_of(last), *added, *later])
    record = new_record(view, case.sizes, len(history), layout, "recall", reason)
    record.text = text
    record.recalled = [
        {"source": hit.find.source, "score": hit.find.score, "trigger": hit.trigger.cause} for hit in found
    ]
    return as_increment(record, view.checkpoint) if view.checkpoint else record


def within_caps(found: Sequence[Found], sizes: Sizes, view: View) -> list[Found]:
    """The finds that the caps on bytes and images leave room for. One goes without its media if need be."""
    room_bytes = sizes.bytes_cap.amount - view.size_bytes() - _FENCE_BYTES if sizes.bytes_cap else math.inf
    room_images = sizes.images_cap.amount - view.images() if sizes.images_cap else math.inf
    fitting = []
    for hit in found:
        bare = dataclasses.replace(hit.find, text=f"{hit.find.text}\n{_NO_ROOM}", media=())
        for find in (hit.find, bare):
            size_bytes = len(jsonio.dumps([*find.texts, *(media.part for media in find.media)]))
            images = sum(media.is_image for media in find.media)
            if size_bytes <= room_bytes and images <= room_images:
                fitting.append(Found(hit.trigger, find, hit.tokens))
                room_bytes, room_images = room_bytes - size_bytes, room_images - images
                break
    return fitting


def _around_last_input(view: View) -> tuple[list[Piece], Piece, list[Piece]]:
    """The last message from the user or a tool, and the pieces before and after it."""
    history, wire, pieces, later = view.request.history, view.request.wire, view.pieces(), list[Piece]()
    while True:
        last = pieces.pop()
        if isinstance(last, Written):
            role = wire.decode(jsonio.loads(last.raw)).role
        else:
            pieces += [Kept(last.start, last.end - 1)] if last.end - last.start > 1 else []
            last = Kept(last.end - 1, last.end)
            role = history.entries[history.leading + last.start].role
        if role in (Role.USER, Role.TOOL) or not pieces:
            return pieces, last, later
        later.insert(0, last)
