"""Correct Pleat's counts by what providers report: Claude and local models count differently."""

from proxy.bounded import BoundedCache
from proxy.call import Call

# In a short prompt, a template's fixed text would pass for a difference in counting.
_TELLING_TOKENS = 1000
# Far fewer tokens than were sent means that the server dropped some, not that it counts differently.
_LEAST_RATIO, MOST_RATIO = 0.6, 4.0
_MOST_TYPICAL_RATIO = 1.6
_CALLS_BACK = 3


class Calibration:
    """The ratio of the provider's counts to Pleat's, by history and by caller.

    A conversation's name will not do: sub-agents share it, and one of them may read a PDF.
    """

    def __init__(self) -> None:
        self._ratios: BoundedCache[tuple[str, str, str], float] = BoundedCache(2**24)

    def ratio(self, call: Call) -> float:
        """The provider's tokens for each of ours: on this history's last call, or else for this caller."""
        history, labels = call.request.history, call.labels
        ends = (len(history), *reversed(history.turn_starts[1:][-_CALLS_BACK:]), history.root_end)
        # A first call is known by its opening, which other runs share, so it comes after the root.
        for name in (*map(history.key, (*ends, history.opening_end)), labels.caller):
            if ratio := self._ratios.get((labels.upstream, labels.request_model, name)):
                return ratio
        return 1.0

    def observe(self, call: Call, counted: int, reported: int, *, typical: bool = False) -> None:
        """Take in one call. Only a `typical` one speaks for the caller: files inflate a prompt unseen."""
        if counted < _TELLING_TOKENS or not _LEAST_RATIO <= reported / counted <= MOST_RATIO:
            return
        history, labels = call.request.history, call.labels
        model, ratio = (labels.upstream, labels.request_model), reported / counted
        for end in (len(history), history.root_end):
            self._ratios.put((*model, history.key(end)), ratio)
        if typical and ratio <= _MOST_TYPICAL_RATIO:
            usual = self._ratios.get((*model, labels.caller))
            self._ratios.put((*model, labels.caller), (3 * usual + ratio) / 4 if usual else ratio)


def looks_truncated(counted: int, reported: int) -> bool:
    return counted >= 2 * _TELLING_TOKENS and 0 < reported < _LEAST_RATIO * counted
