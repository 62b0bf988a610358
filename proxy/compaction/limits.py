"""How large a prompt may be: the provider's window and caps, and the user's threshold."""

from typing import Literal

from msgspec import Struct

from proxy.compaction.view import View
from proxy.settings import Threshold
from proxy.upstream.limits import Limit

AUTO_SHARE = 0.92
"""Of the window: the limit where no threshold is set. It leaves room for one more turn."""
FULL_SHARE = 0.985
"""Of the window: the most that is ever sent, since counts are never exact."""

CompactMode = Literal["auto", "off", "force"]
"""What the header x-pleat-compact asks for."""


class Sizes(Struct, frozen=True):
    """How Pleat's counts convert to the provider's, and how large the prompt may be."""

    ratio: float = 1.0
    """The provider's tokens for each of Pleat's."""
    window_tokens: int | None = None
    """The usable window, or a rate cap that is lower, in the provider's tokens."""
    near_limit: bool = False
    """By its rough size, the prompt could be over a hard limit."""
    may_clip: bool = False
    """The window and the counts are sure enough to clip on, without the provider's refusal."""
    bytes_cap: Limit | None = None
    images_cap: Limit | None = None
    implied: tuple[Limit, ...] = ()
    """The limits that this call's refusals imply. Other calls use them only once a resend has worked."""
    window_is_guess: bool = False

    def scaled(self, pleat_tokens: int) -> int:
        """Pleat's count as the provider's."""
        return round(pleat_tokens * self.ratio)

    def unscaled(self, provider_tokens: int | None) -> int | None:
        """The provider's count as Pleat's."""
        return None if provider_tokens is None else int(provider_tokens / self.ratio)

    def exceeded_cap(self, view: View, share: float = 1) -> str:
        """Which cap on bytes or images a prompt is over, or over this share of, in words. Empty if none."""
        for cap, measure in ((self.bytes_cap, view.size_bytes), (self.images_cap, view.images)):
            if cap and (amount := measure()) > share * cap.amount:
                where = "over" if amount > cap.amount else "near"
                return f"{amount:,} {cap.kind} are {where} the cap of {cap.amount:,}"
        return ""

    def fit(self, view: View) -> bool:
        """Whether a prompt is within every limit of the provider's that is known."""
        over_window = self.window_tokens and self.scaled(view.tokens()) > self.window_tokens
        return not over_window and not self.exceeded_cap(view)


def threshold_tokens(window_tokens: int | None, threshold: Threshold) -> int | None:
    """The user's threshold in tokens. None for `auto`, and for a share of a window that is unknown."""
    if threshold.share and window_tokens:
        return int(threshold.share * window_tokens)
    return threshold.tokens


def hard_limit_tokens(window_tokens: int | None, threshold: Threshold) -> int | None:
    """The most that is forwarded, for a prompt whose system text leaves room."""
    asked = threshold_tokens(window_tokens, threshold)
    if not window_tokens:
        return asked
    return min(asked, int(FULL_SHARE * window_tokens)) if asked else int(AUTO_SHARE * window_tokens)
