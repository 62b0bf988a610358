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
        upstreams = self._settings.upstreams.items()
        name = next((name for name, table in upstreams if any(matches(model, p) for p in table.serves)), "")
        return self._prices.find(name, model, self._at_ms)

    def price(self, model: str) -> Price:
        if price := self.find(model):
            return price
        raise UserError(f"No price is known for {model!r}; name another model, or set one under [models].")

    def cost_nanos(self, received: Received) -> int:
        if received.usage is None:
            return 0
        return self.price(received.model).cost(Usage(**asdict(received.usage))).total_nanos
