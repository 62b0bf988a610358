"""What outlives its turn: the user's own words, and the instructions in force."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from proxy.compaction.packer import Packer
from proxy.history.message import Media
from proxy.history.sources import MODE, Segment, Source
from proxy.history.tokens import Count
from proxy.history.turn import Turn
from proxy.settings import Settings
from proxy.text import clip_tokens

LABEL_TOKENS = 12
"""What the label before each takes."""
_SHORT_TOKENS = 100
"""A text of this size is more likely a rule than a paste. A longer one that does not fit is cut to it."""
_LATE_PER_EARLY = 4
"""The first messages set the rules and the last say where things stand. They are taken in this ratio."""
_RECURRING = {"long": 4, "short": 16}
"""So many texts of unknown kind with the same first words are a client's notes. People repeat short rules."""

_WORD = re.compile(r"[^\W\d]+")
_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n")


@dataclass(frozen=True, slots=True)
class UserWords:
    """The user's words from the folded turns, the opening apart."""

    shown: list[Segment] = field(default_factory=list)
    """In order. One that found no room is clipped, or left out."""
    left_out: int = 0
    is_whole: bool = True
    pins: list[str] = field(default_factory=list)
    """The pinned passages of what is not there whole."""
    media: list[Media] = field(default_factory=list)
    """The documents that stay attached."""


@dataclass(frozen=True, slots=True)
class Instructions:
    """The instructions of the turns that are not forwarded as sent. The opening's stay where they are."""

    shown: list[Segment] = field(default_factory=list)
    named: list[Segment] = field(default_factory=list)
    """In force, but too long for the room."""
    ended: list[Segment] = field(default_factory=list)
    """The modes that are over, in the messages that are carried whole: the opening, and any with settings."""


def typed_turns(turns: Sequence[Turn]) -> list[Turn]:
    """The turns after the opening in which the user typed a message."""
    return [turn for turn in turns[1:] if any(not said.tool for said in turn.user_words)]


def open_request(turns: Sequence[Turn]) -> set[int]:
    """The turns with the task, the current request and the latest words, which need no budget."""
    speaking, typed = [turn for turn in turns if turn.user_words], typed_turns(turns)
    # An answer or a remark in mid-turn adds to the current request, and does not replace it.
    requests = [turn for turn in typed if not turn.steps]
    return {turn.number for turn in (*speaking[:1], *requests[-1:], *typed[-1:], *speaking[-1:])}


def tokens_of_words(words: Sequence[Segment], count: Count) -> int:
    return sum(count(_quoted(said)) + LABEL_TOKENS for said in words)


