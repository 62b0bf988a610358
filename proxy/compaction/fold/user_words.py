"""Which of the user's own words a checkpoint repeats."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.history.counting import Count
from proxy.history.message import Message
from proxy.history.turn import Turn
from proxy.settings import Settings
from proxy.text.clipping import clip_tokens

_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n")
_LABEL_TOKENS = 8
_EXCERPT_TOKENS = 100


@dataclass(frozen=True, slots=True)
class UserMessage:
    turn_number: int
    message: Message
    text: str


@dataclass(frozen=True, slots=True)
class UserWords:
    task: list[UserMessage]
    """Where the assistant spoke first, the user's first message."""
    earlier: list[UserMessage]
    left_out: int
    pins: list[str]
    latest: list[UserMessage]


def choose_words(
    folded: Sequence[Turn], budget_tokens: int, count: Count, settings: Settings, *, superseded: bool
) -> UserWords:
    """`superseded`: the user has spoken again in a turn that the checkpoint keeps."""
    said = [UserMessage(turn.number, m, m.text) for turn in folded[1:] for m in turn.user_messages]
    task = [] if folded[0].user_messages else said[:1]
    said = said[len(task) :]
    latest = [] if superseded else [one for one in said if not one.message.is_notice][-1:]
    said = [one for one in said if not latest or one is not latest[0]]
    chosen = _within(said, budget_tokens, count)
    shortened = [one for at, one in enumerate(said) if chosen.get(at) is not one.text]
    pins = dict.fromkeys(pin for one in shortened for pin in pinned(one.text, settings))
    earlier = [UserMessage(said[at].turn_number, said[at].message, chosen[at]) for at in sorted(chosen)]
    return UserWords(task, earlier, len(said) - len(earlier), list(pins), latest)


def pinned(text: str, settings: Settings) -> list[str]:
    marker = re.compile(re.escape(settings.pin_marker) + (r"\b" if settings.pin_marker[-1].isalnum() else ""))
    paragraphs = _PARAGRAPH_BREAK.split(text) if settings.pin_marker in text else []
    # A marker on a line of its own pins the paragraph after it.
    found = [
        paragraph
        for before, paragraph in zip(["", *paragraphs], paragraphs, strict=False)
        if marker.search(paragraph) or before.strip() == settings.pin_marker
    ]
    return found + [m[0] for pattern in settings.pin_patterns for m in re.finditer(pattern, text) if m[0]]


def _within(said: Sequence[UserMessage], budget_tokens: int, count: Count) -> dict[int, str]:
    """Rules and corrections are short and pasted logs are long, so the shortest are taken first."""
    sizes = {at: count(one.text) + _LABEL_TOKENS for at, one in enumerate(said) if one.text.strip()}
    chosen: dict[int, str] = {}
    seen: set[str] = set()
    # The first ones set the rules and the last ones say where things stand; the middle is the first to go.
    order = sorted(
        sizes, key=lambda at: (max(sizes[at], 4 * _EXCERPT_TOKENS), min(4 * at, len(said) - 1 - at))
    )
    for at in order:
        if sizes[at] <= budget_tokens and said[at].text not in seen:
            chosen[at] = said[at].text
            seen.add(said[at].text)
            budget_tokens -= sizes[at]
    for at in reversed(sizes):
        if said[at].text not in seen and budget_tokens >= _EXCERPT_TOKENS + _LABEL_TOKENS:
            chosen[at] = clip_tokens(said[at].text, _EXCERPT_TOKENS, count)
            budget_tokens -= _EXCERPT_TOKENS + _LABEL_TOKENS
    return chosen
