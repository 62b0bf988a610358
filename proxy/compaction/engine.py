"""Decide what one call forwards: the original, the current checkpoint, or a new one."""

import asyncio
from dataclasses import replace
from weakref import WeakValueDictionary

from proxy.compaction.call import Call, Plan
from proxy.compaction.checkpoint.prefixes import end_of
from proxy.compaction.checkpoint.repository import CheckpointRepository, Match
from proxy.compaction.checkpoint.view import Checkpoint, View
from proxy.compaction.fold.build import CompactionRequest, allowed_tokens, compacted
from proxy.compaction.fold.cuts import summary_end
from proxy.compaction.policy.allowance import share_out
from proxy.compaction.policy.rules import AUTO_SHARE, FULL_SHARE, Decision, Urgency
from proxy.compaction.policy.situation import decision_for
from proxy.compaction.recall.attach import Recall
from proxy.compaction.summary.jobs import Job, Jobs
from proxy.compaction.summary.misses import Misses
from proxy.compaction.summary.summarizer import SummaryTask
from proxy.faults import contained
from proxy.history.counting import Tokenizer
from proxy.settings import Settings
from proxy.sizing.sizer import Sizer
from proxy.spend.accounting import Accounting
from proxy.store.records import CheckpointRecord
from proxy.wire.errors import Overflow

_WORTH_SUMMARIZING_TOKENS = 400
_STALE_SHARE = 2 / 3  # of the prompt; up to that, the digest covers what a ready summary does not
_WORTH_COMPACTING_SHARE = 0.97
_MISSING = (
    "the client keeps changing earlier messages, so checkpoints are not reused and no summary is bought"
)


