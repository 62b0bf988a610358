"""Book the usage of a job once, however often and in whichever form clients fetch it."""

import asyncio
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence

from proxy.config import Config
from proxy.spend.accounting import Accounting
from proxy.spend.labels import Labels
from proxy.spend.rows import Result, SentPrompt, build_row, extra_row, job_key, labels_of, usage_of
from proxy.store import Store
from proxy.store.gateway import StoreGateway
from proxy.store.records import CallRecord
from proxy.text.lines import label
from proxy.wire.jobs import Job
from proxy.wire.reply import Usage

_NOTHING = Usage(requests=0)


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
            new = dataclasses.replace(work, usage=more, job=job.id, cost_nanos=cost_nanos)
            yield extra_row(first, row_id, new, fetch.at_ms)


def _stored(store: Store, key: str) -> list[CallRecord]:
    with store.read() as reader:
        return reader.calls_of_job(key)
