"""A prompt against the provider's caps on bytes and images."""

from proxy.call import Sizes
from proxy.compaction.checkpoint.view import View


def exceeded_cap(sizes: Sizes, view: View, share: float = 1) -> str:
    """Which cap a prompt is over, or over this share of, in words. Empty if none."""
    for cap, measure in ((sizes.bytes_cap, view.size_bytes), (sizes.images_cap, view.images)):
        if cap and (amount := measure()) > share * cap.amount:
            where = "over" if amount > cap.amount else "near"
            return f"{amount:,} {cap.kind} are {where} the cap of {cap.amount:,}"
    return ""


def fits(sizes: Sizes, view: View) -> bool:
    """Whether a prompt is within every limit of the provider's that is known."""
    over_window = sizes.window_tokens and sizes.scaled(view.tokens()) > sizes.window_tokens
    return not over_window and not exceeded_cap(sizes, view)
