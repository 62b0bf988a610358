"""Which of the user's own words a checkpoint repeats."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.compaction.fold import tuning
from proxy.history.counting import Count
from proxy.history.message import Message
from proxy.history.turn import Turn
from proxy.settings import Settings
from proxy.text.clipping import clip_tokens

_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n")


@dataclass(frozen=True, slots=True)
class UserMessage:
    """One of the user's messages, with as much of its text as is repeated."""

    turn_number: int
    message: Message
    text: str


@dataclass(frozen=True, slots=True)
class UserWords:
    """The user's words from the folded turns, in the groups in which a checkpoint shows them."""

    task: list[UserMessage]
    """Where the assistant spoke first, the user's first message."""
    earlier: list[UserMessage]
    """The messages between the task and the latest that found room, whole or clipped."""
    left_out: int
    pins: list[str]
    """The pinned passages of the messages that are not there whole."""
    latest: list[UserMessage]
    """The last thing that the user typed, unless a kept turn has something newer."""


def choose_words(
    folded: Sequence[Turn], budget_tokens: int, count: Count, settings: Settings, *, superseded: bool
) -> UserWords:
    """Choose the words to repeat. The budget bounds only the earlier messages.

    `superseded` says that the user has spoken again in a turn that the checkpoint keeps.
    """
    messages = [UserMessage(turn.number, m, m.text) for turn in folded[1:] for m in turn.user_messages]
    task = [] if folded[0].user_messages else messages[:1]
    messages = messages[len(task) :]
    latest = [] if superseded else messages[-1:]
    messages = [one for one in messages if not latest or one is not latest[0]]
    chosen = _fitting(messages, budget_tokens, count)
    shortened = [one for at, one in enumerate(messages) if chosen.get(at) is not one.text]
    pins = dict.fromkeys(pin for one in shortened for pin in pinned(one.text, settings))
    earlier = [
        UserMessage(messages[at].turn_number, messages[at].message, chosen[at]) for at in sorted(chosen)
    ]
    return UserWords(task, earlier, len(messages) - len(earlier), list(pins), latest)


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


def _fitting(messages: Sequence[UserMessage], budget_tokens: int, count: Count) -> dict[int, str]:
    """The texts that fit, by position: whole ones, then excerpts of the rest, the latest first.

    Rules and corrections are short and pasted logs are long, so the shortest are taken first.
    """
    sizes = {at: count(one.text) + tuning.LABEL_TOKENS for at, one in enumerate(messages) if one.text.strip()}
    chosen: dict[int, str] = {}
    seen: set[str] = set()
    order = sorted(
        sizes,
        key=lambda at: (
            max(sizes[at], tuning.SHORT_MESSAGE_TOKENS),
            min(tuning.LATE_MESSAGES_PER_EARLY * at, len(messages) - 1 - at),
        ),
    )
    for at in order:
        if sizes[at] <= budget_tokens and messages[at].text not in seen:
            chosen[at] = messages[at].text
            seen.add(messages[at].text)
            budget_tokens -= sizes[at]
    for at in reversed(sizes):
        if (
            messages[at].text not in seen
            and budget_tokens >= tuning.MESSAGE_EXCERPT_TOKENS + tuning.LABEL_TOKENS
        ):
            chosen[at] = clip_tokens(messages[at].text, tuning.MESSAGE_EXCERPT_TOKENS, count)
            budget_tokens -= tuning.MESSAGE_EXCERPT_TOKENS + tuning.LABEL_TOKENS
    return chosen
