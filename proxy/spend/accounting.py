"""Everything that hears of a finished call: the ledger, the budgets, the metrics and the log."""

import asyncio
from collections.abc import Callable

import structlog

from proxy.settings import Settings
from proxy.spend.budgets import Budgets, Reservation
from proxy.spend.events import Events
from proxy.spend.metrics import Metrics
from proxy.spend.money import usd
from proxy.spend.prices import Prices
from proxy.spend.write_queue import WriteQueue
from proxy.store.gateway import StoreGateway
from proxy.store.records import CallRecord
from proxy.upstream.client import UpstreamClient
from proxy.upstream.failures import Failure
from proxy.upstream.routing import base_urls

Clock = Callable[[], float]
_TELL_EVERY_SECONDS = 0.02


class Accounting:
    def __init__(
        self, settings: Settings, gateway: StoreGateway, prices: Prices, client: UpstreamClient, clock: Clock
    ):
        self.prices, self._clock = prices, clock
        self.ledger = WriteQueue(settings, gateway, prices)
        self.events = Events(self.ledger, client, settings.webhook_url)
        self.budgets = Budgets(settings, gateway, self.ledger, prices, self.events)
        self.metrics = Metrics(base_urls(settings))
        self._log = structlog.get_logger().bind()  # bound once, since every call writes a line
        self._untold: list[CallRecord] = []
        self.ledger.on_stored = self.events.announce

    def now_ms(self) -> int:
        return int(self._clock() * 1000)

    async def keep_up(self) -> None:
        await asyncio.gather(self.ledger.keep_writing(), self._keep_tallying())

    async def _keep_tallying(self) -> None:
        """A scrape reaches one worker, and must find the others' figures up to date."""
        while True:
            await asyncio.sleep(1)
            self.metrics.tally()

    def record(self, row: CallRecord, reservation: Reservation | None = None) -> None:
        """The row is on disk when this returns. What can wait happens after the caller has gone on."""
        self.ledger.book(row)
        if reservation:
            self.budgets.settle(reservation, row)
        if not self._untold:
            asyncio.get_running_loop().call_later(_TELL_EVERY_SECONDS, self.tell)
        self._untold.append(row)

    def tell(self) -> None:
        """Log and count the latest calls. Done together, that takes a fraction of the time."""
        rows, self._untold = self._untold, []
        for row in rows:
            self._tell(row)

    async def close(self) -> None:
        self.tell()
        await self.ledger.close()

    def _tell(self, row: CallRecord) -> None:
        if row.cost_source == "pending":
            asyncio.get_running_loop().call_later(0.2, self._count_when_priced, row)
        else:
            self.metrics.count_call(row)
        line = {
            "id": row.id,
            "purpose": row.purpose,
            "conversation": row.conversation,
            "model": row.request_model or row.response_model,
            "status": row.status,
            "outcome": row.outcome,
            "ms": row.latency_ms,
            "input": row.input_tokens,
            "cached": row.cache_read_tokens,
            "output": row.output_tokens,
            "usd": row.cost_source if row.cost_nanos is None else f"{usd(row.cost_nanos):.6f}",
        }
        if row.tokens_original != row.tokens_forwarded:
            line["original"] = row.tokens_original
        if row.compaction:
            line["compaction"] = row.compaction
        if row.error_class and row.error_class in list(Failure):
            self._log.warning("call", **line, error=row.error_class, advice=Failure(row.error_class).advice)
        else:
            self._log.info("call", **line)

    def _count_when_priced(self, row: CallRecord) -> None:
        if self.prices.catalogue.loaded:
            self.ledger.price(row)
            self.metrics.count_call(row)
        else:
            asyncio.get_running_loop().call_later(0.2, self._count_when_priced, row)
