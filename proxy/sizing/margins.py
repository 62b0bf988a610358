"""How much of a window a prompt may fill."""

import math

from proxy.settings import Threshold

AUTO_SHARE = 0.92
"""The hard limit where no threshold is set. It leaves room for one more turn."""
FULL_SHARE = 0.985
"""The most that is ever sent. Counts are never exact, so the last of a window is left empty."""


def lowest_limit_tokens(threshold: Threshold, window_tokens: int | None) -> float:
    """A size below which no hard limit lies."""
    return min(
        threshold.tokens or math.inf, (window_tokens or math.inf) * min(threshold.share or 1, AUTO_SHARE)
    )
