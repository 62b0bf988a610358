"""Correct Pleat's counts by what providers report: Claude and local models count differently."""

from proxy.bounded import BoundedCache

# In a short prompt, a template's fixed text would pass for a difference in counting.
_TELLING_TOKENS = 1000
# Far fewer tokens than were sent means that the server dropped some, not that it counts differently.
_LEAST_RATIO, MOST_RATIO = 0.6, 4.0
_MOST_TYPICAL_RATIO = 1.6


class Calibration:
    def __init__(self) -> None:
        self._ratios: BoundedCache[tuple[str, str, str], float] = BoundedCache(2**24)

    def ratio(self, upstream: str, model: str, conversation: str) -> float:
        """The provider's tokens for each of ours: in this conversation, or else lately for this model."""
        return (
            self._ratios.get((upstream, model, conversation))
            or self._ratios.get((upstream, model, ""))
            or 1.0
        )

    def observe(
        self,
        upstream: str,
        model: str,
        conversation: str,
        counted: int,
        reported: int,
        *,
        typical: bool = False,
    ) -> None:
        """Only a `typical` call speaks for the model: files and server-side tools inflate a prompt unseen."""
        if counted < _TELLING_TOKENS or not _LEAST_RATIO <= reported / counted <= MOST_RATIO:
            return
        ratio = reported / counted
        self._ratios.put((upstream, model, conversation), ratio)
        if typical and ratio <= _MOST_TYPICAL_RATIO:
            usual = self._ratios.get((upstream, model, ""))
            self._ratios.put((upstream, model, ""), (3 * usual + ratio) / 4 if usual else ratio)


def looks_truncated(counted: int, reported: int) -> bool:
    return counted >= 2 * _TELLING_TOKENS and 0 < reported < _LEAST_RATIO * counted
