"""Send a call upstream, and again in another form where the provider's refusal is Pleat's to mend."""

import asyncio
import random
import time
from collections.abc import Mapping

from proxy.call import Call
from proxy.compaction import View
from proxy.compactor import Plan
from proxy.faults import contained
from proxy.ledger.rows import Result, SentPrompt
from proxy.server.account import CallAccount
from proxy.server.attempt import (
    Attempt,
    RenderedBody,
    UnparsedBody,
    describe,
    refused_by_provider,
    render,
    unanswered,
    without_added_markers,
)
from proxy.server.heartbeat import Heartbeat
from proxy.server.inbound import Inbound
from proxy.server.receiving import Response, peek, receive
from proxy.server.refusal import unreachable
from proxy.server.relay import passed_headers
from proxy.server.services import Services
from proxy.upstream.client import NotifyingBody, TransportError
from proxy.upstream.failures import Failure, classify, retry_delay_seconds
from proxy.upstream.target import Target
from proxy.wire import Wire
from proxy.wire.errors import ProviderError

_MOST_ATTEMPTS = 7
_SMALL_TOKENS, _LARGE_TOKENS = 1000, 16_000
_SHORT_PEEK_SECONDS, _LONG_PEEK_SECONDS = 2, 30
_SDK_RETRIES = 2
_WHOLE_REPLY_BYTES = 2**24  # its items are wanted for the books and the transcript, and may hold images

# Chat templates fail with 500, streams with 200, and rate caps with 429.
_REFUSAL_STATUSES = (200, 400, 413, 422, 429, 500)
_UNEXPLAINED_STATUSES = (200, 400, 422)


async def forward(
    services: Services,
    inbound: Inbound,
    account: CallAccount,
    target: Target,
    original: bytes,
    plan: Plan | UnparsedBody,
    heartbeat: Heartbeat,
) -> tuple[Attempt, Response]:
    """The last attempt and its response, of which the client has seen only pings. Raises ProxyError."""
    account.mark_forwarded()
    may_change = isinstance(plan, Plan) and not plan.call.only_monitors
    may_ask = may_change and isinstance(plan, Plan) and not plan.call.facts.refuses_usage_option
    recovery, retries, chain = Recovery(services), 0, account.chain
    shorten = chain.to_send if chain and may_change else None
    was_mended = markers_refused = False
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        rendered = render(plan, original, may_ask_for_usage=may_ask, shorten=shorten)
        sent_to = target if rendered.body is original else target.unencoded()
        attempt, response = await _send(services, inbound, account, sent_to, rendered, heartbeat)
        error = response.error
        if not (error and attempts_left and attempt.plan):
            break
        refused, next_plan = refused_by_provider(attempt, response.http, error, response.reply), None
        mendable = response.http.status in _REFUSAL_STATUSES or response.error_class == Failure.OVERFLOW
        try:
            if mendable and rendered.asks_for_usage and error.refuses_usage_option:
                may_ask, next_plan = False, plan
            elif response.error_class == Failure.VALIDATION and (
                next_plan := without_added_markers(attempt.plan)
            ):
                markers_refused = error.refuses_markers
            elif mendable:
                heartbeat.resume()
                next_plan = await recovery.next_plan(attempt.plan, response, error)
            was_mended |= bool(next_plan)
            if not next_plan and heartbeat.begun and await _waited_to_retry(response, retries):
                next_plan, retries = plan, retries + 1
        except BaseException:  # the client has left
            response.http.close()
            account.close(attempt, refused)
            raise
        if next_plan is None:
            break
        plan = next_plan
        response.http.close()
        account.record_refused(attempt, refused)
        if chain:
            chain.note_refusal(on_socket=bool(inbound.lane))

    try:
        if attempt.plan and was_mended and not response.error:
            await recovery.succeeded(attempt.plan)
            facts = attempt.plan.call.facts
            facts.refuses_usage_option |= not may_ask
            facts.refuses_markers |= markers_refused
        await account.wait_until_findable()
    except BaseException:  # the client has left, and the provider will still bill
        response.http.close()
        account.close(attempt, Result("partial", response.http.status, reply=response.reply))
        raise
    return attempt, response


async def _waited_to_retry(response: Response, retries_done: int) -> bool:
    """Retry as the client's SDK would have, had the error's status still been able to reach it."""
    http, error = response.http, response.error
    if (
        not error
        or http.status == 200
        or retries_done >= _SDK_RETRIES
        or not classify(http.status, error).retryable
    ):
        return False
    delay = retry_delay_seconds(retries_done, http.headers, time.time(), random.random())
    await asyncio.sleep(delay or 0)
    return delay is not None


