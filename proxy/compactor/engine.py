"""Decide what one call forwards: the original, the current checkpoint, or a new one.

The engine is the shell around `proxy.compaction`: it finds what is stored, buys summaries, and stores what
the core plans. Its invariants:

- A checkpoint is stored before it is forwarded. Of calls that race, all forward the one that was stored
  first. In an outage it is only in the journal, and one that can serve no later call is not kept.
- A thread's memory may say that nothing is to be done. Before anything is made or bought, the database is
  asked.
- A call waits for a summary only at a limit, never for money.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeVar

from msgspec.structs import replace

from proxy.bounded import Memory
from proxy.call import Call
from proxy.compaction import (
    AUTO_SHARE,
    FULL_SHARE,
    SUMMARY_TOKENS,
    Case,
    Checkpoint,
    CheckpointRecord,
    Compaction,
    Corpus,
    Found,
    Offer,
    Pressure,
    Summary,
    TokenPrices,
    Urgency,
    View,
    attached,
    compact_for_limit,
    compact_for_money,
    end_of,
    find_missed,
    folded_corpora,
    may_pay,
    pressure_on,
    read_signs,
    renumbered,
    summary_task,
    tokens_of_found,
    within_caps,
    without_old_media,
)
from proxy.compactor.asking import ModelClient
from proxy.compactor.documents import Documents
from proxy.compactor.plan import Plan, may_compact_for_money, prices_for
from proxy.compactor.repository import CheckpointRepository
from proxy.compactor.sizing import HEAD_START_SECONDS
from proxy.compactor.summaries import Summarizer, SummaryJob, SummaryJobs
from proxy.faults import contained
from proxy.history.message import Role
from proxy.history.tokens import Tokenizer
from proxy.ledger.accounting import Accounting
from proxy.store.gateway import StoreGateway
from proxy.text import label
from proxy.threads import Match

_INLINE_BYTES = 2**16  # a smaller turn is read in less time than a thread takes to wake
_JOINED_BYTES = 2**18  # a smaller history is parsed in a few hundredths of a second
_REST_TURNS = 5
"""For each checkpoint in a row that the provider has refused. Until then, only its own limits compact."""
_KEEPS_MISSING = (
    "the client keeps changing earlier messages, so checkpoints are not reused and no summary is bought"
)
_NEEDS_ROOM = "what is unfolded needs the room"
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Situation:
    """A call, with what is stored for its history and what its limits demand."""

    call: Call
    match: Match
    pressure: Pressure
    assumes_summary: bool = False
    """A summary is taken to have read all that can be folded."""

    @classmethod
    def of(cls, call: Call, match: Match) -> "_Situation":
        view = View(call.request, match.checkpoint)
        return cls(call, match, pressure_on(view, call.sizes, call.threshold, call.mode))

    @property
    def view(self) -> View:
        return View(self.call.request, self.match.checkpoint)

    @property
    def settled_end(self) -> int | None:
        length = self.call.thread.settled_length
        return None if length is None else self.call.request.history.leading + length

    @property
    def summary(self) -> Summary:
        """The latest summary that there is."""
        view, ready, history = self.view, self.match.summary, self.call.request.history
        if self.assumes_summary:
            return Summary(end=self.settled_end or history.newest_start, unseen_tokens=SUMMARY_TOKENS)
        if ready:
            return Summary(ready.text, end_of(history, ready.prefix), ready.id)
        if view.checkpoint and (view.checkpoint.record.summary or self.call.simulates_summaries):
            return Summary(view.checkpoint.record.summary, view.summary_end, "", view.layout.unseen_tokens)
        return Summary()

    def unchanged(self, why: str) -> Plan:
        return Plan.unchanged(self.call, self.view, why)


class Engine:
    """Plans calls that have been measured. It lives as long as the process, and holds no settings."""

    def __init__(
        self,
        gateway: StoreGateway,
        accounting: Accounting,
        models: ModelClient,
        tokenizer: Tokenizer,
        memory: Memory,
    ) -> None:
        self._accounting, self._tokenizer = accounting, tokenizer
        self._checkpoints = CheckpointRepository(gateway, accounting.queue, memory)
        self._jobs = SummaryJobs(gateway, self._checkpoints, Summarizer(models, tokenizer.count))
        self._documents = lru_cache(maxsize=1)(Documents)

    async def plan(self, call: Call) -> Plan:
        if why := self._why_left_alone(call) or _why_trivial(call):
            return Plan.unchanged(call, View(call.request), why)
        if call.request.continues_reply:
            return (await self._situation(call)).unchanged("it continues a paused reply")
        match = self._checkpoints.remembered(call)
        now = match and _Situation.of(call, match)
        if not now or now.pressure.urgency or self._prices_if_due(now):
            now = await self._situation(call)
        if reason := now.pressure.warning:
            self._accounting.events.raise_once(
                "threshold_unmet", call.labels.conversation, call.labels, reason=reason
            )
        if _rests_after_refusals(now):
            plan = now.unchanged("the provider refused the last checkpoints")
        elif now.pressure.urgency is Urgency.MUST:
            plan = await self._meet_limit(now)
        else:
            plan = await self._look_ahead(now)
        if _may_unfold(plan):
            with contained("unfolding"):
                return await self._unfolded(plan, now)
        return plan

    async def current_view(self, call: Call) -> View | None:
        """The call with the checkpoint that it has so far. None if it is to be left alone."""
        if self._why_left_alone(call) or _why_trivial(call):
            return None
        match = self._checkpoints.remembered(call) or await self._checkpoints.find(call)
        return View(call.request, match.checkpoint)

    async def would_save_money(self, call: Call, view: View) -> bool:
        """Whether a compaction for money is due. Nothing is stored or bought."""
        offer = await self._offer(_Situation.of(call, Match(view.checkpoint)))
        return bool(offer.record or offer.wants_summary)

    async def preview(self, call: Call) -> View:
        """What would be forwarded, short of a new summary. Nothing is stored or bought."""
        if not self.may_change(call):
            return View(call.request)
        now = await self._situation(call)
        if now.pressure.urgency is Urgency.MUST and (compaction := await self._fold(now)):
            return View(call.request, Checkpoint.of(compaction.record))
        return now.view

    def may_change(self, call: Call) -> bool:
        """Whether a new checkpoint can be made for this call."""
        return not (self._why_left_alone(call) or call.request.continues_reply)

    async def shrink(self, call: Call, refused: View) -> Plan | None:
        """A plan within the limits that a refusal has given the call. None if nothing smaller can go."""
        if not self.may_change(call):
            return None
        now, reason = await self._situation(call), "the provider reported an overflow"
        limit = min(filter(None, (now.pressure.limit_tokens, call.sizes.window_tokens)), default=None)
        pressure = Pressure(Urgency.MUST, reason, limit, media_first=now.pressure.media_first)
        smaller = await self._meet_limit(dataclasses.replace(now, pressure=pressure))
        before, after = Plan.unchanged(call, refused, reason).size, smaller.size
        return (
            smaller
            if any(after.of(limit.kind) < before.of(limit.kind) for limit in call.sizes.implied)
            else None
        )

    async def repair(self, call: Call) -> Plan | None:
        """A plan that keeps no reply as it was sent, for a provider that refuses their form."""
        window = call.sizes.window_tokens
        if not self.may_change(call) or not call.request.history.turn_starts:
            return None
        reason = "the provider refused the reasoning in earlier replies"
        pressure = Pressure(Urgency.MUST, reason, int(AUTO_SHARE * window) if window else None)
        now = _Situation(call, await self._checkpoints.find(call), pressure)
        compaction = await self._in_thread(now, partial(compact_for_limit, reason=reason, repair=True))
        return await self._switch(now, compaction.record) if compaction else None

    async def reject(self, plan: Plan) -> None:
        """See to it that no process uses this plan's checkpoint again."""
        if plan.view.checkpoint:
            await self._checkpoints.add_refusal(plan.call, plan.view.checkpoint.record)

    async def summaries_done(self) -> None:
        """Wait for the summaries that are being written."""
        if futures := self._jobs.futures:
            await asyncio.wait(futures)

    async def close(self, grace_seconds: float) -> None:
        """Give the summaries that are being written this long, and then cancel them."""
        await self._jobs.close(grace_seconds)

    def _why_left_alone(self, call: Call) -> str:
        request, sizes = call.request, call.sizes
        if call.only_monitors:
            return "the threshold is off"
        if call.mode == "off":
            return "x-pleat-compact is off"
        if len(request.history) == request.history.leading:
            return "there is no conversation yet"
        if sizes.window_tokens and sizes.scaled(request.fixed_tokens) >= FULL_SHARE * sizes.window_tokens:
            why = "the system prompt and tools alone do not fit the window"
            self._accounting.events.warn_once(why, conversation=call.labels.conversation)
            return why
        return request.wire.why_left_alone(request)

    async def _situation(self, call: Call) -> _Situation:
        return _Situation.of(call, await self._checkpoints.find(call))

    def _case(self, now: _Situation) -> Case:
        call = now.call
        return Case(
            view=now.view,
            sizes=call.sizes,
            summary=now.summary,
            settings=call.settings,
            count=self._tokenizer.count,
            limit_tokens=now.pressure.limit_tokens,
            settled_end=now.settled_end,
            cuts_deep=bool(now.pressure.warning or call.sizes.window_is_guess),
        )

    async def _in_thread(self, now: _Situation, work: Callable[[Case], T]) -> T:
        def counted_first() -> T:
            now.call.request.count(self._tokenizer)
            return work(self._case(now))

        return await asyncio.to_thread(counted_first)

    async def _fold(self, now: _Situation) -> Compaction | None:
        work = partial(compact_for_limit, reason=now.pressure.reason, forced=now.call.mode == "force")
        return await self._in_thread(now, work)

    async def _meet_limit(self, now: _Situation) -> Plan:
        """Compact on this call. If turns would be folded that no summary has read, wait for one first."""
        call, settings, first_id = now.call, now.call.settings, now.view.checkpoint_id
        if now.pressure.media_first:
            record = await self._in_thread(now, partial(without_old_media, reason=now.pressure.reason))
            if record and not call.sizes.exceeded_cap((plan := await self._switch(now, record)).view):
                return plan
        compaction = await self._fold(now)
        if compaction and compaction.unread_end and call.simulates_summaries:
            now = dataclasses.replace(now, assumes_summary=True)
            return await self._switch(now, (await self._fold(now) or compaction).record)
        wait_until = min(time.perf_counter() + settings.summary_wait_seconds, call.wait_until)
        for _ in range(2):  # a summary that was begun earlier may not reach far enough
            job = compaction and compaction.unread_end and await self._summary_job(now, compaction.unread_end)
            if not job or not await self._jobs.wait(call, job, wait_until - time.perf_counter()):
                break
            before, now = now, dataclasses.replace(now, match=await self._checkpoints.find(call))
            if now.view.checkpoint_id != first_id and _meets(now, now.view):
                return now.unchanged("another call has just compacted this history")
            if now.match == before.match:
                break
            compaction = await self._fold(now)
        if not compaction:
            return now.unchanged(f"nothing more can be removed; {now.pressure.reason}")
        plan = await self._switch(
            now, compaction.record, falls_back=settings.buys_summaries and bool(compaction.unread_end)
        )
        if plan.compaction and plan.compaction.call_id != call.labels.id and not _meets(now, plan.view):
            # Another call has stored its own first, and that one is too large for this call.
            now = dataclasses.replace(now, match=Match(plan.view.checkpoint, None, now.match.refused))
            return await self._switch(now, again.record) if (again := await self._fold(now)) else plan
        return plan

    async def _look_ahead(self, now: _Situation) -> Plan:
        """Compact if that pays, and begin a summary if money or a limit will soon need one."""
        call, offer = now.call, await self._offer(now)
        if offer.wants_summary and call.simulates_summaries:
            now = dataclasses.replace(now, assumes_summary=True)
            offer = await self._offer(now)
        if offer.record or offer.wants_summary:
            call.thread.pay_for_compaction()
        if offer.record:
            return await self._switch(now, offer.record)
        reason = "a compaction will pay once there is a summary" if offer.wants_summary else _why_idle(now)
        is_wanted = offer.wants_summary or (now.pressure.urgency is Urgency.PREPARE and not now.match.summary)
        if is_wanted and not call.cache.other_model and await self._summary_job(now):
            reason += "; a summary is being written"
        return now.unchanged(reason)

    def _prices_if_due(self, now: _Situation) -> TokenPrices | None:
        """The call's prices, if its sizes say that a compaction for money is worth weighing.

        No text is read.
        """
        call, view, thread = now.call, now.view, now.call.thread
        prices = prices_for(call, view)
        if (
            not prices
            or view.made_at == len(call.request.history)
            or not may_pay(view, prices, call.settings)
        ):
            return None
        if prices.cache_expired or now.assumes_summary:
            return prices
        weighed, next_turn = thread.next_weighing
        is_too_soon = weighed == _weighed(now, prices) and thread.turns < next_turn
        return None if is_too_soon or (thread.reading_ahead and not thread.reading_ahead.done()) else prices

    async def _offer(self, now: _Situation) -> Offer:
        """What a compaction for money would bring."""
        call, thread = now.call, now.call.thread
        if not (prices := self._prices_if_due(now)):
            return Offer()
        if call.is_first and not prices.dearer_from_tokens and len(call.request.body) > _JOINED_BYTES:
            thread.reading_ahead = asyncio.create_task(self._read_ahead(now))
            return Offer()
        can_summarize = call.settings.buys_summaries and not (self._jobs.resting(call) or now.assumes_summary)
        offer = await self._in_thread(
            now, partial(compact_for_money, prices=prices, can_summarize=can_summarize)
        )
        thread.next_weighing = (_weighed(now, prices), thread.turns + offer.wait_calls)
        if offer.record and call.price and call.price.stand_in:
            offer.record.reason += f", at the prices of {call.price.stand_in}"
        return offer

    async def _read_ahead(self, now: _Situation) -> None:
        """Parse the history of a run that Pleat has joined midway, while its first call goes on."""
        await asyncio.sleep(HEAD_START_SECONDS)
        with contained("reading ahead"):
            await self._in_thread(
                now, lambda case: [turn.actions for turn in case.view.request.history.turns()]
            )

    async def _summary_job(self, now: _Situation, least_end: int = 0) -> SummaryJob | None:
        """The summary that is under way or now begun. With `least_end`, the call is going to wait for it."""
        call = now.call
        # A client that compacts is about to replace this history with a summary of its own.
        if not call.settings.buys_summaries or call.simulates_summaries or call.request.compacts:
            return None
        job = self._jobs.running_for(call.request)
        if job or not (task := summary_task(self._case(now), least_end)):
            return job
        if not call.thread.want_summary(task.end - call.request.history.leading):
            self._accounting.events.warn_once(_KEEPS_MISSING, conversation=call.labels.conversation)
            return None
        return (
            None if self._jobs.resting(call) else await self._jobs.start(call, task, urgent=bool(least_end))
        )

    async def _switch(self, now: _Situation, record: CheckpointRecord, *, falls_back: bool = False) -> Plan:
        """The plan with a new checkpoint. Of calls that race, all get the one that was stored first."""
        call = now.call
        record = _stamped(renumbered(record, [anchor.id for anchor in now.match.refused]), call)
        if call.thread.slides:  # it serves this call alone, so it is not stored
            self._accounting.events.warn_once(_KEEPS_MISSING, conversation=call.labels.conversation)
            stored = Checkpoint.of(record)
        elif (stored := await self._store(record)).record.call_id == call.labels.id:
            falls_back = (falls_back or record.method in ("window", "clip", "repair")) and not record.shadow
            self._accounting.events.raise_once(
                "compaction_fallback" if falls_back else "compaction_done",
                record.id,
                call.labels,
                method=record.method,
                reason=record.reason,
                tokens_before=record.tokens_before,
                tokens_after=record.tokens_after,
                shadow=record.shadow,
            )
        made = stored.record
        sizes = f"{made.tokens_before:,} to {made.tokens_after:,} tokens"
        note = f"compacted ({made.method}, {sizes}): {record.reason}"
        self._checkpoints.remember(call, Match(stored, None, now.match.refused))
        return Plan(call, View(call.request, stored), note, made, assumes_summary=now.assumes_summary)

    async def _store(self, record: CheckpointRecord, base: Checkpoint | None = None) -> Checkpoint:
        stored = await self._checkpoints.add_checkpoint(record, base)
        if stored.record.call_id == record.call_id:
            self._accounting.metrics.count_checkpoint(record)
        return stored

    async def _unfolded(self, plan: Plan, before: _Situation) -> Plan:
        """The plan with what its newest turn misses. `before` is from ahead of this call's compaction."""
        call, history = plan.call, plan.call.request.history
        if history.size_bytes(history.newest_start, len(history)) < _INLINE_BYTES:
            triggers, signs = read_signs(plan.view, before.view)
        else:
            triggers, signs = await asyncio.to_thread(read_signs, plan.view, before.view)
        triggers = [
            trigger for trigger in triggers if trigger.cause != "recall" or call.settings.recall_passages != 0
        ]
        if before.settled_end or not triggers:  # an attachment would be lost with the client's next change
            return replace(plan, forgetting=signs)

        def situation() -> _Situation:
            match = replace(before.match, checkpoint=plan.view.checkpoint)
            return dataclasses.replace(before, call=call, match=match)

        def find(case: Case, room_tokens: float = 2**31) -> list[Found]:
            return find_missed(case, triggers, partial(self._searchable, call, case.view), room_tokens)

        found, limit = (
            await self._in_thread(situation(), find),
            call.sizes.unscaled(before.pressure.limit_tokens),
        )
        if limit and found and plan.view.tokens() + tokens_of_found(found) > limit:
            if not plan.switched and any(hit.trigger.is_sure for hit in found):
                left_tokens = call.sizes.scaled(limit - tokens_of_found(found))
                pressure = Pressure(Urgency.MUST, _NEEDS_ROOM, left_tokens)
                plan = await self._meet_limit(dataclasses.replace(situation(), pressure=pressure))
            found = await self._in_thread(situation(), partial(find, room_tokens=limit - plan.view.tokens()))
        if not plan.switched and within_caps(found, call.sizes, plan.view) != found:
            pressure = Pressure(Urgency.MUST, _NEEDS_ROOM, before.pressure.limit_tokens, media_first=True)
            plan = await self._meet_limit(dataclasses.replace(situation(), pressure=pressure))
        if not (found := within_caps(found, call.sizes, plan.view)):
            return replace(plan, forgetting=signs)
        record = _stamped(await self._in_thread(situation(), partial(attached, found=found)), call)
        view = View(call.request, await self._store(record, plan.view.checkpoint))
        self._checkpoints.remember(call, replace(before.match, checkpoint=view.checkpoint))
        return replace(
            plan,
            view=view,
            note=f"{plan.note}; unfolded {len(found)}",
            forgetting=replace(signs, unfoldings=1),
        )

    def _searchable(self, call: Call, view: View, passage_tokens: int) -> list[Corpus]:
        settings = call.settings
        corpora = folded_corpora(call.request.history, view.folded_end, passage_tokens, call.thread.corpora)
        if not settings.recall_folder:
            return corpora
        return [self._documents(settings.recall_folder, settings.recall_passage_tokens).corpus(), *corpora]


