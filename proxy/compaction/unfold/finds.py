"""The text of folded turns, files and instructions, taken from the request itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from proxy import jsonio
from proxy.activity import actions_of
from proxy.compaction.fold import wording
from proxy.compaction.fold.digest import tuning
from proxy.compaction.fold.digest.contents import known_files
from proxy.compaction.fold.digest.excerpts import Text, definitions_of, excerpts_of
from proxy.compaction.fold.digest.fragments import fragments_of, prepared
from proxy.compaction.fold.digest.relevance import relevance
from proxy.compaction.fold.instructions import in_force
from proxy.compaction.unfold.triggers import folded_path
from proxy.history.counting import Count
from proxy.history.flatten import turn_text
from proxy.history.history import History
from proxy.history.message import Media
from proxy.history.sources import Segment, Source
from proxy.history.turn import Turn
from proxy.text.clipping import clip_tokens
from proxy.text.lines import GAP

_MOST_TURNS = 20
_MOST_TURNS_OF_FILE = 200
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
        return [self.source, self.text, *(one.text for one in self.instructions)]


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
        one for one in in_force([turn]) if one.origin in named and count(one.text) < budget_tokens // 2
    ]
    lines = [turn_text(turn).partition("\n")[2]]
    lines += [
        f"{_SPEAKERS[one.source]}:\n{one.text}"
        for one in turn.segments
        if one.text and one not in holding and one.source in _SPEAKERS
        if not (one.tool and one.source is Source.NOTE)
    ]
    used_tokens = sum(m.tokens for m in media) + sum(count(one.text) for one in holding)
    whole = "\n".join(lines)
    text = clip_tokens(whole, max(_LEAST_TURN_TOKENS, budget_tokens - used_tokens), count)
    if text != whole:
        text += f'\n[For a part of what is clipped: {wording.MARKER} "some words of it"]'
    return Find(f"turn {turn.number}", text, 1, tuple(media), tuple(holding)), used_tokens + count(text)


_SPEAKERS = {Source.USER: "The user wrote", Source.INSTRUCTION: "An instruction", Source.NOTE: "A note"}


def find_instruction(history: History, origin: str, turn: int) -> list[Find]:
    holding = [one for one in in_force(history.turns(turn, turn + 1)) if one.origin == origin]
    return [Find(f"{origin}, turn {turn}", "", instructions=tuple(holding))] if holding else []


def find_file(
    history: History, path: str, words: str, visible: set[str], budget_tokens: int, *, is_sure: bool
) -> list[Find]:
    """What is not in view of a file as last known. If not all fits, the definitions nearest to `words`."""
    turns = [
        history.turns(number, number + 1)[0] for number in turns_naming(history, path)[-_MOST_TURNS_OF_FILE:]
    ]
    files = known_files(prepared([found for turn in turns for found in fragments_of(turn, actions_of(turn))]))
    if not (known := files.get(folded_path(path, list(files)))):
        return []
    everything = list(definitions_of(Text(path, known.lines, known.fragments, True)))
    unseen = [one for one in everything if not visible.issuperset(one.distinct)]
    quoted = set(map(str.strip, words.split("\n")))
    scores = relevance(["\n".join(one.distinct) for one in unseen], [words])
    nearness = {
        one: score + len(quoted.intersection(one.distinct)) for one, score in zip(unseen, scores, strict=True)
    }
    chosen, takes_any = [], is_sure or sum(one.tokens for one in unseen) <= budget_tokens
    for one in sorted(unseen, key=lambda one: -nearness[one]):
        if one.tokens <= budget_tokens and (takes_any or nearness[one] >= tuning.LEAST_RELEVANCE):
            budget_tokens -= int(one.tokens)
            chosen.append(one)
    if not chosen:
        return []
    (excerpt,) = excerpts_of(chosen)
    gaps = "is above or not known" if len(chosen) == len(unseen) else "is not shown"
    gaps = f"; what {GAP} stands for {gaps}" if GAP in excerpt.text else ""
    note = f"(It may have changed since. No line numbers{gaps}.)"
    return [Find(f"{path}, as last known at turn {excerpt.turn}", f"{note}\n{excerpt.text}")]


def turns_naming(history: History, path: str, first: int = 1) -> list[int]:
    """The turns from `first` on whose reply holds a file's name. The bytes are searched, and not decoded."""
    name = path.rpartition("/")[2]
    spellings = {
        jsonio.dumps_spaced(name, ascii_only=plain)[1:-1].encode(errors="replace") for plain in (True, False)
    }
    numbers = {
        history.turns_before(at + 1)
        for at in range(history.turn_end(first - 1), len(history))
        if not history.entries[at].is_tool_output
        and any(history.body.find(spelling, *history.index.spans[at]) >= 0 for spelling in spellings)
    }
    return sorted(numbers)
