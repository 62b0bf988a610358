"""Shorten a text by taking out its middle, with a visible mark."""

from collections.abc import Callable

_MARK_TOKENS = 16


def clip_chars(text: str, most_chars: int) -> str:
    """The text's start and end, `most_chars` in all. One that is barely longer stays whole."""
    if len(text) <= most_chars + 100:
        return text
    head = most_chars * 3 // 5
    tail = most_chars - head
    mark = f"\n[... {len(text) - most_chars:,} characters clipped by Pleat ...]\n"
    return text[:head] + mark + text[len(text) - tail :]


def clip_tokens(text: str, most_tokens: int | None, count: Callable[[str], int]) -> str:
    """The text clipped to about `most_tokens`. Callers that need a bound measure the result."""
    if (
        most_tokens is None
        or not text
        or 3 * len(text) <= most_tokens
        or (tokens := count(text)) <= most_tokens
    ):
        return text
    return clip_chars(text, len(text) * max(0, most_tokens - _MARK_TOKENS) // tokens)