class Engine:
    def __init__(
        self,
        settings: Settings,
        tokenizer: Tokenizer,
        measuring: Sizer,
        shelf: CheckpointRepository,
        jobs: Jobs,
        books: Accounting,
    ) -> None:
        self.measuring = measuring
        self._settings, self._tokenizer = settings, tokenizer
        self._shelf, self._jobs, self._books = shelf, jobs, books
        self._misses = Misses()
        self._recall = Recall(settings, tokenizer.count)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def plan(self, call: Call) -> Plan:
        await self.measuring.measure(call)
        if why := self._why_left_alone(call) or self._why_trivial(call):
            return Plan.unchanged(View(call.request), why)
        found = await self._find(call)
        view = View(call.request, found.checkpoint)
        decision = self._decide(call, view)
        self.measuring.warn_once(call, decision.warning)
        if decision.urgency is Urgency.NONE:
            plan = Plan.unchanged(view, decision.reason)
        else:
            plan = await self._act(call, view, found, decision)
        if self._recall.applies(call, plan):
            with contained("recall"):
                return await self._with_recall(call, plan, decision.limit_tokens)
        return plan

    async def preview(self, call: Call) -> View:
        """What would be forwarded, short of a new summary. Nothing is stored or bought."""
        await self.measuring.measure(call)
        if self._why_left_alone(call) or self._settings.shadow:
            return View(call.request)
        found = await self._find(call)
        view = View(call.request, found.checkpoint)
        decision = self._decide(call, view)
        if decision.urgency < (
            Urgency.WHEN_READY if found.summary or not self._settings.buys_summaries else Urgency.NOW
        ):
            return view
        record = await self._build(
            call, view, found, CompactionRequest(decision.reason, decision.limit_tokens)
        )
        return View(call.request, Checkpoint.of(record)) if record else view

    async def after_overflow(self, call: Call, plan: Plan, overflow: Overflow) -> Plan | None:
        """Go down the ladder. None if there is nothing smaller to send."""
        if self._settings.shadow or self._why_left_alone(call):
            return None
        await asyncio.to_thread(call.request.count, self._tokenizer)
        sent = plan.view.tokens()
        if (
            not self.measuring.heed(call, plan, overflow)
            or self._why_left_alone(call)
            or not call.window_tokens
        ):
            return None
        found = await self._find(call)
        view = View(call.request, found.checkpoint)
        limit = min(self._decide(call, view).limit_tokens or call.window_tokens, call.window_tokens)
        decision = Decision(Urgency.MUST, "the provider reported an overflow", limit)
        smaller = await self._act(call, view, found, decision)
        return smaller if smaller.view.tokens() < sent else None

    async def repaired(self, call: Call, plan: Plan) -> Plan | None:
        """A checkpoint that keeps no reply as it was sent, for a provider that refuses their reasoning."""
        if self._settings.shadow or self._why_left_alone(call) or not call.request.history.turn_starts:
            return None
        limit = int(AUTO_SHARE * call.window_tokens) if call.window_tokens else None
        demand = CompactionRequest(
            "the provider refused the reasoning in earlier replies", limit, repair=True
        )
        return await self._compact(call, plan.view, demand)

    def _why_left_alone(self, call: Call) -> str:
        request = call.request
        if call.wish == "off":
            return "x-pleat-compact is off"
        if len(request.history) == request.history.leading:
            return "there is no conversation yet"
        if call.window_tokens and call.scaled(request.fixed_tokens) >= FULL_SHARE * call.window_tokens:
            self.measuring.warn_once(call, why := "the system prompt and tools alone do not fit the window")
            return why
        return request.wire.why_left_alone(request)

    def _why_trivial(self, call: Call) -> str:
        """Most calls of programs that are not agents: nothing to fold, to clip or to recall."""
        if call.request.history.turn_starts or call.near_limit or self._settings.recall_folder:
            return ""
        return "there are no earlier turns"

    async def _find(self, call: Call) -> Match:
        history, window = call.request.history, call.window_tokens
        found = await self._shelf.find(history, history.root_end, window) if history.turn_starts else Match()
        if found.checkpoint or history.opening_end <= history.leading:
            return found
        # A first call has a checkpoint only if it was clipped, or had documents attached.
        crowded = window and call.scaled(call.request.standing_tokens) > window // 2
        if not (crowded or self._settings.recall_folder):
            return found
        of_opening = await self._shelf.find(history, history.opening_end, window)
        return replace(found, checkpoint=of_opening.checkpoint)

    def _decide(self, call: Call, view: View) -> Decision:
        return decision_for(call, view, self._settings, self._books.prices)

    async def _act(self, call: Call, view: View, found: Match, decision: Decision) -> Plan:
        urgency = decision.urgency
        job = self._jobs.running_for(call.request.history)
        if job is None and (order := self._order(call, view, found, decision)):
            if self._misses.keeps_missing(call.request.history, order.end):
                self.measuring.warn_once(call, _MISSING)
                if urgency is not Urgency.MUST:
                    return Plan.unchanged(view, _MISSING)
            elif not self._jobs.resting(call):
                job = self._jobs.start(order, urgent=urgency is Urgency.MUST)
        if urgency is Urgency.PREPARE or (urgency is Urgency.WHEN_READY and job):
            return Plan.unchanged(view, _waiting_note(decision, job))
        if job and urgency is Urgency.MUST:
            await self._jobs.wait(job, self._settings.summary_wait_seconds)
        wants_summary = self._settings.buys_summaries and urgency is not Urgency.NOW
        demand = CompactionRequest(
            decision.reason, decision.limit_tokens, forced=call.wish == "force", wants_summary=wants_summary
        )
        return await self._compact(call, view, demand) or Plan.unchanged(view, "nothing more can be removed")

    def _order(self, call: Call, view: View, found: Match, decision: Decision) -> SummaryTask | None:
        """The summary to buy, unless a recent one is ready or there is too little that is new."""
        if not self._settings.buys_summaries or self._settings.shadow or decision.urgency is Urgency.NOW:
            return None
        history = call.request.history
        end, earlier_end = summary_end(history, self._settings.keep_turns), view.summary_end
        earlier = view.checkpoint.record.summary if view.checkpoint else ""
        if found.summary:
            earlier, earlier_end = found.summary.text, end_of(history, found.summary.prefix)
        uncovered = history.tokens(max(earlier_end, history.opening_end), end)
        if uncovered < max(_WORTH_SUMMARIZING_TOKENS, len(earlier) // 2):  # twice its tokens
            return None
        if found.summary and uncovered < _STALE_SHARE * view.tokens():
            return None
        allowance = share_out(allowed_tokens(call, view, decision.limit_tokens, self._settings))
        return SummaryTask(call, view, end, earlier, earlier_end, allowance.total_tokens // 3)

    async def _compact(self, call: Call, view: View, demand: CompactionRequest) -> Plan | None:
        history = call.request.history
        async with self._locks.setdefault(history.key(history.root_end), asyncio.Lock()):
            found = await self._find(call)
            latest = View(call.request, found.checkpoint)
            if _id(latest) != _id(view) and _fits(call, latest, demand) and not demand.repair:
                return Plan.unchanged(latest, "another call has just compacted this history")
            for _ in range(2):
                record = await self._build(call, latest, found, demand)
                if record is None:
                    return None
                stored = await self._shelf.add_checkpoint(record)
                latest = View(call.request, stored)
                if stored.record.call_id == call.row.id or _fits(call, latest, demand):
                    break
        record = stored.record
        self._announce(call, record, demand)
        sizes = f"{record.tokens_before:,} to {record.tokens_after:,} tokens"
        return Plan(latest, f"compacted ({record.method}, {sizes}): {demand.reason}", record)

    async def _build(
        self, call: Call, view: View, found: Match, demand: CompactionRequest
    ) -> CheckpointRecord | None:
        """None where a checkpoint would not be smaller."""

        def build() -> CheckpointRecord:
            call.request.count(self._tokenizer)
            return compacted(call, view, found.summary, demand, self._settings, self._tokenizer.count)

        over_window = call.window_tokens and call.scaled(view.tokens()) > FULL_SHARE * call.window_tokens
        if len(call.request.history.turn_starts) < 2 and not over_window and not demand.repair:
            return None
        record = await asyncio.to_thread(build)
        worth = record.tokens_before if over_window else _WORTH_COMPACTING_SHARE * record.tokens_before
        return record if demand.repair or demand.forced or record.tokens_after < worth else None

    async def _with_recall(self, call: Call, plan: Plan, limit_tokens: int | None) -> Plan:
        record = await asyncio.to_thread(self._recall.attached, call, plan.view)
        if record and limit_tokens and record.tokens_after > limit_tokens and not plan.switched:
            decision = Decision(Urgency.MUST, "recalled passages need the room", limit_tokens)
            plan, record = await self._act(call, plan.view, await self._find(call), decision), None
            if plan.switched and self._recall.applies(call, plan):
                record = await asyncio.to_thread(self._recall.attached, call, plan.view)
        if record is None or (limit_tokens and record.tokens_after > limit_tokens):
            return plan
        self._books.metrics.count_checkpoint(record)
        view = View(call.request, await self._shelf.add_checkpoint(record))
        return Plan(view, f"{plan.note}; recalled {len(record.recalled)}", plan.compaction)

    def _announce(self, call: Call, record: CheckpointRecord, demand: CompactionRequest) -> None:
        if record.call_id != call.row.id:
            return
        self._books.metrics.count_checkpoint(record)
        planned = record.method == "summary" or (record.method == "digest" and not demand.wants_summary)
        self._books.events.raise_once(
            "compaction_done" if planned or record.shadow else "compaction_fallback",
            record.id,
            call.row,
            method=record.method,
            reason=record.reason,
            tokens_before=record.tokens_before,
            tokens_after=record.tokens_after,
            shadow=record.shadow,
        )


def _id(view: View) -> str:
    return view.checkpoint.record.id if view.checkpoint else ""


def _fits(call: Call, view: View, demand: CompactionRequest) -> bool:
    made_for_this_history = view.made_at == len(call.request.history)
    limit = call.window_tokens if made_for_this_history else demand.limit_tokens
    return limit is None or call.scaled(view.tokens()) <= limit


def _waiting_note(decision: Decision, job: Job | None) -> str:
    return f"{decision.reason}; a summary is being written" if job else decision.reason
