"""One model of a provider's prompt cache. The policy, the savings and the causes of misses all ask it.

`Lifetimes` is what a caller's calls have shown of a model. `CacheTrail` is what one thread's calls have
shown. Together they give a `CacheOutlook` for each call.
"""

import math
from dataclasses import dataclass

from msgspec import Struct

from proxy.wire.reply import Usage

LEAST_TOKENS = 1024
"""Most providers cache nothing shorter, and a smaller miss is within the error of Pleat's counts."""
TELLING_TOKENS = 2000
"""A shorter prompt that was not cached says nothing of whether the provider caches."""
SURELY_CACHED_TOKENS = 4096
"""The highest of the providers' minimums."""
_SHORTEST_SECONDS = 180  # a miss after a shorter pause has another cause
_MISSES_NEEDED = 2  # one can be an edited prompt, or another machine at the provider's
_UNCACHED_CALLS = 3  # the first call finds no cache, and nor does the first after a compaction


@dataclass(slots=True)
class _Evidence:
    longest_hit_seconds: float = 0
    misses_seconds: tuple[float, ...] = ()
    """The shortest pauses, all longer than that, after which the cache was gone."""


class Lifetimes:
    """Corrects the lifetimes that are stated or assumed, each by the calls that expected it."""

    def __init__(self) -> None:
        self._evidence: dict[float, _Evidence] = {}

    def outlives(self, pause_seconds: float, expected_seconds: float) -> bool:
        """Whether a prompt should still be cached after this pause."""
        seen = self._evidence.get(expected_seconds)
        if seen is None or pause_seconds < _SHORTEST_SECONDS:
            return pause_seconds < expected_seconds
        gone = seen.misses_seconds[-1] if len(seen.misses_seconds) == _MISSES_NEEDED else math.inf
        # Lifetimes come in few sizes, far apart, so a cache that outlived its term has a much longer one.
        outlived = seen.longest_hit_seconds > expected_seconds
        return pause_seconds < min(gone, 2 * seen.longest_hit_seconds if outlived else expected_seconds)

    def observe(self, pause_seconds: float, expected_seconds: float, *, hit: bool) -> None:
        if pause_seconds < _SHORTEST_SECONDS:
            return
        seen = self._evidence.setdefault(expected_seconds, _Evidence())
        if hit:
            seen.longest_hit_seconds = max(seen.longest_hit_seconds, pause_seconds)
        misses = seen.misses_seconds if hit else (*seen.misses_seconds, pause_seconds)
        longer = sorted(pause for pause in misses if pause > seen.longest_hit_seconds)
        seen.misses_seconds = tuple(longer[:_MISSES_NEEDED])


class CacheOutlook(Struct, frozen=True):
    """What a call can expect of the cache."""

    warm: bool | None = None
    """The previous prompt should still be cached. None when this process has not seen that call."""
    lifetime_seconds: float = 0
    """As the request states it, or else as the settings assume."""
    uncached_calls: int = 0
    """Calls in a row for which the provider reported no use of a cache."""
    cached_share: float = 1.0
    """How much of a prompt the cache has lately held. Markers can limit it to the system text."""
    writes_billed: bool = False
    """The provider has charged for writing its cache."""
    has_lost_first_entry: bool = False
    """It reads only where an earlier call wrote, and what the thread's first call wrote has expired."""
    other_model: str = ""
    """The model of the previous call, if this call asks the same upstream for another."""

    @property
    def provider_caches(self) -> bool:
        return self.uncached_calls < _UNCACHED_CALLS


class CacheTrail(Struct, frozen=True):
    """What a thread's calls have left in the cache, up to the last whose usage was reported."""

    at_ms: int
    upstream: str
    model: str
    checkpoint_id: str
    input_tokens: int
    lifetimes: Lifetimes
    """Those of that call's model."""
    uncached_calls: int
    cached_shares: tuple[float, ...]
    """Of the last two prompts that extended the one before. One miss is no pattern."""
    writes_billed: bool
    first_at_ms: int

    def outlook(self, at_ms: int, upstream: str, model: str, lifetime_seconds: float) -> CacheOutlook:
        """The outlook for the thread's next call."""
        return CacheOutlook(
            warm=self.lifetimes.outlives((at_ms - self.at_ms) / 1000, lifetime_seconds),
            lifetime_seconds=lifetime_seconds,
            uncached_calls=self.uncached_calls,
            cached_share=max(self.cached_shares, default=1),
            writes_billed=self.writes_billed,
            has_lost_first_entry=self.writes_billed and at_ms - self.first_at_ms > 1000 * lifetime_seconds,
            other_model=self.model if upstream == self.upstream and model != self.model else "",
        )


def extended_trail(
    trail: CacheTrail | None,
    sent: tuple[int, str, str, str],
    usage: Usage,
    lifetimes: Lifetimes,
    lifetime_seconds: float,
) -> CacheTrail:
    """The trail after one more call, which may teach `lifetimes`. `sent` is its first four fields."""
    at_ms, *prompt = sent
    uncached_calls, shares = (trail.uncached_calls, trail.cached_shares) if trail else (0, ())
    if usage.input_tokens > TELLING_TOKENS:
        cached_tokens, repeated_tokens = usage.input_tokens - usage.uncached_tokens, 0
        if trail and prompt == [trail.upstream, trail.model, trail.checkpoint_id]:
            repeated_tokens = min(usage.input_tokens, trail.input_tokens)
            shares = (*shares[-1:], min(1, cached_tokens / max(1, repeated_tokens)))
            if not uncached_calls:
                hit = usage.cache_read_tokens > repeated_tokens / 2
                lifetimes.observe((at_ms - trail.at_ms) / 1000, lifetime_seconds, hit=hit)
        # A cache that holds only the system text does little for a history.
        uncached_calls = 0 if cached_tokens > repeated_tokens / 2 else uncached_calls + 1
    writes_billed = usage.cache_write_tokens > 0 or bool(trail and trail.writes_billed)
    first_at_ms = trail.first_at_ms if trail else at_ms
    return CacheTrail(
        *sent, usage.input_tokens, lifetimes, uncached_calls, shares, writes_billed, first_at_ms
    )
