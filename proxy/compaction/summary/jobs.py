"""Summaries are written in the background: once for each history, across all processes."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass, field

import structlog

from proxy.bounded import BoundedCache
from proxy.compaction.call import Call
from proxy.compaction.checkpoint.prefixes import begins_with, end_of, prefix_of, record_id, result_hashes
from proxy.compaction.checkpoint.repository import CheckpointRepository
from proxy.compaction.summary.summarizer import Summarizer, SummaryTask
from proxy.faults import contained
from proxy.history.history import History
from proxy.settings import Settings
from proxy.sizing.sizer import HEAD_START_SECONDS
from proxy.store import Store, StoreUnavailable
from proxy.store.gateway import StoreGateway
from proxy.store.records import JobLease, Prefix, SummaryRecord

TASK_NAME = "summary-job"
_LEASE_SECONDS = 4.0  # a dead process holds nobody up for longer
_POLL_SECONDS = 0.05
_LONGEST_REST = 8  # times the setting
log = structlog.get_logger()


@dataclass(slots=True)
class _Health:
    failures: int = 0
    rest_until: float = 0


@dataclass(slots=True, eq=False)
class Job:
    prefix: Prefix
    worth_waiting: bool
    """False once a call has waited for it in vain, or when the last one failed."""
    task: asyncio.Task[None] = field(init=False)


class Jobs:
    def __init__(
        self, settings: Settings, gateway: StoreGateway, shelf: CheckpointRepository, summarizer: Summarizer
    ) -> None:
        self._settings, self._gateway, self._shelf, self._summarizer = settings, gateway, shelf, summarizer
        self._running: dict[str, list[Job]] = {}
        self._health: BoundedCache[tuple[str, str, str], _Health] = BoundedCache(2**22)

    def running_for(self, history: History) -> Job | None:
        jobs = self._running.get(history.key(history.root_end), ())
        return next((job for job in jobs if begins_with(history, job.prefix)), None)

    def resting(self, call: Call) -> bool:
        return time.monotonic() < self._health_of(call).rest_until

    def start(self, order: SummaryTask, *, urgent: bool) -> Job:
        job = Job(prefix_of(order.call.request.history, order.end), not self._health_of(order.call).failures)
        job.task = asyncio.create_task(self._run(job, order, urgent), name=TASK_NAME)
        self._running.setdefault(job.prefix.root, []).append(job)
        return job

    async def wait(self, job: Job, seconds: float) -> None:
        """The job outlives a caller that gives up."""
        if job.worth_waiting:
            await asyncio.wait([job.task], timeout=seconds)
            job.worth_waiting = job.task.done()

    async def close(self, grace_seconds: float) -> None:
        if tasks := [job.task for jobs in self._running.values() for job in jobs]:
            await asyncio.wait(tasks, timeout=grace_seconds)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _health_of(self, call: Call) -> _Health:
        # By caller too: one user's bad key must not stop everyone's summaries.
        key = (call.row.upstream, call.row.request_model, call.row.caller)
        if (health := self._health.get(key)) is None:
            self._health.put(key, health := _Health())
        return health

    async def _run(self, job: Job, order: SummaryTask, urgent: bool) -> None:
        lease_id = os.urandom(12).hex()
        try:
            await asyncio.sleep(0 if urgent else HEAD_START_SECONDS)
            with contained("a summary") as attempt:
                if await self._claim(lease_id, job.prefix, order):
                    await self._write_under_lease(lease_id, job.prefix, order)
            if attempt.failed:
                self._rest(order.call, "a fault in Pleat")
        finally:
            self._running[job.prefix.root].remove(job)
            if not self._running[job.prefix.root]:
                del self._running[job.prefix.root]
            with contextlib.suppress(StoreUnavailable):
                await self._gateway.write(lambda store: store.release_job(lease_id))

    async def _claim(self, lease_id: str, prefix: Prefix, order: SummaryTask) -> bool:
        """Wait until no other process is summarizing this history. False if one has done the work."""
        history = order.call.request.history

        def claim(store: Store) -> bool:
            lease = JobLease(lease_id, prefix, _in_ms(_LEASE_SECONDS))
            return store.claim_job(lease, _in_ms(0), lambda other: begins_with(history, other.prefix))

        with contextlib.suppress(StoreUnavailable):
            while not await self._gateway.write(claim):  # noqa: ASYNC110 (the holder is another process)
                await asyncio.sleep(_POLL_SECONDS)
        found = await self._shelf.find(history, history.root_end, order.call.window_tokens)
        ends = [end_of(history, found.summary.prefix)] if found.summary else []
        ends += [history.leading + found.checkpoint.layout.summary_end] if found.checkpoint else []
        return max(ends, default=0) <= order.earlier_end

    async def _write_under_lease(self, lease_id: str, prefix: Prefix, order: SummaryTask) -> None:
        renewing = asyncio.create_task(self._keep_renewing(lease_id))
        try:
            answer = await self._summarizer.write(order)
        finally:
            renewing.cancel()
        if answer.over_budget:
            return  # no fault of the summarizer's, and other conversations may have money left
        if not answer.ok:
            self._rest(order.call, answer.problem)
            return
        self._health_of(order.call).failures = 0
        row, hashes = order.call.row, result_hashes(order.call.request.history, order.end)
        await self._shelf.add_summary(
            SummaryRecord(
                id=record_id(prefix, hashes),
                at_ms=row.at_ms,
                conversation=row.conversation,
                prefix=prefix,
                result_hashes=hashes,
                text=answer.text,
            )
        )

    async def _keep_renewing(self, lease_id: str) -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 4)
            with contextlib.suppress(StoreUnavailable):
                await self._gateway.write(lambda store: store.renew_job(lease_id, _in_ms(_LEASE_SECONDS)))

    def _rest(self, call: Call, problem: str) -> None:
        health = self._health_of(call)
        seconds = self._settings.summarizer_rest_seconds * min(_LONGEST_REST, 2**health.failures)
        health.failures, health.rest_until = health.failures + 1, time.monotonic() + seconds
        log.warning(
            "no summary; compaction goes on with the digest while the summarizer rests",
            conversation=call.row.conversation,
            cause=problem,
            rest_seconds=seconds,
        )


def _in_ms(seconds: float) -> int:
    return int((time.time() + seconds) * 1000)
