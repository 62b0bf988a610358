"""The text of folded turns, files and instructions, taken from the request itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from proxy.compaction import wording
from proxy.compaction.excerpts import excerpts_text, file_excerpt, offer_blocks
from proxy.compaction.files import KnownFile
from proxy.compaction.packer import Packer
from proxy.compaction.reading import IDENTIFIER
from proxy.compaction.triggers import Trigger, folded_path
from proxy.compaction.words import in_force
from proxy.history.counting import Count
from proxy.history.flatten import turn_text
from proxy.history.history import History
from proxy.history.message import Media
from proxy.history.sources import Segment, Source
from proxy.history.turn import Turn
from proxy.text.clipping import clip_tokens
from proxy.text.lines import GAP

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
