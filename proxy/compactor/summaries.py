"""Summaries: written in the background, once for each history across all processes.

There are two ways to ask. One adds an instruction to the prompt that was just sent, so that nearly all of it
is read from the cache. The other sends any model a flattened, clipped transcript, in pieces if need be.
"""

import asyncio
import dataclasses
import os
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field

import structlog
from msgspec.structs import replace

from proxy.call import Call
from proxy.compaction import (
    Origin,
    Prefix,
    SummaryRecord,
    SummaryTask,
    Written,
    begins_with,
    end_of,
    instruction,
    origin_in,
    prefix_of,
    record_id,
    result_hashes,
    why_no_summary,
    with_origin,
    without_own_marks,
)
from proxy.compactor.asking import ModelClient, TranscriptQuestion
from proxy.compactor.endpoints import destination_for
from proxy.compactor.own_calls import Completion, Model
from proxy.compactor.repository import CheckpointRepository
from proxy.compactor.sizing import HEAD_START_SECONDS
from proxy.faults import contained
from proxy.history.message import Role
from proxy.history.tokens import Count
from proxy.store import Store
from proxy.store.gateway import StoreGateway
from proxy.store.records import JobLease
from proxy.text import label
from proxy.upstream.failures import Failure
from proxy.wire import SUMMARIZER_WIRE
from proxy.wire.request import Request

_LEASE_SECONDS = 4.0  # a dead process holds nobody up for longer
_POLL_SECONDS = 0.05
_LONGEST_REST = 8  # times the setting
log = structlog.get_logger()


class Summarizer:
    """Writes a summary task's text."""

    def __init__(self, models: ModelClient, count: Count) -> None:
        self._models, self._count = models, count

    async def write(self, call: Call, task: SummaryTask) -> Completion:
        """Ask for the summary. A useless reply, or a refusal of the request's form, gets one more try."""
        history, asked = call.request.history, instruction(call.settings, task.summary_tokens)
        model = self._model(call, history.tokens(task.earlier.end, task.end))
        await self._models.discover_window(model)
        opening, *turns = await asyncio.to_thread(history.turns)
        turns = [turn for turn in turns if task.earlier.end <= turn.start < task.end]

        def transcript(model: Model) -> Awaitable[TranscriptQuestion]:
            return asyncio.to_thread(self._models.transcript, model, opening, turns, asked, task.earlier.text)

        written = await transcript(model)
        if cached := self._cached_is_better(call, task, model, asked, written.tokens):
            completion = await self._from_cache(task, model, asked)
        else:
            completion = await self._from_transcript(model, written)
        refused_form = cached and completion.failure in (Failure.VALIDATION, Failure.SERVICE)
        if refused_form or completion.failure is Failure.OVERFLOW or completion.rejection:
            # The client's reasoning effort may be what used up the reply.
            model = model.untuned() if completion.rejection else model
            completion = await self._from_transcript(model, await transcript(model))
        return completion

    async def shares_one_slot(self, call: Call) -> bool:
        """Whether a summary would keep the client's server from answering anyone else."""
        model = self._model(call)
        same_server = model.target.upstream.base_url == call.target.upstream.base_url
        return same_server and await self._models.has_one_slot(model)

    def _model(self, call: Call, covered_tokens: int = 0) -> Model:
        name = _summarizer_name(call)
        target, like = destination_for(call, name)
        plan = call.labels.subscription if target.upstream == call.target.upstream and like else ""
        labels = replace(call.labels, purpose="summary", request_model=label(name), subscription=plan)

        def validate(text: str, body: bytes, tokens: int, earlier: str) -> str:
            # A transcript is already clipped, so it stands for more than its own size.
            return why_no_summary(
                text, body, min(max(tokens, covered_tokens), 2 * tokens), earlier, self._count
            )

        same_server = target.upstream.base_url == call.target.upstream.base_url
        wire, ratio = (call.request.wire, call.sizes.ratio) if same_server else (SUMMARIZER_WIRE, 1.0)
        return Model(name, target, wire, call.config, labels, ratio, like, without_own_marks, validate)

    def _cached_is_better(
        self, call: Call, task: SummaryTask, model: Model, asked: str, transcript_tokens: int
    ) -> bool:
        view, request, end = task.view, call.request, _prompt_end(task)
        if (
            model.labels.request_model != call.labels.request_model
            or model.target.upstream != call.target.upstream
            or not call.cache.warm
            or call.cache.other_model
            or end < view.end
            or (end == view.end and not isinstance(view.pieces(view.end)[-1], Written))
            or not task.is_in_view
            or not request.wire.can_answer_freely(request)
            or not view.can_be_summarized(end)
        ):
            return False
        tokens = call.sizes.scaled(view.tokens(end) + self._count(asked))
        limit = self._models.limits(model).input_tokens
        if limit and tokens > 0.98 * limit:
            return False
        price = call.config.prices.likely(call.labels.upstream, model.name, call.labels.at_ms)
        if price is None:
            return True  # a local server: its cache saves time
        rates = price.rates(tokens)
        cached_tokens = int(tokens * call.cache.cached_share)
        cost = cached_tokens * rates.cache_read + (tokens - cached_tokens) * rates.input
        return cost <= call.sizes.scaled(transcript_tokens) * rates.input

    async def _from_cache(self, task: SummaryTask, model: Model, asked: str) -> Completion:
        request = task.view.request
        changes = request.wire.reply_limit_changes(request, self._models.limits(model).reply_tokens)
        body = task.view.body_with_instruction(_prompt_end(task), asked, changes)
        return await self._models.ask(model, body, task.view.tokens(_prompt_end(task)), task.earlier.text)

    async def _from_transcript(self, model: Model, transcript: TranscriptQuestion) -> Completion:
        completion = await self._models.ask_in_pieces(model, transcript)
        if not (completion.ok and transcript.left_out):
            return completion
        note = (
            f"Turns {transcript.left_out[0]} to {transcript.left_out[-1]} were too many to be read for this."
        )
        return dataclasses.replace(completion, text=f"{note}\n{completion.text}")


def _prompt_end(task: SummaryTask) -> int:
    """Where the prompt ends that the instruction follows. Some formats let no user speak after the system."""
    request, end = task.view.request, task.end
    if request.wire.system_follows_user:
        while end > task.view.end and request.history.entries[end - 1].role is Role.SYSTEM:
            end -= 1
    return end


def _summarizer_name(call: Call) -> str:
    """The model that the settings name, or the call's. A visit to a dearer one leaves it to the usual."""
    chosen, usual = call.settings.summarizer, call.cache.other_model
    if chosen.lower() != "same":
        return chosen
    usual_price = usual and call.config.prices.likely(call.labels.upstream, usual, call.labels.at_ms)
    is_dearer = usual_price and call.price and call.price.base.input > usual_price.base.input
    return usual if is_dearer else call.model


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
