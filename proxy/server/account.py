"""The accounts of one client's call: its reservation, its row, and what later calls learn from it."""

import asyncio
import time
from collections.abc import Mapping
from typing import Self
from urllib.parse import quote

from msgspec.structs import replace

from proxy.compaction import View
from proxy.compactor import Plan
from proxy.config import Config
from proxy.faults import contained
from proxy.ledger.accounting import note_quotas
from proxy.ledger.budgets import BudgetRefusal, Demand, Reservation
from proxy.ledger.rows import Labels, Result, Waste, build_row, new_call_id, usage_of
from proxy.server.attempt import Attempt, counterfactual_usage, describe, estimated_usage
from proxy.server.chains import Chain
from proxy.server.conversations import Placement
from proxy.server.services import Services
from proxy.server.waste import compare_with_previous, count_steps
from proxy.store.records import CallRecord
from proxy.upstream.prompt_cache import LEAST_TOKENS, extended_trail
from proxy.wire import WIRES
from proxy.wire.errors import Overflow
from proxy.wire.headers import request_id
from proxy.wire.reply import Reply, Usage

_HEADER_SAFE = " !\"#$&'()*+,/:;<=>?@[]^`{|}"


class CallAccount:
    """Books a call once, from its last attempt and its result.

    It is a context manager: a call that ends without a row gives its reservation back.
    """

    def __init__(
        self,
        services: Services,
        config: Config,
        labels: Labels,
        started: float,
        placement: Placement | None = None,
        shadow_plan: asyncio.Task[Plan] | None = None,
        chain: Chain | None = None,
    ) -> None:
        self.config, self.labels, self.chain, self.closed = config, labels, chain, False
        self._services, self._placement, self._shadow_plan = services, placement, shadow_plan
        self._started, self._added_us = started, 0
        self._reservation: Reservation | None = None
        self._made_objects, self._request_id = False, ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *fault: object) -> None:
        if self._shadow_plan:
            self._shadow_plan.cancel()
        if self._reservation and not self.closed:
            with contained("the budgets"):
                self._services.accounting.budgets.release(self._reservation)

    async def stop_in_force(self) -> str:
        """Why `pleat stop` refuses the call, if it does. Fallback: it passes."""
        with contained("the stops"):
            return await self._services.accounting.stops.refusal(self.labels)
        return ""

    async def reserve(self, demand: Demand, wait_seconds: float) -> BudgetRefusal | None:
        """Set aside the most that the call can cost. Returns a budget's refusal. Fallback: it passes."""
        with contained("the budgets"):
            budgets = self._services.accounting.budgets
            try:
                self._reservation = await budgets.reserve(self.config, self.labels, demand, wait_seconds)
            except BudgetRefusal as refusal:
                return refusal
        return None

    def note_reply(self, reply_headers: Mapping[str, str]) -> None:
        with contained("reading the reply's headers"):
            self._request_id = request_id(reply_headers)
            accounting = self._services.accounting
            note_quotas(accounting.queue, self.labels.caller, reply_headers, accounting.now_ms())

    def mark_forwarded(self) -> None:
        """Note how long the call has spent in Pleat."""
        self._added_us = int((time.perf_counter() - self._started) * 1e6)

    async def wait_until_findable(self) -> None:
        """Hold a first reply until whichever process gets the next call can find its conversation."""
        if self._placement and self._placement.storing:
            await asyncio.wait([self._placement.storing])

    def reply_headers(self, attempt: Attempt) -> dict[str, str]:
        name, prompt = self.labels.conversation, attempt.prompt
        return {
            "x-pleat-call-id": self.labels.id,
            "x-pleat-conversation": name if name.isascii() and name.isalnum() else quote(name, _HEADER_SAFE),
            "x-pleat-compaction": prompt.compaction,
            "x-pleat-tokens-original": str(prompt.tokens_original),
            "x-pleat-tokens-forwarded": str(prompt.tokens_forwarded),
        }

    def record_refused(self, attempt: Attempt, result: Result) -> None:
        """Book an attempt that the provider refused, and that another will follow."""
        with contained("the books"):
            labels = replace(self.labels, id=new_call_id(self.labels.at_ms), purpose="attempt")
            row = build_row(
                labels, attempt.prompt, result, added_us=self._added_us, request_id=self._request_id
            )
            self._services.accounting.record(row, self.config.prices, traceparent=labels.traceparent)
        self._request_id = ""

    async def finish(self, attempt: Attempt, result: Result, late_overflow: Overflow | None = None) -> None:
        """Like `close`, but it waits: for shadow mode's plan, and until other processes know the reply."""
        try:
            if self._shadow_plan and not self.closed:
                plan = await self._shadow_plan
                attempt = describe(replace(plan, note=f"shadow: {plan.note}"), self._services.counter)
        finally:
            self.close(attempt, result, late_overflow)
        if self._made_objects:
            with contained("noting the provider's objects"):
                await self._services.objects.publish(self.config.settings)

    def close(self, attempt: Attempt, result: Result, late_overflow: Overflow | None = None) -> None:
        """Book the call. Only the first time counts. The row is in the journal when this returns."""
        if self.closed:
            return
        self.closed = True
        if self._placement and self._placement.start:
            with contained("following the conversation"):
                self._services.conversations.starts.end(self._placement.start, result.outcome)
        estimate, counterfactual = self._unreported_usage(attempt, result)
        waste = self._waste(attempt, result)
        with contained("the books"):
            if attempt.plan and (reply := result.reply) and reply.job:
                request = attempt.plan.call.request
                reply.service_tier = request.wire.patient_tier(request) or reply.service_tier
            if result.outcome != "refused" and result.error_message and self._stores_no_text():
                result = replace(result, error_message="")
            row = build_row(
                self.labels,
                attempt.prompt,
                result,
                estimate=estimate,
                counterfactual=counterfactual,
                waste=waste,
                latency_ms=int((time.perf_counter() - self._started) * 1000),
                added_us=self._added_us,
                request_id=self._request_id,
            )
            row = self._services.accounting.record(
                row, self.config.prices, self._reservation, traceparent=self.labels.traceparent
            )
            if result.reply and result.reply.extras:
                self._services.accounting.record_extras(
                    row, result.reply, self.config.prices, self._reservation
                )
            if result.reply and result.outcome != "error":
                self._note_stored(attempt, result.reply, row.input_tokens + row.output_tokens)
            if attempt.plan and self._placement:
                self._learn(attempt, _as_sent(attempt.plan), row, result, late_overflow)
                self._services.follow_ups.start(attempt.plan, row, result.reply)

    def _stores_no_text(self) -> bool:
        """Whether even a provider's message, which can quote the request, is to be left out."""
        config, labels = self.config, self.labels
        return not config.settings.titles and config.only_monitors(labels.request_model, labels.upstream)

    def _note_stored(self, attempt: Attempt, reply: Reply, tokens: int) -> None:
        """Remember what a later call may name of this one, and how the provider can be asked for it."""
        chain, objects = self.chain, self._services.objects
        items = chain.remember(reply) if chain else []
        if attempt.plan:
            request = attempt.plan.call.request
            ids = request.wire.stored_as(request, reply)
            objects.remember(ids, self.labels, tokens, lead=chain.left_at if chain else "")
            objects.remember(items, self.labels, lead=reply.id)
            self._made_objects = bool(ids)

    def _unreported_usage(self, attempt: Attempt, result: Result) -> tuple[Usage | None, Usage | None]:
        """The estimate and the counterfactual. Fallback: the row has only what the provider reported."""
        with contained("estimating the usage"):
            wire, count = WIRES.get(self.labels.api), self._services.tokenizer.count
            estimate = estimated_usage(wire, attempt, result, count) if wire else None
            if estimate and self.chain and self.chain.is_warm_up:  # nothing was generated
                estimate = Usage()
            usage = estimate or (result.reply.usage if result.reply else None)
            return estimate, counterfactual_usage(attempt.plan, usage) if attempt.plan and usage else None
        return None, None

    def _waste(self, attempt: Attempt, result: Result) -> Waste | None:
        """What the call spent for nothing. Fallback: the row does not say."""
        if not (attempt.plan and (reply := result.reply)) or result.outcome == "error":
            return None
        with contained("looking for waste"):
            call, waste, usage = attempt.plan.call, Waste(), reply.usage
            is_usual = not (call.request.compacts or call.request.continues_reply)
            if usage and usage.input_tokens >= LEAST_TOKENS and is_usual:
                prompt, waste = compare_with_previous(_as_sent(attempt.plan), reply, usage)
                tool_set, unused_tools = self._services.tool_sets.note(call, prompt, reply)
                call.thread.billed, waste = (
                    prompt,
                    replace(waste, tool_set=tool_set, unused_tools=unused_tools),
                )
            if self.labels.holdout_group:
                tool_calls, tool_errors = count_steps(call)
                waste = replace(waste, tool_calls=tool_calls, tool_errors=tool_errors)
            return replace(waste, in_loop=True) if self._services.follow_ups.loops.goes_on(call) else waste
        return None

    def _learn(
        self, attempt: Attempt, sent: Plan, row: CallRecord, result: Result, late_overflow: Overflow | None
    ) -> None:
        """Keep what the reply says of the cache, the counts and the window, for the client's next call."""
        call, thread, sizer = sent.call, sent.call.thread, self._services.sizer
        if not thread.chain:  # so short a call shows nothing
            return
        thread.last_call_failed = result.outcome != "ok"
        if row.usage_source == "reported":
            if (own_tokens := call.request.tokens - sent.view.tokens()) != thread.folded_tokens[0]:
                sent_tokens = _prompt_tokens(row, result) or row.tokens_forwarded
                thread.folded_tokens = (own_tokens, row.tokens_original - sent_tokens if own_tokens else 0)
            prompt = (row.at_ms, row.upstream, row.request_model, sent.view.checkpoint_id)
            lifetimes, lifetime_seconds = call.facts.lifetimes, call.cache.lifetime_seconds
            thread.cache = extended_trail(thread.cache, prompt, usage_of(row), lifetimes, lifetime_seconds)
            if attempt.counted:
                sizer.calibrate(call, sent.view, _prompt_tokens(row, result))
        if result.outcome == "ok":
            call.facts.note_passed(sent.size)
        if late_overflow and not call.sizes.implied:
            resized = sizer.after_overflow(call, sent.view, sent.size, late_overflow)
            sizer.remember_limits(resized or call)
        self._services.threads.resize(thread, call.request.history)


def _as_sent(plan: Plan) -> Plan:
    """The plan that the provider saw. In shadow mode that is the original."""
    return Plan(plan.call, View(plan.call.request), plan.note) if plan.call.labels.shadow else plan


def _prompt_tokens(row: CallRecord, result: Result) -> int:
    """The provider's count of the request itself. 0 where a server-side tool has made that unknowable."""
    if result.reply and result.reply.prompt_tokens is not None:
        return result.reply.prompt_tokens
    return 0 if row.web_searches else row.input_tokens
