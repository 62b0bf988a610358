"""Summaries are written in the background: once for each history, across all processes."""

import asyncio
import os
import time
from dataclasses import dataclass, field

import structlog

from proxy.call import Call
from proxy.compaction import (
    Origin,
    Prefix,
    SummaryRecord,
    SummaryTask,
    begins_with,
    end_of,
    origin_in,
    prefix_of,
    record_id,
    result_hashes,
    with_origin,
)
from proxy.compactor.repository import CheckpointRepository
from proxy.compactor.summarizer import Summarizer
from proxy.faults import contained
from proxy.sizing import HEAD_START_SECONDS
from proxy.store import Store
from proxy.store.gateway import StoreGateway
from proxy.store.records import JobLease
from proxy.wire.request import Request

_LEASE_SECONDS = 4.0  # a dead process holds nobody up for longer
_POLL_SECONDS = 0.05
_LONGEST_REST = 8  # times the setting
log = structlog.get_logger()


@dataclass(slots=True, eq=False)
class SummaryJob:
    """A summary that this process is writing, or waiting for another process to write."""

    prefix: Prefix
    origin: Origin
    worth_waiting: bool
    """False once a call has waited for it in vain, or when the last one failed."""
    holds_only_slot: bool
    waiting_calls: int = 0
    future: asyncio.Task[None] = field(init=False)


class SummaryJobs:
    """Runs summary tasks in the background, and rests a summarizer that keeps failing."""

    def __init__(
        self, gateway: StoreGateway, checkpoints: CheckpointRepository, summarizer: Summarizer
    ) -> None:
        self._gateway, self._checkpoints, self._summarizer = gateway, checkpoints, summarizer
        self._running: dict[str, list[SummaryJob]] = {}

    @property
    def futures(self) -> list[asyncio.Task[None]]:
        return [job.future for jobs in self._running.values() for job in jobs]

    def running_for(self, request: Request) -> SummaryJob | None:
        jobs = self._running.get(request.history.root, ())
        return next((job for job in jobs if _is_for(request, job.prefix, job.origin)), None)

    def resting(self, call: Call) -> bool:
        return time.monotonic() < call.facts.summaries_rest_until

    async def start(self, call: Call, task: SummaryTask, *, urgent: bool) -> SummaryJob | None:
        """Begin a summary. None if it is not urgent, and would take a server's only slot from the agent."""
        request, one_slot = call.request, await self._summarizer.shares_one_slot(call)
        if (job := self.running_for(request)) or (one_slot and not urgent):
            return job
        # With one slot, a summary that nobody waits for is never finished.
        worth_waiting = one_slot or not call.facts.summary_failures
        job = SummaryJob(prefix_of(request.history, task.end), task.origin, worth_waiting, one_slot)
        job.future = asyncio.create_task(self._run(job, call, task, urgent))
        self._running.setdefault(job.prefix.root, []).append(job)
        return job

    async def wait(self, call: Call, job: SummaryJob, seconds: float) -> bool:
        """Wait up to `seconds` for a job, and say whether it is over. It goes on, unless it is in the way."""
        if job.worth_waiting:
            job.waiting_calls += 1
            try:
                await asyncio.wait([job.future], timeout=seconds)
            finally:
                job.waiting_calls -= 1
            job.worth_waiting = job.future.done()
            if job.holds_only_slot and not job.waiting_calls and job.future.cancel():
                self._rest(call, "the server answers one call at a time, and the agent needed it")
        return job.future.done()

    async def close(self, grace_seconds: float) -> None:
        if futures := self.futures:
            try:
                await asyncio.wait(futures, timeout=grace_seconds)
            finally:
                for future in futures:
                    future.cancel()
                await asyncio.wait(futures)

    async def _run(self, job: SummaryJob, call: Call, task: SummaryTask, urgent: bool) -> None:
        lease_id = with_origin(os.urandom(12).hex(), job.origin)
        try:
            await asyncio.sleep(0 if urgent else HEAD_START_SECONDS)
            with contained("a summary"):
                if await self._claim(lease_id, job.prefix, call, task):
                    await self._write_under_lease(lease_id, job, call, task)
                return
            self._rest(call, "a fault in Pleat")
        finally:
            self._running[job.prefix.root].remove(job)
            if not self._running[job.prefix.root]:
                del self._running[job.prefix.root]
            await self._gateway.write(lambda store: store.release_job(lease_id))

    async def _claim(self, lease_id: str, prefix: Prefix, call: Call, task: SummaryTask) -> bool:
        """Wait until no other process is summarizing this history. False if one has done the work."""
        request, history = call.request, call.request.history

        def blocks(other: JobLease) -> bool:
            return _is_for(request, other.prefix, origin_in(other.id))

        def claim(store: Store) -> bool:
            lease = JobLease(lease_id, prefix, _in_ms(_LEASE_SECONDS))
            return store.claim_job(lease, _in_ms(0), blocks)

        while await self._gateway.write(claim) is False:  # noqa: ASYNC110 (the holder is another process)
            await asyncio.sleep(_POLL_SECONDS)
        match = await self._checkpoints.find(call)
        ends = [end_of(history, match.summary.prefix)] if match.summary else []
        if match.checkpoint and match.checkpoint.record.summary:
            ends.append(history.leading + match.checkpoint.layout.summary_end)
        return max(ends, default=0) <= max(task.earlier.end, history.leading)

    async def _write_under_lease(self, lease_id: str, job: SummaryJob, call: Call, task: SummaryTask) -> None:
        prefix = job.prefix
        renewing = asyncio.create_task(self._keep_renewing(lease_id))
        try:
            completion = await self._summarizer.write(call, task)
        finally:
            renewing.cancel()
        if completion.over_budget:
            return  # no fault of the summarizer's, and other conversations may have money left
        if not completion.ok:
            self._rest(call, completion.problem)
            return
        call.facts.summary_failures = 0
        labels, hashes = call.labels, result_hashes(call.request.history, task.end)
        await self._checkpoints.add_summary(
            SummaryRecord(
                id=with_origin(record_id(prefix, hashes), job.origin),
                at_ms=labels.at_ms,
                conversation=labels.conversation,
                prefix=prefix,
                result_hashes=hashes,
                text=completion.text,
            )
        )

    async def _keep_renewing(self, lease_id: str) -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 4)
            await self._gateway.write(lambda store: store.renew_job(lease_id, _in_ms(_LEASE_SECONDS)))

    def _rest(self, call: Call, problem: str) -> None:
        facts = call.facts  # by caller: one user's bad key must not stop everyone's summaries
        seconds = call.settings.summarizer_rest_seconds * min(_LONGEST_REST, 2**facts.summary_failures)
        facts.summary_failures += 1
        facts.summaries_rest_until = time.monotonic() + seconds
        log.warning(
            "no summary; compaction goes on with the digest while the summarizer rests",
            conversation=call.labels.conversation,
            cause=problem,
            rest_seconds=seconds,
        )


def _is_for(request: Request, prefix: Prefix, origin: Origin | None) -> bool:
    """Whether a summary that is being written can serve this request."""
    return begins_with(request.history, prefix) and (origin is None or origin.may_serve(request))


def _in_ms(seconds: float) -> int:
    return int((time.time() + seconds) * 1000)
