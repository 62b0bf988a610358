"""One snapshot of the settings, with what follows from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from proxy.settings import ModelSettings, Settings
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.prices import Prices
from proxy.upstream.routing import Router


@dataclass(frozen=True, slots=True)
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
