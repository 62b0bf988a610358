"""How long a provider keeps a prompt cached, as far as the usage of calls after a pause has shown."""

import math
from dataclasses import dataclass

from proxy.bounded import BoundedCache

CacheOwner = tuple[str, str, str]
"""An upstream, a model and a caller: retention differs between accounts."""

_SHORTEST_SECONDS = 180  # a miss after a shorter pause has another cause
_MISSES_NEEDED = 2  # one can be an edited prompt, or another machine at the provider's


@dataclass(slots=True)
class _Evidence:
    longest_hit_seconds: float = 0
    misses_seconds: tuple[float, ...] = ()
    """The shortest pauses, all longer than that, after which the cache was gone."""


class CacheLifetimes:
    """Corrects the lifetimes that are stated or assumed, each by the calls that expected it."""

    def __init__(self) -> None:
        self._evidence: BoundedCache[tuple[CacheOwner, float], _Evidence] = BoundedCache(2**21)

    def outlives(self, owner: CacheOwner, pause_seconds: float, expected_seconds: float) -> bool:
        """Whether a prompt should still be cached after this pause."""
        seen = self._evidence.get((owner, expected_seconds)) if pause_seconds >= _SHORTEST_SECONDS else None
        if seen is None:
            return pause_seconds < expected_seconds
        gone = seen.misses_seconds[-1] if len(seen.misses_seconds) == _MISSES_NEEDED else math.inf
        # Lifetimes come in few sizes, far apart, so a cache that outlived its term has a much longer one.
        outlived = seen.longest_hit_seconds > expected_seconds
        return pause_seconds < min(gone, 2 * seen.longest_hit_seconds if outlived else expected_seconds)

    def observe(self, owner: CacheOwner, pause_seconds: float, expected_seconds: float, *, hit: bool) -> None:
        if pause_seconds < _SHORTEST_SECONDS:
            return
        seen = self._evidence.get((owner, expected_seconds)) or _Evidence()
        if hit:
            seen.longest_hit_seconds = max(seen.longest_hit_seconds, pause_seconds)
        misses = seen.misses_seconds if hit else (*seen.misses_seconds, pause_seconds)
        longer = sorted(pause for pause in misses if pause > seen.longest_hit_seconds)
        seen.misses_seconds = tuple(longer[:_MISSES_NEEDED])
        self._evidence.put((owner, expected_seconds), seen)
