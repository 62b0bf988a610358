"""A client's call, as the stages on its path hand it on."""

import math

from msgspec import Struct

from proxy.compaction import CompactMode, Sizes
from proxy.config import Config
from proxy.ledger.rows import Labels
from proxy.settings import ModelSettings, Settings, Threshold
from proxy.threads import Thread
from proxy.upstream.model_facts import ModelFacts
from proxy.upstream.prices import Price
from proxy.upstream.prompt_cache import CacheOutlook
from proxy.upstream.target import Target
from proxy.wire.request import Request


class Call(Struct, frozen=True):
    """A request that Pleat could read, with where it goes and what is known of it."""

    request: Request
    target: Target
    labels: Labels
    config: Config
    thread: Thread
    facts: ModelFacts
    mode: CompactMode = "auto"
    cache: CacheOutlook = CacheOutlook()
    is_first: bool = False
    """Pleat knows of no earlier call of its conversation."""
    avoids_compaction: bool = False
    """It is compacted only where it must be: never for money, and not because a twin was."""
    simulates_summaries: bool = False
    """No summary is bought for it. Its checkpoints leave the room that one would take."""
    own_threshold: Threshold | None = None
    """In place of the settings'."""
    sizes: Sizes = Sizes()
    stored_tokens: int | None = 0
    """The part of the prompt that the provider keeps, and the request only names. None if it is unknown."""
    wait_until: float = math.inf
    """By `time.perf_counter`, when a client that cannot be kept listening must have its reply begun."""

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def model(self) -> str:
        """The model's name, exactly as the body or the path has it."""
        return self.request.model or self.labels.request_model

    @property
    def model_settings(self) -> ModelSettings:
        return self.config.for_model(self.labels.request_model, self.labels.upstream)

    @property
    def threshold(self) -> Threshold:
        return self.own_threshold or self.model_settings.threshold or Threshold()

    @property
    def only_monitors(self) -> bool:
        return self.config.only_monitors(self.labels.request_model, self.labels.upstream)

    @property
    def price(self) -> Price | None:
        """The model's price, or a stand-in for it."""
        return self.config.prices.likely(self.labels.upstream, self.labels.request_model, self.labels.at_ms)
