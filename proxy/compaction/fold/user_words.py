"""Which of the user's own words a checkpoint repeats."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from proxy.compaction.fold import tuning
from proxy.history.counting import Count
from proxy.history.sources import Segment
from proxy.history.turn import Turn
from proxy.settings import Settings
from proxy.text.clipping import clip_tokens

_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n")


@dataclass(frozen=True, slots=True)
class UserWords:
    """The user's words from the folded turns, the opening apart."""

    shown: list[Segment]
    """In order. One that found no room is clipped, or left out."""
    left_out: int
    pins: list[str]
    """The pinned passages of what is not there whole."""
    latest: list[Segment]
    """Those of `shown` that are the user's latest message, unless a kept turn has something newer."""
    task: list[Segment]
    """Those of `shown` that are the user's first message, where the assistant spoke first."""


def choose_words(
    turns: Sequence[Turn], first_kept: int, budget_tokens: int, count: Count, settings: Settings
) -> UserWords:
    """Choose the words to repeat. The task, the current request and the latest words need no budget."""
    speaking = [turn for turn in turns[1:] if turn.user_words]
    # An answer or a remark in mid-turn adds to the current request, and does not replace it.
    typed = [turn for turn in speaking if any(not said.tool for said in turn.user_words)]
    requests = [turn for turn in typed if not turn.steps]
    task = [] if turns[0].user_words else speaking[:1]
    protected = {turn.number for turn in (*task, *requests[-1:], *typed[-1:], *speaking[-1:])}
    words = [said for turn in speaking if turn.number < first_kept for said in turn.user_words]
    others = [said for said in words if said.turn not in protected and said.text]
    chosen = _fitting(others, budget_tokens, count)
    fitted = {id(said): chosen.get(at) for at, said in enumerate(others)}
    shown = [found for said in words if (found := fitted.get(id(said), said))]
    whole = {said.text for said in shown}
    cut = [said for said in others if said.text not in whole]
    return UserWords(
        shown,
        sum(fitted[id(said)] is None for said in cut),
        list(dict.fromkeys(pin for said in cut for pin in pinned(said.text, settings))),
        [said for said in shown if typed and said.turn == typed[-1].number],
        [said for said in shown if task and said.turn == task[0].number],
    )


def words_tokens(words: Sequence[Segment], count: Count) -> int:
    """What these words take in a checkpoint, with their labels."""
    return sum(count(said.text) + count(said.question) + tuning.LABEL_TOKENS for said in words)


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


def _fitting(words: Sequence[Segment], budget_tokens: int, count: Count) -> dict[int, Segment]:
    """What fits, by position: whole texts, then excerpts of the rest, the latest first.

    Rules and corrections are short and pasted logs are long, so the shortest are taken first.
    """
    sizes = [words_tokens([said], count) for said in words]
    keys = [(said.speaker, said.question, said.text) for said in words]
    # A repeated "yes" answers a new question each time, but a page of "go on" says nothing.
    if sum(sizes) <= budget_tokens and len(keys) - len(set(keys)) <= max(tuning.FEW_REPEATS, len(keys) // 3):
        return dict(enumerate(words))
    last = len(words) - 1
    order = sorted(
        range(len(words)),
        key=lambda at: (
            max(sizes[at], tuning.SHORT_MESSAGE_TOKENS),
            min(tuning.LATE_MESSAGES_PER_EARLY * at, last - at),
        ),
    )
    chosen: dict[int, Segment] = {}
    seen: set[tuple[str, str, str]] = set()
    for at in order:
        if sizes[at] <= budget_tokens and keys[at] not in seen:
            chosen[at] = words[at]
            seen.add(keys[at])
            budget_tokens -= sizes[at]
    for at in reversed(range(len(words))):
        if keys[at] not in seen and budget_tokens >= 2 * tuning.MESSAGE_EXCERPT_TOKENS + tuning.LABEL_TOKENS:
            text, question = (clip_tokens(t, tuning.MESSAGE_EXCERPT_TOKENS, count) for t in keys[at][:0:-1])
            chosen[at] = replace(words[at], text=text, question=question)
            budget_tokens -= words_tokens([chosen[at]], count)
    return chosen
