"""Attach what the newest turn's triggers find to that turn. Slow enough to belong in a thread.

The attachment is stored as a checkpoint that extends the current one, so later calls repeat it exactly.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from proxy import jsonio
from proxy.compaction import wording
from proxy.compaction.excerpts import excerpts_text, file_excerpt, offer_blocks
from proxy.compaction.files import KnownFile, known_files, lines_in
from proxy.compaction.limits import Sizes
from proxy.compaction.packer import Packer
from proxy.compaction.plan import Case, new_record
from proxy.compaction.reading import IDENTIFIER, Reading
from proxy.compaction.records import CheckpointRecord
from proxy.compaction.search import Corpus, find_passages, find_phrase
from proxy.compaction.triggers import Cause, Trigger, folded_path
from proxy.compaction.view import Kept, Piece, View, Written, as_increment
from proxy.compaction.words import in_force
from proxy.history.history import History
from proxy.history.message import Media, Role
from proxy.history.sources import Segment, Source
from proxy.history.tokens import Count
from proxy.history.turn import Turn, turn_text
from proxy.text import GAP, clip_tokens, fenced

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

_MOST_TURNS = 20
_LEAST_TURN_TOKENS = 150


@dataclass(frozen=True, slots=True)
class Find:
    """One thing that is attached."""

    source: str
    """Such as "turn 12", "turn 12, user" or a file's path."""
    text: str
    score: float = 1.0
    """For a passage, from 0 to 1: about the share of the question that it covers."""
    media: tuple[Media, ...] = ()
    instructions: tuple[Segment, ...] = ()
    """Still in force, so they stand outside the fence."""

    @property
    def texts(self) -> list[str]:
        """All the text that attaching it adds."""
        return [self.source, self.text, *(segment.text for segment in self.instructions)]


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
    raw = (
        last.raw
        if isinstance(last, Written)
        else view.raw(history.leading + last.start, history.leading + last.end)
    )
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


def find_turns(
    history: History, wanted: range, last_folded: int, named: Sequence[str], budget_tokens: int, count: Count
) -> list[Find]:
    """Those of the turns that are folded. If they do not fit, the longest are clipped."""
    numbers = range(max(wanted.start, min(1, wanted.stop - 1)), min(wanted.stop, last_folded + 1))
    if not numbers:
        note = f"Only {wording.span(1, last_folded)} can be unfolded. Later turns are above in full."
        return [Find(wording.span(wanted[0], wanted[-1]), note, 0)]
    shown = numbers[: max(1, min(_MOST_TURNS, budget_tokens // _LEAST_TURN_TOKENS))]
    turns = history.turns(shown.start, shown.stop)
    finds: dict[int, Find] = {}
    for left, turn in enumerate(sorted(turns, key=lambda turn: history.tokens(turn.start, turn.end))):
        share_tokens = budget_tokens // (len(turns) - left)
        finds[turn.number], tokens = _find_turn(turn, named, share_tokens, count)
        budget_tokens -= tokens
    rest = numbers[len(shown) :]
    more = [Find(wording.span(rest[0], rest[-1]), "No room for these. Ask for them next.", 0)] if rest else []
    return [*(finds[number] for number in shown), *more]


def _find_turn(turn: Turn, named: Sequence[str], budget_tokens: int, count: Count) -> tuple[Find, int]:
    media = [m for message in turn.messages for m in message.media if not m.loads]
    while media and sum(m.tokens for m in media) > 0.8 * budget_tokens:
        media.pop()
    holding = [
        segment
        for segment in in_force([turn])
        if segment.origin in named and count(segment.text) < budget_tokens // 2
    ]
    lines = [turn_text(turn).partition("\n")[2]]
    lines += [
        f"{_SPEAKERS[segment.source]}:\n{segment.text}"
        for segment in turn.segments
        if segment.text and segment not in holding and segment.source in _SPEAKERS
        if not (segment.tool and segment.source is Source.NOTE)
    ]
    used_tokens = sum(m.tokens for m in media) + sum(count(segment.text) for segment in holding)
    whole = "\n".join(lines)
    text = clip_tokens(whole, max(_LEAST_TURN_TOKENS, budget_tokens - used_tokens), count)
    if text != whole:
        text += f'\n[For a part of what is clipped: {wording.MARKER} "some words of it"]'
    return Find(f"turn {turn.number}", text, 1, tuple(media), tuple(holding)), used_tokens + count(text)


_SPEAKERS = {Source.USER: "The user wrote", Source.INSTRUCTION: "An instruction", Source.NOTE: "A note"}


def find_instruction(history: History, origin: str, turn: int) -> list[Find]:
    holding = [segment for segment in in_force(history.turns(turn, turn + 1)) if segment.origin == origin]
    return [Find(f"{origin}, turn {turn}", "", instructions=tuple(holding))] if holding else []


def find_file(
    files: Mapping[str, KnownFile], trigger: Trigger, visible: set[str], budget_tokens: int, count: Count
) -> list[Find]:
    """What is not in view of a file, with the lines that the trigger quotes first.

    A user's message gets only the definitions with its identifiers. A file that is just mentioned distracts.
    """
    if not (known := files.get(path := folded_path(trigger.path, list(files)))):
        return []
    excerpt, packer = file_excerpt(path, known), Packer(count)
    quoted = set(map(str.strip, trigger.words.split("\n")))
    blocks = sorted(excerpt.blocks, key=lambda block: -len(quoted.intersection(map(str.strip, block.lines))))
    if trigger.cause == "recall":
        named = set(IDENTIFIER.findall(trigger.words))
        blocks = [block for block in blocks if named.intersection(IDENTIFIER.findall("\n".join(block.lines)))]
    offer_blocks(packer, blocks, visible, budget_tokens)
    if excerpt not in packer:
        return []
    text = excerpts_text([excerpt], packer).partition("\n")[2]
    return [Find(excerpt.title, f"(No line numbers. What {GAP} stands for is above, or not shown.)\n{text}")]
