"""Record finished calls: in the ledger, the budgets, the metrics and the log."""

import asyncio
import dataclasses
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import structlog
from msgspec.structs import replace

from proxy.bounded import Memory
from proxy.config import Config
from proxy.ledger.budgets import Budgets, Reservation
from proxy.ledger.costs import no_price_notice, priced
from proxy.ledger.events import Events
from proxy.ledger.metrics import Metrics
from proxy.ledger.money import usd
from proxy.ledger.rows import Labels, Result, SentPrompt, build_row, extra_row, job_key, labels_of, usage_of
from proxy.ledger.stops import Stops
from proxy.ledger.write_queue import WriteQueue
from proxy.store import Store
from proxy.store.gateway import StoreGateway
from proxy.store.records import CallRecord, QuotaRecord, Record
from proxy.text import label
from proxy.upstream.client import UpstreamClient
from proxy.upstream.failures import Failure
from proxy.upstream.prices import Prices
from proxy.upstream.routing import base_urls
from proxy.wire.logins import read_quotas
from proxy.wire.other_routes import Job
from proxy.wire.reply import Reply, Usage

if TYPE_CHECKING:
    from proxy.ledger.spans import Spans

Clock = Callable[[], float]
_PUBLISH_EVERY_SECONDS = 0.02
_PRICES_POLL_SECONDS = 0.2

_TRACING_VARIABLES = (
    "OTEL_TRACES_EXPORTER",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
)
_NOTHING = Usage(requests=0)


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
        self.events = Events(self.queue, client, config.settings, memory)
        self.budgets = Budgets(gateway, self.queue, self.events, self.now_ms)
        self.stops = Stops(gateway, self.events, self.now_ms)
        self.metrics = Metrics(base_urls(config.settings))
        self.stored = asyncio.Event()
        """Set whenever this process has written to the ledger. Whoever waits for it clears it."""
        self.queue.on_stored = self._on_stored
        self._clock, self._on_recorded = clock, on_recorded
        self._log = structlog.get_logger().bind()  # bound once, since every call writes a line
        self._unpublished: list[tuple[CallRecord, Prices, str, int]] = []
        self._spans = _spans_if_wanted()

    def now_ms(self) -> int:
        return int(self._clock() * 1000)

    def reconfigure(self, config: Config) -> None:
        self.events.settings = config.settings
        self.metrics.name_providers(base_urls(config.settings))

    async def run(self) -> None:
        """Keep the database, the metrics and the stops up to date, until cancelled."""
        await asyncio.gather(self.queue.keep_writing(), self._keep_tallying(), self.stops.keep_watching())

    def record(
        self, row: CallRecord, prices: Prices, reservation: Reservation | None = None, traceparent: str = ""
    ) -> CallRecord:
        """Price a row and book it. It is in the journal on return; the log and metrics follow."""
        row = priced(row, prices)
        if reservation and row.cost_source == "unknown" and row.usage_source == "none":
            row = replace(row, stand_in_nanos=reservation.nanos)  # else such work would never fill a cap
        self.queue.append(row)
        if reservation:
            self.budgets.settle(reservation, row.budget_nanos)
        if not self._unpublished:
            asyncio.get_running_loop().call_later(_PUBLISH_EVERY_SECONDS, self.publish)
        self._unpublished.append((row, prices, traceparent, time.time_ns()))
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
        for row, prices, traceparent, ended_ns in latest:
            self._count(row, prices)
            self._log_call(row)
            if self._spans and row.purpose != "extra":
                self._spans.add(row, traceparent, ended_ns, *self.metrics.operation_and_provider(row))

    async def close(self) -> None:
        self.publish()
        await self.queue.close()
        if self._spans:
            await asyncio.to_thread(self._spans.close)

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


def _spans_if_wanted() -> "Spans | None":
    if not any(map(os.environ.get, _TRACING_VARIABLES)) or os.environ.get(_TRACING_VARIABLES[0]) == "none":
        return None
    try:
        from proxy.ledger.spans import Spans

        return Spans()
    except (ImportError, LookupError, ValueError) as fault:
        advice = "install pleat-proxy[otel] and any other exporter, and check the OTEL_ variables"
        structlog.get_logger().warning(f"no spans are exported; {advice}", cause=repr(fault))
        return None


def note_quotas(queue: WriteQueue, caller: str, headers: Mapping[str, str], now_ms: int) -> None:
    """Queue a record for each window in a reply's headers. Most replies have none."""
    for plan, window_minutes, used_share, resets_at_ms in read_quotas(headers):
        queue.append_soon(
            QuotaRecord(caller, plan, window_minutes, round(used_share * 10**6), resets_at_ms, now_ms)
        )


class JobBooks:
    """Compares what jobs have used with their rows, and books the difference."""

    def __init__(self, accounting: Accounting, gateway: StoreGateway) -> None:
        self._accounting, self._gateway = accounting, gateway
        self._one_at_a_time = asyncio.Lock()

    async def book(self, config: Config, fetch: Labels, jobs: Sequence[Job]) -> None:
        """Book what is new. `fetch` labels the jobs whose first call has no row."""
        accounting = self._accounting
        async with self._one_at_a_time:
            await accounting.queue.flush()
            if not config.prices.catalogue.loaded:
                await asyncio.to_thread(config.prices.catalogue.load)
            for job in jobs:
                for row in unbooked_rows(job, await self._rows_of(job), fetch):
                    watching = await accounting.budgets.watching(config.settings, labels_of(row))
                    accounting.record(row, config.prices, watching)
            await accounting.queue.flush()

    async def _rows_of(self, job: Job) -> list[CallRecord]:
        key, former_key = job_key(job.id), job_key(job.former_id)
        if await self._gateway.read(lambda store: _stored(store, former_key)):
            await self._gateway.write(lambda store: store.rename_job(former_key, key))
        # With the database away a job looks new. If it is not, its row's id is taken, and it is dropped.
        return await self._gateway.read(lambda store: _stored(store, key)) or []


def unbooked_rows(job: Job, booked: Sequence[CallRecord], fetch: Labels) -> Iterator[CallRecord]:
    """Rows for the usage that the job's rows lack, under the labels of the call that began it."""
    if job.listed and not booked:
        return
    first = booked[0] if booked else build_row(fetch, SentPrompt(), Result("ok"))
    used = [row for row in booked if row.usage_source != "none"]
    # A batch and its results may spell one model in two ways.
    one_model = len(job.work) == 1 and len({row.response_model for row in used}) <= 1
    for number, work in enumerate(job.work):
        own = [row for row in used if one_model or row.response_model == label(work.model)]
        before = sum(map(usage_of, own), _NOTHING)
        more = (work.usage or _NOTHING).beyond(before)
        if dataclasses.replace(more, requests=0) != _NOTHING:
            # Processes that find the same difference give it the same id, so that it is stored once.
            row_id = hashlib.sha256(repr((job.id, number, before)).encode()).hexdigest()[:25]
            cost_nanos = None if own else work.cost_nanos
            tier = first.service_tier if first.service_tier.startswith("background") else work.service_tier
            new = dataclasses.replace(work, usage=more, job=job.id, cost_nanos=cost_nanos, service_tier=tier)
            yield extra_row(first, row_id, new, fetch.at_ms)


def _stored(store: Store, key: str) -> list[CallRecord]:
    with store.read() as reader:
        return reader.calls_of_job(key)