def pack_words(
    packer: Packer,
    words: Sequence[Segment],
    required: set[int],
    up_to_tokens: float,
    count: Count,
    settings: Settings,
) -> UserWords:
    """Choose among the words of the folded turns. Those of the `required` turns are held already."""
    others = [said for said in words if said.turn not in required and said.text]
    # A repeated "yes" answers a new question each time, but a page of "go on" says nothing.
    repeats = len(others) - len({_quoted(said) for said in others})
    all_fit = packer.used_tokens + tokens_of_words(others, count) <= up_to_tokens
    keeps_repeats = all_fit and repeats <= max(_RECURRING["long"], len(others) // 3)

    def priority(at: int) -> tuple[int, int]:
        size = max(count(_quoted(others[at])), 4 * _SHORT_TOKENS)
        return size, min(_LATE_PER_EARLY * at, len(others) - 1 - at)

    forms: dict[int, Segment] = {id(said): said for said in words if said.turn in required or not said.text}
    seen: set[str] = set()
    for said in (others[at] for at in sorted(range(len(others)), key=priority)):
        is_new = keeps_repeats or _quoted(said) not in seen
        if is_new and packer.offer(id(said), _quoted(said), up_to_tokens, LABEL_TOKENS):
            forms[id(said)] = said
            seen.add(_quoted(said))
    cut = [said for said in others if _quoted(said) not in seen]
    for said in reversed(cut):
        text, question = (clip_tokens(part, _SHORT_TOKENS, count) for part in (said.text, said.question))
        short = replace(said, text=text, question=question)
        if packer.offer(id(said), _quoted(short), up_to_tokens, LABEL_TOKENS):
            forms[id(said)] = short
    pins = list(dict.fromkeys(pin for said in cut for pin in pinned(said.text, settings)))
    packer.offer("pins", "\n\n".join(pins), math.inf)
    # No summarizer is shown a document, so it stays for as long as there is room.
    documents = [media for said in reversed(words) for media in said.media if media.is_document]
    return UserWords(
        [forms[id(said)] for said in words if id(said) in forms],
        sum(id(said) not in forms for said in cut),
        not cut,
        pins,
        [media for media in documents if packer.offer(id(media), "", up_to_tokens, media.tokens)],
    )


def _quoted(said: Segment) -> str:
    return "\n".join(filter(None, (said.speaker, said.question, said.text)))


def pinned(text: str, settings: Settings) -> list[str]:
    """The passages of a message that the pin marker or a pin pattern picks out."""
    marker = re.compile(re.escape(settings.pin_marker) + (r"\b" if settings.pin_marker[-1].isalnum() else ""))
    paragraphs = _PARAGRAPH_BREAK.split(text) if settings.pin_marker in text else []
    # A marker on a line of its own pins the paragraph after it.
    found = [
        paragraph
        for before, paragraph in zip(["", *paragraphs], paragraphs, strict=False)
        if marker.search(paragraph) or before.strip() == settings.pin_marker
    ]
    return found + [m[0] for pattern in settings.pin_patterns for m in re.finditer(pattern, text) if m[0]]


def in_force(turns: Sequence[Turn]) -> list[Segment]:
    """The instructions that still hold after these turns, in order. Of several alike, the last."""
    slots: dict[str, Segment] = {}
    for turn in turns:
        for segment in turn.segments:
            slots.pop(segment.ends, None)
            if segment.source is Source.INSTRUCTION and segment.form != "item":
                slots.pop(slot := segment.slot or segment.text, None)
                slots[slot] = segment
    return sorted(
        {segment.text: segment for segment in slots.values()}.values(), key=lambda segment: segment.at
    )


def instructions_after(turns: Sequence[Turn], count: Count) -> Instructions:
    """All the instructions that a checkpoint of these turns would show, given the room."""
    holding = in_force(turns)
    segments = [segment for turn in turns for segment in turn.segments]
    items = {segment.at for segment in segments if segment.form == "item"}
    carried = [segment for segment in segments if not segment.turn or segment.at in items]
    in_view, texts = ({segment.text for segment in found} for found in (carried, holding))
    later = [segment for segment in holding if segment.text not in in_view]
    openings = Counter(_first_words(segment) for segment in later if segment.presumed)

    def recurs(segment: Segment) -> bool:
        length = "short" if count(segment.text) < _SHORT_TOKENS else "long"
        return openings[_first_words(segment)] >= _RECURRING[length]

    modes = {MODE, *(segment.ends for segment in segments if segment.ends)}
    ended = [segment for segment in carried if segment.slot in modes and segment.text not in texts]
    return Instructions(
        [segment for segment in later if not (segment.presumed and recurs(segment))], [], ended
    )


def pack_instructions(
    packer: Packer, wanted: Instructions, up_to_tokens: float, presumed_tokens: float, count: Count
) -> Instructions:
    """Choose the instructions, short before long and new before old. Unknown kinds share a budget."""

    def priority(segment: Segment) -> tuple[int, int]:
        return max(count(segment.text), _SHORT_TOKENS).bit_length(), -segment.at

    ordered = sorted(wanted.shown, key=priority)
    for known in (segment for segment in ordered if not segment.presumed):
        packer.offer(id(known), known.text, up_to_tokens, LABEL_TOKENS)
    up_to_tokens = min(up_to_tokens, packer.used_tokens + presumed_tokens)
    for presumed in (segment for segment in ordered if segment.presumed):
        packer.offer(id(presumed), presumed.text, up_to_tokens, LABEL_TOKENS)
    missing = [rule for rule in wanted.shown if id(rule) not in packer]
    named = [segment for segment in missing if not segment.presumed]
    named += [segment for segment in missing if segment.presumed][-_RECURRING["long"] :]
    return Instructions([rule for rule in wanted.shown if id(rule) in packer], named, wanted.ended)


def _first_words(segment: Segment) -> tuple[str, ...]:
    return tuple(_WORD.findall(segment.text[:100])[:2])
