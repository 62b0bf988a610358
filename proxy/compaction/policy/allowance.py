"""How large a checkpoint may be, and how its tokens are shared out."""

from dataclasses import dataclass

from proxy.compaction.policy import tuning


@dataclass(frozen=True, slots=True)
class Allowance:
    """The most tokens for each part of a checkpoint."""

    total_tokens: int
    words_tokens: int
    """For the user's earlier messages. The task, the latest message and pins come on top."""
    summary_tokens: int
    turns_tokens: int
    least_digest_tokens: int
    """The digest gets whatever the other parts leave of the total, and no less than this."""


def checkpoint_tokens(removable_tokens: int, room_tokens: int | None, keep_share: float) -> int:
    """A checkpoint's size. `room_tokens` lies between what can never be removed and the limit, if any."""
    wanted = min(
        tuning.MOST_CHECKPOINT_TOKENS, max(tuning.LEAST_CHECKPOINT_TOKENS, keep_share * removable_tokens)
    )
    return int(wanted if room_tokens is None else max(0, min(wanted, tuning.MOST_OF_ROOM * room_tokens)))


def share_out(total_tokens: int) -> Allowance:
    return Allowance(
        total_tokens,
        words_tokens=int(tuning.USER_WORDS_SHARE * total_tokens),
        summary_tokens=max(
            int(tuning.SUMMARY_SHARE * total_tokens), min(2 * total_tokens, 3 * tuning.SUMMARY_TOKENS // 2)
        ),
        turns_tokens=int(tuning.KEPT_TURNS_SHARE * total_tokens),
        least_digest_tokens=int(tuning.LEAST_DIGEST_SHARE * total_tokens),
    )
