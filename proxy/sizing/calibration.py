"""Correct Pleat's counts by what providers report: Claude and local models count differently."""

from proxy.bounded import BoundedCache
from proxy.spend.labels import Labels

# In a short prompt, a template's fixed text would pass for a difference in counting.
_TELLING_TOKENS = 1000
# Far fewer tokens than were sent means that the server dropped some, not that it counts differently.
_LEAST_RATIO, MOST_RATIO = 0.6, 4.0
_MOST_TYPICAL_RATIO = 1.6


class Calibration:
    """The ratio of the provider's counts to Pleat's, by conversation and by model."""

    def __init__(self) -> None:
        self._ratios: BoundedCache[tuple[str, str, str], float] = BoundedCache(2**24)

    def ratio(self, labels: Labels) -> float:
        """The provider's tokens for each of ours: in this conversation, or else lately for this model."""
        model = (labels.upstream, labels.request_model)
        return self._ratios.get((*model, labels.conversation)) or self._ratios.get((*model, "")) or 1.0

    def observe(self, labels: Labels, counted: int, reported: int, *, typical: bool = False) -> None:
        """Take in one call. Only a `typical` one speaks for the model: files inflate a prompt unseen."""
        if counted < _TELLING_TOKENS or not _LEAST_RATIO <= reported / counted <= MOST_RATIO:
            return
        model, ratio = (labels.upstream, labels.request_model), reported / counted
        self._ratios.put((*model, labels.conversation), ratio)
        if typical and ratio <= _MOST_TYPICAL_RATIO:
            usual = self._ratios.get((*model, ""))
            self._ratios.put((*model, ""), (3 * usual + ratio) / 4 if usual else ratio)


def looks_truncated(counted: int, reported: int) -> bool:
    return counted >= 2 * _TELLING_TOKENS and 0 < reported < _LEAST_RATIO * counted