async def _send(
    services: Services,
    inbound: Inbound,
    account: CallAccount,
    target: Target,
    rendered: RenderedBody,
    heartbeat: Heartbeat,
) -> tuple[Attempt, Response]:
    """Send one attempt. If it gets no whole answer, the call is booked here."""
    plan, wire, status = rendered.plan, inbound.wire, 0
    described: list[Attempt] = []

    def attempt() -> Attempt:
        """Describe it once the body has gone, so that the counting is done while the provider works."""
        if not (described and described[-1].counted):
            described.append(describe(plan, services.counter))
        return described[-1]

    try:
        heartbeat.forwarding()
        http = await (inbound.lane or services.client).send(target, NotifyingBody(rendered.body, attempt))
        status, sent = http.status, attempt()
        account.note_reply(http.headers)
        peek_seconds, started = _peek_seconds(sent.prompt), time.monotonic()
        response = await receive(
            wire,
            http,
            streamed=plan.call.request.stream if isinstance(plan, Plan) else plan.stream,
            hide_usage=rendered.asks_for_usage,
            peek_seconds=heartbeat.hold_seconds(peek_seconds),
            whole_bytes=_WHOLE_REPLY_BYTES,
            whole_stream=inbound.keeps_whole_stream,
        )
        if response.undecided and peek_seconds == _LONG_PEEK_SECONDS:
            headers = passed_headers(http, decoded=True)
            headers.update(account.reply_headers(sent))
            response = await _peek_on(wire, response, heartbeat, headers, started + peek_seconds)
        return sent, response
    except TransportError as fault:
        account.close(attempt(), unanswered(status, fault))
        raise unreachable(target, fault, account.reply_headers(attempt())) from None
    except BaseException:  # the client has left
        account.close(attempt(), Result("partial", status))
        raise


async def _peek_on(
    wire: Wire, response: Response, heartbeat: Heartbeat, headers: Mapping[str, str], until: float
) -> Response:
    """Go on looking for an overflow, for as long as the client can be given all that has come."""
    try:
        while response.tap and response.undecided and heartbeat.says_nothing(response.head):
            if (seconds := until - time.monotonic()) <= 0:
                break
            await heartbeat.write(response.head, headers)
            response = await peek(wire, response.http, response.tap, heartbeat.hold_seconds(seconds))
    except BaseException:
        response.http.close()
        raise
    return response


def _peek_seconds(prompt: SentPrompt) -> float:
    """How long to hold a stream back to catch an overflow: the longer, the likelier one is."""
    if prompt.tokens_forwarded <= _SMALL_TOKENS:
        return 0
    likely = prompt.tokens_forwarded > max(_LARGE_TOKENS, 0.7 * prompt.window_tokens)
    return _LONG_PEEK_SECONDS if likely else _SHORT_PEEK_SECONDS


class Recovery:
    """The search for a form of one call that the provider takes: smaller, repaired, or the original."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._tried_repair = self._original_refused = self._repeated = False
        self._before_guess: Call | None = None
        """The call as it was sized before its one smaller try for a refusal of unknown wording."""
        self._suspect: Plan | None = None
        """A plan whose checkpoint has served before, and which the original has now replaced."""

    async def next_plan(self, plan: Plan, response: Response, error: ProviderError) -> Plan | None:
        """The plan to try after a refusal. Fallback: none, and the client gets the refusal."""
        status = response.http.status
        overflow = error.overflow if response.error_class == Failure.OVERFLOW else None
        unexplained = status == 413 or (status in _UNEXPLAINED_STATUSES and not error.recognised)
        invalid = status != 429 and (error.about_history or error.unbound_thinking)
        self._original_refused |= not plan.view.checkpoint
        with contained("recovering from a refusal"):
            engine, sizer, call = self._services.engine, self._services.sizer, plan.call
            if call.labels.shadow or not engine.may_change(call):
                return None
            # Many such errors pass by themselves, and nothing should be folded or given up for those.
            is_ours = plan.is_untried or (unexplained and sizer.after_unknown_refusal(call, plan.size))
            if unexplained and status != 413 and is_ours and not self._repeated:
                self._repeated = True
                return plan
            # A checkpoint that was made as a cure, and cured nothing, must not outlive the call either.
            in_vain = bool(call.sizes.implied) and response.error_class == Failure.VALIDATION
            if plan.is_untried and (overflow or unexplained or invalid or in_vain):
                await engine.reject(plan)
            if overflow or unexplained:
                await self._services.counter.count(call.request)
            if overflow:
                resized = sizer.after_overflow(call, plan.view, plan.size, overflow)
                return await engine.shrink(resized, plan.view) if resized else None
            if unexplained and not self._before_guess:
                resized = sizer.after_unknown_refusal(call, plan.size, about_bytes=status == 413)
                if resized and (smaller := await engine.shrink(resized, plan.view)):
                    self._before_guess = call
                    return smaller
            if invalid or (unexplained and status != 413 and plan.is_untried and not self._original_refused):
                return await self._other_form(plan, error)
        return None

    async def succeeded(self, plan: Plan) -> None:
        """Keep what the last try has shown. An error can mislead, so only a cure that worked counts."""
        with contained("learning from a refusal"):
            is_guess = self._repeated and bool(self._before_guess)
            self._services.sizer.remember_limits(plan.call, needs_confirming=is_guess)
            if self._suspect and not plan.view.checkpoint:
                await self._services.engine.reject(self._suspect)

    async def _other_form(self, plan: Plan, error: ProviderError) -> Plan | None:
        """A repaired checkpoint or the original, for a refusal that is not about size."""
        call = self._before_guess or plan.call
        original = Plan.unchanged(call, View(call.request), "the provider refused the compacted form")
        may_go_back = bool(plan.view.checkpoint) and not self._original_refused and original.fits
        # A checkpoint that has served is seldom at fault, so the original is the better test of it.
        ours = plan.is_untried or (bool(plan.view.checkpoint) and not may_go_back)
        if not self._tried_repair and (ours or error.unbound_thinking):
            self._tried_repair = True
            if repaired := await self._services.engine.repair(call):
                return repaired
        if may_go_back and not plan.is_untried:
            self._suspect = plan
        return original if may_go_back else None