def _stamped(record: CheckpointRecord, call: Call) -> CheckpointRecord:
    labels = call.labels
    return replace(
        record,
        at_ms=labels.at_ms,
        conversation=labels.conversation,
        call_id=labels.id,
        turn=labels.turn,
        shadow=labels.shadow,
        topics=[label(topic) for topic in record.topics],
        recalled=[item | {"source": label(item["source"])} for item in record.recalled],
    )


def _meets(now: _Situation, view: View) -> bool:
    """Whether a checkpoint that another call has made is small enough for this one."""
    sizes, is_for_this_history = now.call.sizes, view.made_at == len(view.request.history)
    limit = sizes.window_tokens if is_for_this_history else now.pressure.limit_tokens
    return (limit is None or sizes.scaled(view.tokens()) <= limit) and not sizes.exceeded_cap(view)


def _weighed(now: _Situation, prices: TokenPrices) -> object:
    """What a weighing holds for. With anything else it is made again at once."""
    return now.view.made_at, now.match.summary and now.match.summary.id, prices.dearer_from_tokens


def _why_idle(now: _Situation) -> str:
    """Why a call that no limit presses is not compacted for money either."""
    call, pressure = now.call, now.pressure
    if pressure.urgency or not may_compact_for_money(call):
        return pressure.reason
    floor_tokens = call.settings.saving_floor_tokens
    if pressure.limit_tokens and pressure.limit_tokens <= floor_tokens:
        return pressure.reason
    if call.sizes.scaled(now.view.tokens()) < floor_tokens:
        return f"under the saving floor of {floor_tokens:,} tokens"
    return f"{'compacting would not pay yet' if call.price else 'the model has no price'}; {pressure.reason}"


