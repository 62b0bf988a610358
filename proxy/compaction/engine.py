"""Decide what one call forwards: the original, the current checkpoint, or a new one."""

import asyncio
import dataclasses
import time
from functools import partial

from msgspec.structs import replace

from proxy.call import Call
from proxy.compaction.background import BackgroundWork
from proxy.compaction.checkpoint.prefixes import end_of
from proxy.compaction.checkpoint.repository import CheckpointRepository, Match
from proxy.compaction.checkpoint.view import Checkpoint, View
from proxy.compaction.compactor import Compactor
from proxy.compaction.fold.build import CompactionRequest
from proxy.compaction.outlook import Outlook
from proxy.compaction.plan import Plan
from proxy.compaction.policy import tuning
from proxy.compaction.policy.caps import exceeded_cap, fits
from proxy.compaction.policy.rules import Decision, Urgency
from proxy.compaction.policy.situation import decision_for, held_out_decision
from proxy.compaction.summary.jobs import Job, Jobs
from proxy.compaction.summary.misses import Misses
from proxy.compaction.summary.summarizer import Summarizer
from proxy.compaction.summary.task import summary_task
from proxy.compaction.unfold.attach import Unfolder, within_caps
from proxy.compaction.unfold.signs import may_unfold, read_signs
from proxy.conversations import Warnings
from proxy.faults import contained
from proxy.history.counting import Tokenizer
from proxy.model_calls import ModelClient
from proxy.sizing import AUTO_SHARE, FULL_SHARE
from proxy.spend.accounting import Accounting
from proxy.store.gateway import StoreGateway

_THREAD_BYTES = 2**16  # a smaller turn is read in less time than a thread takes to wake
_WEIGHING = "a compaction may pay, and is being weighed"
_KEEPS_MISSING = (
    "the client keeps changing earlier messages, so checkpoints are not reused and no summary is bought"
)


