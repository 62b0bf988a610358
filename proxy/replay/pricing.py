"""What the simulated provider charges: the prices that Pleat itself would book."""

import time
from contextlib import suppress
from dataclasses import asdict

from proxy.errors import UserError
from proxy.history.counting import Tokenizer, VocabularyMissing
from proxy.settings import Settings
from proxy.settings.model import matches
from proxy.simulator import Received
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.prices import Price, Prices
from proxy.wire.reply import Usage


class SimulatedPricing:
    """The simulator's prices and tokenizer. Making one blocks for a second or two, and downloads nothing."""

    def __init__(self, settings: Settings) -> None:
        catalogue = Catalogue(settings.data_dir)
        catalogue.load()
        self._settings, self._at_ms = settings, int(time.time() * 1000)
        self._prices = Prices(settings, catalogue)
        self.tokenizer = Tokenizer()
        with suppress(VocabularyMissing):
            self.tokenizer.load(settings.data_dir, download=False)

    def find(self, model: str) -> Price | None:
        return self._prices.find(self._upstream_of(model), model, self._at_ms)

    def likely(self, model: str, at_seconds: float, tier: str) -> Price | None:
        """The price at that time, or else that of the model's nearest relative."""
        at_ms = min(int(at_seconds * 1000), self._at_ms)
        return self._prices.likely(self._upstream_of(model), model, at_ms, tier=tier)

    def price(self, model: str) -> Price:
        if price := self.find(model):
            return price
        raise UserError(f"No price is known for {model!r}; name another model, or set one under [models].")

    def cost_nanos(self, received: Received) -> int:
        if received.usage is None:
            return 0
        return self.price(received.model).cost(Usage(**asdict(received.usage))).total_nanos

    def _upstream_of(self, model: str) -> str:
        upstreams = self._settings.upstreams.items()
        return next((name for name, table in upstreams if any(matches(model, p) for p in table.serves)), "")
