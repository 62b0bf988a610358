"""How large a checkpoint may be, and how its tokens are shared out."""

from dataclasses import dataclass

from proxy.compaction.policy import tuning

# Shares of a checkpoint. They overlap, since few histories fill them all.
_SUMMARY_SHARE = 0.5
_KEPT_TURNS_SHARE = 0.4
_KEPT_TURNS_TOKENS, _KEPT_TURNS_SHARE_OF_LARGE = 3000, 0.2
"""Beyond this size, what a turn has read serves better among the working files."""
_PRESUMED_SHARE = 0.15
_LEAST_DIGEST_SHARE = 0.5
_LEAST_DIGEST_TOKENS = 500
"""Enough for a short outline and the sentences that the task asks for."""

# Shares of the room under the limit, for the user's words and the instructions together.
_LASTING_FITS_SHARE = 0.7
_LASTING_CUT_SHARE = 0.25
"""Once they cannot all stay they are cut well back, or every few calls would compact again."""


@dataclass(frozen=True, slots=True)
class Allowance:
    """A checkpoint's size, and the most tokens for each of its parts."""

    total_tokens: int
    most_tokens: int = 0
    """What it may grow to, for the working files and the dialogue."""
    room_tokens: int | None = None
    """What lies between the part of the prompt that can never be removed and the limit, if there is one."""

    @property
    def summary_tokens(self) -> int:
        usual = min(2 * self.total_tokens, 3 * tuning.SUMMARY_TOKENS // 2)
        return max(int(_SUMMARY_SHARE * self.total_tokens), usual)

    @property
    def turns_tokens(self) -> int:
        return int(
            min(
                _KEPT_TURNS_SHARE * self.total_tokens,
                max(_KEPT_TURNS_TOKENS, _KEPT_TURNS_SHARE_OF_LARGE * self.total_tokens),
            )
        )

    @property
    def presumed_tokens(self) -> int:
        """For system messages of unknown kind."""
        return int(_PRESUMED_SHARE * self.total_tokens)

    def digest_tokens(self, used_tokens: int, needed_tokens: int) -> int:
        """What the other parts leave, or what the digest needs if that is more and there is room."""
        least = max(
            int(_LEAST_DIGEST_SHARE * self.total_tokens), min(self.total_tokens, _LEAST_DIGEST_TOKENS)
        )
        return max(least, self.total_tokens - used_tokens, min(needed_tokens, self.most_tokens - used_tokens))

    def lasting_tokens(self, wanted_tokens: int) -> int:
        """What the user's earlier words and the instructions get: all they want, unless the room forbids."""
        if self.room_tokens is None or wanted_tokens <= _LASTING_FITS_SHARE * self.room_tokens:
            return wanted_tokens
        return int(_LASTING_CUT_SHARE * self.room_tokens)


def checkpoint_tokens(
    removable_tokens: int, room_tokens: int | None, keep_share: float, needed_tokens: int = 0
) -> int:
    """A checkpoint's size: its share of what can be removed, or what is in use if that is more."""
    share = min(tuning.MOST_CHECKPOINT_TOKENS, keep_share * removable_tokens)
    wanted = max(tuning.LEAST_CHECKPOINT_TOKENS, share, needed_tokens)
    return int(wanted if room_tokens is None else max(0, min(wanted, tuning.MOST_OF_ROOM * room_tokens)))
