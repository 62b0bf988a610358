"""Clip long texts, where even the smallest checkpoint leaves the prompt over the window."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from proxy.compaction.render import Contents
from proxy.history.message import Role
from proxy.history.turn import Turn

LEAST_CAP_TOKENS = 40
"""The shortest that a text is clipped to. The mark of the clipping takes about 16 of these."""

Capped = Callable[[int], Contents]


def clipped(
    roomy: Contents,
    bare: Contents,
    newest: Turn,
    aim_tokens: int,
    window_tokens: int,
    size: Callable[[Contents], int],
) -> Contents:
    """The mildest clipping that fits, with the loosest cap. `roomy` must leave room for the next turn."""
    for with_cap, most_tokens in _ways(roomy, bare, newest, aim_tokens, window_tokens):
        low, high = LEAST_CAP_TOKENS, most_tokens
        if size(with_cap(low)) <= most_tokens:
            while high - low > most_tokens // 100 + 1:
                cap = (low + high) // 2
                low, high = (cap, high) if size(with_cap(cap)) <= most_tokens else (low, cap)
            break
    return with_cap(low)


def _ways(
    roomy: Contents, bare: Contents, newest: Turn, aim_tokens: int, window_tokens: int
) -> Iterator[tuple[Capped, int]]:
    """Ways to clip to a cap, each with the size that it must meet. The user's words are touched last."""
    plain = replace(bare, untouched=newest.number + 1, plain=True, with_media=False)
    yield lambda cap: replace(roomy, output_cap_tokens=cap), aim_tokens
    yield lambda cap: replace(bare, output_cap_tokens=cap), window_tokens
    if any(message.media for message in newest.messages if message.role is not Role.USER or message.results):
        yield lambda cap: replace(plain, output_cap_tokens=cap), window_tokens
    yield lambda cap: replace(roomy, output_cap_tokens=cap, words_cap_tokens=cap), aim_tokens
    yield lambda cap: replace(plain, output_cap_tokens=cap, words_cap_tokens=cap), window_tokens
    yield (
        lambda cap: replace(plain, output_cap_tokens=cap, words_cap_tokens=cap, message_cap_tokens=cap),
        aim_tokens,
    )