class Engine:
    """Plans calls that have been measured. It lives as long as the process, and holds no settings."""

    def __init__(
        self,
        gateway: StoreGateway,
        accounting: Accounting,
        models: ModelClient,
        tokenizer: Tokenizer,
        warnings: Warnings,
        cache_bytes: int,
    ) -> None:
        self._warnings = warnings
        self._checkpoints = CheckpointRepository(gateway, accounting.queue, cache_bytes)
        self._compactor = Compactor(self._checkpoints, accounting, tokenizer)
        self._jobs = Jobs(gateway, self._checkpoints, Summarizer(models, tokenizer.count))
        self._misses, self._background = Misses(), BackgroundWork()
        self._outlook, self._unfolder = Outlook(), Unfolder(tokenizer.count)

    async def plan(self, call: Call) -> Plan:
        if why := self._why_left_alone(call) or _why_trivial(call):
            return Plan.unchanged(call, View(call.request), why)
        await self._background.wait(call.request.history)
        match = await self._checkpoints.find(call)
        view = View(call.request, match.checkpoint)
        decision = self._outlook.by_sizes(call, view)
        if self._can_be_weighed_later(call, view, match, decision) and self._background.start(
            call.request.history, partial(self._weigh, call, view, match, decision)
        ):
            decision = dataclasses.replace(decision, urgency=Urgency.NONE, reason=_WEIGHING)
        else:
            call, decision = _by_group(call, view, await self._outlook.with_needs(call, view, decision))
        self._warnings.once(call.labels.conversation, decision.warning)
        if decision.urgency is Urgency.NONE:
            plan = Plan.unchanged(call, view, decision.reason)
        elif call.history_slides and decision.urgency is not Urgency.MUST:
            self._warnings.once(call.labels.conversation, _KEEPS_MISSING)
            plan = Plan.unchanged(call, view, _KEEPS_MISSING)
        elif _rests_after_refusals(call, view, match):
            plan = Plan.unchanged(call, view, "the provider refused the last checkpoints")
        else:
            plan = await self._act(call, view, match, decision)
        if may_unfold(plan) and not call.history_slides:
            with contained("unfolding"):
                return await self._unfolded(plan, view, decision)
        return plan

    async def preview(self, call: Call) -> View:
        """What would be forwarded, short of a new summary. Nothing is stored or bought."""
        if not self.may_change(call):
            return View(call.request)
        match = await self._checkpoints.find(call)
        view = View(call.request, match.checkpoint)
        decision = await self._outlook.with_needs(call, view, self._outlook.by_sizes(call, view))
        call, decision = _by_group(call, view, decision)
        summary_is_ready = match.summary or not (call.settings.buys_summaries and decision.wants_summary)
        if decision.urgency < (Urgency.WHEN_READY if summary_is_ready else Urgency.NOW):
            return view
        wanted = CompactionRequest(decision.reason, decision.limit_tokens, settled_end=decision.settled_end)
        record = await self._compactor.build(call, view, match, wanted)
        return View(call.request, Checkpoint.of(record)) if record else view

    def may_change(self, call: Call) -> bool:
        """Whether anything but the original can be sent for this call."""
        return not (call.settings.shadow or self._why_left_alone(call))

    async def shrink(self, call: Call, refused: View) -> Plan | None:
        """A plan within the limits that a refusal has given the call. None if nothing smaller can go."""
        if not self.may_change(call):
            return None
        match = await self._checkpoints.find(call)
        view = View(call.request, match.checkpoint)
        call, usual = _by_group(call, view, decision_for(call, view))
        limit = min(filter(None, (usual.limit_tokens, call.sizes.window_tokens)), default=None)
        reason = "the provider reported an overflow"
        smaller = await self._act(
            call, view, match, Decision(Urgency.MUST, reason, limit, media_first=usual.media_first)
        )
        before, after = Plan.unchanged(call, refused, reason).size, smaller.size
        return (
            smaller if any(after.of(one.kind) < before.of(one.kind) for one in call.sizes.implied) else None
        )

    async def repair(self, call: Call, refused: View) -> Plan | None:
        """A plan that keeps no reply as it was sent, for a provider that refuses their form."""
        window = call.sizes.window_tokens
        if not self.may_change(call) or not call.request.history.turn_starts:
            return None
        reason = "the provider refused the reasoning in earlier replies"
        wanted = CompactionRequest(reason, int(AUTO_SHARE * window) if window else None, repair=True)
        return await self._compactor.compact(call, refused, wanted)

    async def reject(self, plan: Plan) -> None:
        """See to it that no process uses this plan's checkpoint again."""
        if plan.view.checkpoint:
            await self._checkpoints.add_refusal(plan.view.checkpoint.record, plan.call.labels.at_ms)

    async def summaries_done(self) -> None:
        """Wait for the summaries that are being written, and let no other begin in the background."""
        await self._background.close()
        if futures := self._jobs.futures:
            await asyncio.wait(futures)

    async def close(self, grace_seconds: float) -> None:
        """Give the summaries that are being written this long, and then cancel them."""
        await self._background.close()
        await self._jobs.close(grace_seconds)

    def _why_left_alone(self, call: Call) -> str:
        request, sizes = call.request, call.sizes
        if call.mode == "off":
            return "x-pleat-compact is off"
        if len(request.history) == request.history.leading:
            return "there is no conversation yet"
        if sizes.window_tokens and sizes.scaled(request.fixed_tokens) >= FULL_SHARE * sizes.window_tokens:
            why = "the system prompt and tools alone do not fit the window"
            self._warnings.once(call.labels.conversation, why)
            return why
        return request.wire.why_left_alone(request)

    def _can_be_weighed_later(self, call: Call, view: View, match: Match, by_sizes: Decision) -> bool:
        """Whether the history has to be read, but at most a summary hangs on it, and not this call's prompt.

        A call in the hold-out waits, since its row must say whether a compaction was due.
        """
        if not by_sizes.for_money or call.labels.holdout_group or self._outlook.known_needs(view):
            return False
        if call.history_slides or _rests_after_refusals(call, view, match):
            return False
        return by_sizes.urgency is Urgency.PREPARE or bool(summary_task(call, view, match.summary, by_sizes))

    async def _weigh(self, call: Call, view: View, match: Match, by_sizes: Decision) -> None:
        """Read the history of a call that has gone, and start a summary if a compaction will pay."""
        decision = await self._outlook.with_needs(call, view, by_sizes)
        if decision.urgency:
            await self._summary_job(call, view, match, decision)

    async def _summary_job(
        self, call: Call, view: View, match: Match, decision: Decision
    ) -> tuple[Job | None, bool]:
        """The summary that is under way or now begun, and whether one was wanted in vain."""
        history = call.request.history
        job = self._jobs.running_for(call.request)
        if job or not (task := summary_task(call, view, match.summary, decision)):
            return job, False
        if call.history_slides or self._misses.keeps_missing(history, task.end):
            self._warnings.once(call.labels.conversation, _KEEPS_MISSING)
            return None, True
        if self._jobs.resting(call):
            return None, False
        return await self._jobs.start(task, urgent=decision.urgency is Urgency.MUST), False

    async def _act(self, call: Call, view: View, match: Match, decision: Decision) -> Plan:
        """Carry out a decision: start a summary, wait for one, or compact."""
        urgency, settings = decision.urgency, call.settings
        if decision.media_first and (
            plan := await self._compactor.fold_media(call, view, match, decision.reason)
        ):
            return plan
        job, keeps_missing = await self._summary_job(call, view, match, decision)
        if keeps_missing and urgency is not Urgency.MUST:
            return Plan.unchanged(call, view, _KEEPS_MISSING)
        if urgency is Urgency.PREPARE or (urgency is Urgency.WHEN_READY and job):
            return Plan.unchanged(call, view, decision.reason + "; a summary is being written" * bool(job))
        if job and urgency is Urgency.MUST:
            await self._jobs.wait(
                call, job, min(settings.summary_wait_seconds, call.wait_until - time.perf_counter())
            )
        wanted = CompactionRequest(
            decision.reason,
            decision.limit_tokens,
            forced=call.mode == "force",
            wants_summary=settings.buys_summaries and decision.wants_summary,
            settled_end=decision.settled_end,
        )
        compacted = await self._compactor.compact(call, view, wanted)
        return compacted or Plan.unchanged(call, view, "nothing more can be removed")

    async def _unfolded(self, plan: Plan, previous: View, decision: Decision) -> Plan:
        """The plan with what its newest turn misses. `previous` is the view before this call's compaction."""
        call, limit = plan.call, plan.call.sizes.unscaled(decision.limit_tokens)
        history = call.request.history
        if history.size_bytes(history.newest_start, len(history)) < _THREAD_BYTES:
            triggers, signs = read_signs(call, plan.view, previous)
        else:
            triggers, signs = await asyncio.to_thread(read_signs, call, plan.view, previous)
        if decision.settled_end or not triggers:  # an attachment would be lost with the client's next change
            return replace(plan, forgetting=signs)
        find = self._unfolder.find
        found = await asyncio.to_thread(find, call, plan.view, triggers, limit, None)
        if limit and found and plan.view.tokens() + self._unfolder.tokens_of(found) > limit:
            if not plan.switched and any(one.trigger.is_sure for one in found):
                reason = "what is unfolded needs the room"
                making_room = Decision(Urgency.MUST, reason, decision.limit_tokens)
                plan = await self._act(call, plan.view, await self._checkpoints.find(call), making_room)
            found = await asyncio.to_thread(
                find, call, plan.view, triggers, limit, limit - plan.view.tokens()
            )
        if not plan.switched and within_caps(found, call.sizes, plan.view) != found:
            plan = await self._with_room_for_media(plan, decision)
        if not (found := within_caps(found, call.sizes, plan.view)):
            return replace(plan, forgetting=signs)
        record = await asyncio.to_thread(self._unfolder.attached, call, plan.view, found)
        view = View(call.request, await self._compactor.store(record, plan.view.checkpoint))
        note = f"{plan.note}; unfolded {len(found)}"
        return Plan(call, view, note, plan.compaction, replace(signs, unfoldings=1))

    async def _with_room_for_media(self, plan: Plan, decision: Decision) -> Plan:
        """The plan with fewer old images, so that those which were asked for fit the provider's caps."""
        call, view, reason = plan.call, plan.view, "what is unfolded needs the room"
        match = await self._checkpoints.find(call)
        if view.can_fold_media():
            return await self._compactor.fold_media(call, view, match, reason) or plan
        return await self._act(call, view, match, Decision(Urgency.MUST, reason, decision.limit_tokens))


