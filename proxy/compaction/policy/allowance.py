"""How large a checkpoint may be, and how its tokens are shared out."""

from dataclasses import dataclass

SUMMARY_TOKENS = 1000
"""What a summary usually takes."""
_LEAST_TOKENS, _MOST_TOKENS = 500, 40_000
# A checkpoint that filled more of the room below the limit would soon need another.
_MOST_OF_ROOM = 0.4


@dataclass(frozen=True, slots=True)
class Allowance:
    total_tokens: int
    words_tokens: int
    """For the user's earlier messages. The task, the latest message and pins come on top."""
    summary_tokens: int
    turns_tokens: int
    least_digest_tokens: int
    """The digest gets whatever the other parts leave of the total, and no less than this."""


def checkpoint_tokens(removable_tokens: int, room_tokens: int | None, keep_share: float) -> int:
    """`room_tokens` lies between what can never be removed and the limit, where there is one."""
    wanted = min(_MOST_TOKENS, max(_LEAST_TOKENS, keep_share * removable_tokens))
    return int(wanted if room_tokens is None else max(0, min(wanted, _MOST_OF_ROOM * room_tokens)))


def share_out(total_tokens: int) -> Allowance:
    return Allowance(
        total_tokens,
        words_tokens=int(0.4 * total_tokens),
        summary_tokens=max(int(0.5 * total_tokens), min(2 * total_tokens, 3 * SUMMARY_TOKENS // 2)),
        turns_tokens=int(0.4 * total_tokens),
        least_digest_tokens=int(0.35 * total_tokens),
    )
