"""A client's call, as the stages on its path hand it on."""

import math

from msgspec import Struct

from proxy.compaction import CompactMode, Sizes
from proxy.config import Config
from proxy.settings import ModelSettings, Settings, Threshold
from proxy.spend.labels import Labels
from proxy.upstream.prices import Price
from proxy.upstream.target import Target
from proxy.wire.request import Request


class CacheState(Struct, frozen=True):
    """What the conversation's earlier calls say of the provider's prompt cache."""

    warm: bool | None = None
    """The previous prompt should still be cached. None when this process has not seen that call."""
    uncached_calls: int = 0
    """Calls in a row for which the provider reported no use of a cache."""
    cached_share: float = 1.0
    """How much of a prompt the cache has lately held. Markers can limit it to the system text."""
    writes_billed: bool = False
    """The provider has charged for writing its cache."""
    other_model: str = ""
    """The model of the previous call, if this call asks the same upstream for another."""

    @property
    def provider_caches(self) -> bool:
        # The first call finds no cache, and nor does the first after a compaction.
        return self.uncached_calls < 3


class Call(Struct, frozen=True):
    """A request that Pleat could read, with where it goes and what is known of it."""

    request: Request
    target: Target
    labels: Labels
    config: Config
    mode: CompactMode = "auto"
    cache: CacheState = CacheState()
    history_slides: bool = False
    """The client changes how its history begins on every call, so no checkpoint would be used twice."""
    sizes: Sizes = Sizes()
    stored_tokens: int | None = 0
    """The part of the prompt that the provider keeps, and the request only names. None if it is unknown."""
    wait_until: float = math.inf
    """By `time.perf_counter`, when a client that cannot be kept listening must have its reply begun."""

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def model_settings(self) -> ModelSettings:
        return self.config.for_model(self.labels.request_model, self.labels.upstream)

    @property
    def threshold(self) -> Threshold:
        return self.model_settings.threshold or Threshold()

    @property
    def price(self) -> Price | None:
        """The model's price, or a stand-in for it."""
        return self.config.prices.likely(self.labels.upstream, self.labels.request_model, self.labels.at_ms)
