"""Which standing instructions a checkpoint repeats."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from proxy.compaction.fold import tuning
from proxy.history.counting import Count
from proxy.history.sources import MODE, Segment, Source
from proxy.history.turn import Turn

_WORD = re.compile(r"[^\W\d]+")


@dataclass(frozen=True, slots=True)
class Instructions:
    """The instructions of the turns that are not forwarded as sent. The opening's stay where they are."""

    shown: list[Segment] = field(default_factory=list)
    named: list[Segment] = field(default_factory=list)
    """In force, but too long for the room."""
    ended: list[Segment] = field(default_factory=list)
    """The modes that are over, in the messages that are carried whole: the opening, and any with settings."""


def in_force(turns: Sequence[Turn]) -> list[Segment]:
    """The instructions that still hold after these turns, in order. Of several alike, the last."""
    slots: dict[str, Segment] = {}
    for turn in turns:
        for segment in turn.segments:
            slots.pop(segment.ends, None)
            if segment.source is Source.INSTRUCTION and segment.form != "item":
                slots.pop(slot := segment.slot or segment.text, None)
                slots[slot] = segment
    return sorted({segment.text: segment for segment in slots.values()}.values(), key=lambda one: one.at)


def choose_instructions(
    turns: Sequence[Turn], known_tokens: int, presumed_tokens: int, count: Count
) -> Instructions:
    """Choose within two budgets: one for known instructions, and one for system messages of unknown kind."""
    holding = in_force(turns)
    segments = [segment for turn in turns for segment in turn.segments]
    items = {segment.at for segment in segments if segment.form == "item"}
    carried = [segment for segment in segments if not segment.turn or segment.at in items]
    in_view = {segment.text for segment in carried}
    later = [segment for segment in holding if segment.text not in in_view]
    known = [segment for segment in later if not segment.presumed]
    presumed = _not_recurring([segment for segment in later if segment.presumed], count)
    shown = _fitting(known, known_tokens, count) + _fitting(presumed, presumed_tokens, count)
    named = [segment for segment in known if segment not in shown]
    named += [segment for segment in presumed[-tuning.RECURRING_MESSAGES :] if segment not in shown]
    texts = {segment.text for segment in holding}
    modes = {MODE, *(segment.ends for segment in segments if segment.ends)}
    ended = [segment for segment in carried if segment.slot in modes and segment.text not in texts]
    return Instructions(sorted(shown, key=lambda segment: segment.at), named, ended)


def _not_recurring(segments: list[Segment], count: Count) -> list[Segment]:
    """Without those that come again and again with the same first words: they are a client's notes."""
    openings = [tuple(_WORD.findall(segment.text[:100])[:2]) for segment in segments]
    times = Counter(openings)
    return [
        segment
        for segment, opening in zip(segments, openings, strict=True)
        if times[opening] < tuning.RECURRING_MESSAGES
        or (times[opening] < tuning.RECURRING_RULES and count(segment.text) < tuning.RULE_TOKENS)
    ]


def _fitting(segments: list[Segment], budget_tokens: int, count: Count) -> list[Segment]:
    """As many as fit: short ones before long ones, and the newest of those first."""
    sizes = [count(segment.text) + tuning.LABEL_TOKENS for segment in segments]
    order = sorted(range(len(sizes)), key=lambda at: (max(sizes[at], tuning.RULE_TOKENS).bit_length(), -at))
    taken = []
    for at in order:
        if sizes[at] <= budget_tokens:
            budget_tokens -= sizes[at]
            taken.append(at)
    return [segments[at] for at in sorted(taken)]