def _why_trivial(call: Call) -> str:
    """Why there is nothing to fold, to clip or to recall, as on most calls of programs that are no agents."""
    if call.request.history.turn_starts or call.sizes.near_limit or call.settings.recall_folder:
        return ""
    return "" if call.sizes.exceeded_cap(View(call.request)) else "there are no earlier turns"


def _may_unfold(plan: Plan) -> bool:
    """Whether something is folded, and the plan ends in a turn that the provider has not seen yet."""
    request, view = plan.call.request, plan.view
    return bool(
        (view.checkpoint or plan.call.settings.recall_folder)
        and (view.end < len(request.history) or plan.switched)
        and request.history.entries[-1].role is not Role.ASSISTANT
        and not (request.compacts or plan.call.thread.slides)
    )


def _rests_after_refusals(now: _Situation) -> bool:
    """Whether to leave a history alone for now, since its checkpoints have lately been refused."""
    call, view, history = now.call, now.view, now.call.request.history
    ends = [end_of(history, anchor.prefix) for anchor in now.match.refused]
    repaired = view.checkpoint and view.checkpoint.record.method == "repair"
    if sum(end > view.end for end in ends) < 2 and not (ends and repaired):
        return False
    turns_since = len(history.turn_starts) - history.turns_before(max(ends))
    return turns_since < _REST_TURNS * len(ends) and call.mode != "force" and call.sizes.fit(view)