def _by_group(call: Call, view: View, usual: Decision) -> tuple[Call, Decision]:
    """The decision for the call's group in the hold-out, and the call marked if the other's would differ.

    Both groups are put to the same test, so the mark picks like conversations out of each.
    """
    if not call.labels.holdout_group:
        return call, usual
    held = dataclasses.replace(held_out_decision(call, view), settled_end=usual.settled_end)
    is_borrowed = view.checkpoint and view.checkpoint.record.conversation != call.labels.conversation
    if (
        is_borrowed
        or usual.urgency > held.urgency
        or (usual.urgency and usual.limit_tokens != held.limit_tokens)
    ):
        call = replace(call, labels=replace(call.labels, holdout_due=True))
    return call, held if call.labels.holdout_group == "held_out" else usual


def _why_trivial(call: Call) -> str:
    """Why there is nothing to fold, to clip or to recall, as on most calls of programs that are no agents."""
    if call.request.history.turn_starts or call.sizes.near_limit or call.settings.recall_folder:
        return ""
    return "" if exceeded_cap(call.sizes, View(call.request)) else "there are no earlier turns"


def _rests_after_refusals(call: Call, view: View, match: Match) -> bool:
    """Whether to leave a history alone for now, since its checkpoints have lately been refused."""
    history = call.request.history
    ends = [end_of(history, anchor.prefix) for anchor in match.refused]
    repaired = view.checkpoint and view.checkpoint.record.method == "repair"
    if sum(end > view.end for end in ends) < 2 and not (ends and repaired):
        return False
    turns_since = len(history.turn_starts) - history.turns_before(max(ends))
    return turns_since < tuning.REST_TURNS * len(ends) and call.mode != "force" and fits(call.sizes, view)
