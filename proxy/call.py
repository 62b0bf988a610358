"""A client's call, as the stages on its path hand it on."""

import math
from typing import Literal

from msgspec import Struct

from proxy.config import Config
from proxy.settings import ModelSettings, Settings
from proxy.spend.labels import Labels
from proxy.upstream.limits import Limit
from proxy.upstream.prices import Price
from proxy.upstream.target import Target
from proxy.wire.request import Request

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

    def scaled(self, pleat_tokens: int) -> int:
        """Pleat's count as the provider's."""
        return round(pleat_tokens * self.ratio)

    def unscaled(self, provider_tokens: int | None) -> int | None:
        """The provider's count as Pleat's."""
        return None if provider_tokens is None else int(provider_tokens / self.ratio)


class CacheState(Struct, frozen=True):
    """What the conversation's earlier calls say of the provider's prompt cache."""

    warm: bool | None = None
    """The previous prompt should still be cached. None when this process has not seen that call."""
    uncached_calls: int = 0
    """Calls in a row for which the provider reported no use of a cache."""
    cached_share: float = 1.0
    """How much of a prompt the cache has lately held. Markers can limit it to the system text."""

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
    def price(self) -> Price | None:
        """The model's price, or a stand-in for it."""
        return self.config.prices.likely(self.labels.upstream, self.labels.request_model, self.labels.at_ms)
