"""One snapshot of the settings, with what follows from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from proxy.settings import ModelSettings, Settings
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.prices import Prices
from proxy.upstream.routing import Router


@dataclass(frozen=True)
class Config:
    """The settings, and the routes and prices that they give. A call takes one and keeps it to its end."""

    settings: Settings
    router: Router
    prices: Prices
    for_model: Callable[[str, str], ModelSettings]
    """`Settings.for_model`, cached."""

    @classmethod
    def of(cls, settings: Settings, catalogue: Catalogue, environ: Mapping[str, str]) -> "Config":
        """Derive it from the settings. Raises UserError for a key variable that is not set."""
        for_model = lru_cache(maxsize=1024)(settings.for_model)
        return cls(settings, Router(settings, environ), Prices(settings, catalogue), for_model)

    @cached_property
    def without_own_calls(self) -> "Config":
        """For a client on whose credential Pleat must start no call. Only a separate summarizer is kept."""
        chosen = self.settings.summarizer
        if self.router.summarizer or (chosen.lower() != "same" and self.router.serving(chosen)):
            return self
        return replace(self, settings=self.settings.model_copy(update={"summarizer": "none"}))

    def only_monitors(self, model: str, upstream_name: str) -> bool:
        """Whether the model's threshold is `off`."""
        threshold = self.for_model(model, upstream_name).threshold
        return bool(threshold and threshold.is_off)
