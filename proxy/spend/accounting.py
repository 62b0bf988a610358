"""Record finished calls: in the ledger, the budgets, the metrics and the log."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence

import structlog
from msgspec.structs import replace

from proxy.bounded import Memory
from proxy.config import Config
from proxy.spend.budgets import Budgets, Reservation
from proxy.spend.costs import priced
from proxy.spend.events import Events
from proxy.spend.metrics import Metrics
from proxy.spend.money import usd
from proxy.spend.rows import extra_row
from proxy.spend.stops import Stops
from proxy.spend.unpriced import no_price_notice
from proxy.spend.write_queue import WriteQueue
from proxy.store.gateway import StoreGateway
from proxy.store.records import CallRecord, Record
from proxy.upstream.client import UpstreamClient
from proxy.upstream.failures import Failure
from proxy.upstream.prices import Prices
from proxy.upstream.routing import base_urls
from proxy.wire.reply import Reply

Clock = Callable[[], float]
_PUBLISH_EVERY_SECONDS = 0.02
_PRICES_POLL_SECONDS = 0.2


class Accounting:
    """The long-lived parts that keep the books, and the one way for a row to reach them all."""

    def __init__(
        self,
        config: Config,
        gateway: StoreGateway,
        client: UpstreamClient,
        clock: Clock,
        memory: Memory,
        on_recorded: Callable[[CallRecord], None] | None = None,
    ) -> None:
        self.queue = WriteQueue(config.settings, gateway, config.prices)
        self.events = Events(self.queue, client, config.settings.webhook_url, memory)
        self.budgets = Budgets(gateway, self.queue, self.events, self.now_ms)
        self.stops = Stops(gateway)
        self.metrics = Metrics(base_urls(config.settings))
        self.stored = asyncio.Event()
        """Set whenever this process has written to the ledger. Whoever waits for it clears it."""
        self.queue.on_stored = self._on_stored
        self._clock, self._on_recorded = clock, on_recorded
        self._log = structlog.get_logger().bind()  # bound once, since every call writes a line
        self._unpublished: list[tuple[CallRecord, Prices]] = []

    def now_ms(self) -> int:
        return int(self._clock() * 1000)

    def reconfigure(self, config: Config) -> None:
        self.events.webhook_url = config.settings.webhook_url
        self.metrics.name_providers(base_urls(config.settings))

    async def run(self) -> None:
        """Keep the database, the metrics and the stops up to date, until cancelled."""
        await asyncio.gather(self.queue.keep_writing(), self._keep_tallying(), self.stops.keep_watching())

    def record(self, row: CallRecord, prices: Prices, reservation: Reservation | None = None) -> CallRecord:
        """Price a row and book it. It is on disk when this returns; the log and metrics follow."""
        row = priced(row, prices)
        if reservation and row.cost_source == "unknown" and row.usage_source == "none":
            row = replace(row, stand_in_nanos=reservation.nanos)  # else such work would never fill a cap
        self.queue.append(row)
        if reservation:
            self.budgets.settle(reservation, row.budget_nanos)
        if not self._unpublished:
            asyncio.get_running_loop().call_later(_PUBLISH_EVERY_SECONDS, self.publish)
        self._unpublished.append((row, prices))
        if self._on_recorded:
            self._on_recorded(row)
        return row

    def record_extras(
        self, call: CallRecord, reply: Reply, prices: Prices, reservation: Reservation | None
    ) -> None:
        """Book what other models did for a call, against the same budgets."""
        spent = reservation and dataclasses.replace(reservation, nanos=0)
        for number, work in enumerate(reply.extras, 1):
            self.record(extra_row(call, f"{call.id}-{number}", work, call.at_ms), prices, spent)

    def publish(self) -> None:
        """Log and count the latest calls. Done together, that takes a fraction of the time."""
        latest, self._unpublished = self._unpublished, []
        for row, prices in latest:
            self._count(row, prices)
            self._log_call(row)

    async def close(self) -> None:
        self.publish()
        await self.queue.close()

    def _on_stored(self, records: Sequence[Record]) -> None:
        self.events.announce(records)
        self.stored.set()

    async def _keep_tallying(self) -> None:
        # A scrape reaches one worker, and must find the others' figures up to date.
        while True:
            await asyncio.sleep(1)
            self.metrics.tally()

    def _count(self, row: CallRecord, prices: Prices) -> None:
        if row.cost_source == "pending":
            if not prices.catalogue.loaded:
                asyncio.get_running_loop().call_later(_PRICES_POLL_SECONDS, self._count, row, prices)
                return
            row = priced(row, prices)
        self.metrics.count_call(row)
        model, stand_in = row.request_model or row.response_model, row.stand_in_model
        if model and row.cost_nanos is None and row.usage_source != "none":
            self.events.warn_once(no_price_notice(model, stand_in), model=model, stand_in=stand_in)

    def _log_call(self, row: CallRecord) -> None:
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
