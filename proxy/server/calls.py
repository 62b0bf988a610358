"""A call's path. Each stage returns a value for the next, and has a fallback for a fault of Pleat's."""

import asyncio
from collections.abc import Awaitable

from aiohttp import web
from msgspec.structs import replace

from proxy.call import Call
from proxy.compaction import View
from proxy.compactor import Plan
from proxy.faults import contained
from proxy.ledger.rows import Labels
from proxy.server.account import CallAccount
from proxy.server.admission import admit, check_held_key
from proxy.server.attempt import UnparsedBody, marked_body
from proxy.server.chains import Chain
from proxy.server.conversations import Placement
from proxy.server.forwarding import forward
from proxy.server.heartbeat import Heartbeat
from proxy.server.history_keys import audience_of
from proxy.server.holdout import as_in_own_group, in_group, plan_in_group
from proxy.server.inbound import Body, Inbound, compact_mode, route_upstream
from proxy.server.passing import pass_bytes
from proxy.server.refusal import ProxyError, over_limit
from proxy.server.relay import relay
from proxy.server.services import Services
from proxy.threads import Thread
from proxy.upstream.model_facts import ModelFacts
from proxy.upstream.target import Target
from proxy.wire.other_routes import end_users_in_body, reply_size_in_body
from proxy.wire.reader import OverLimit
from proxy.wire.request import Request, Unreadable, model_named_in
from proxy.wire.stored import has_chains, references_in

_INLINE_BYTES = 2**20  # a smaller body is read in a few milliseconds, even at first sight
_EARLY_BYTES = 4000  # so small a call need not wait for the prices and the vocabulary to load
_UNDECODABLE = "Pleat lends its key only to a body that it can read. Send it plain, or in gzip, br or zstd."


async def handle_call(services: Services, inbound: Inbound, body: Body) -> web.StreamResponse:
    request = await _parse(services, inbound, body.plain)
    target, labels = route_upstream(inbound, request.model, services.instance, _end_users(request, body))
    labels = await services.conversations.names.resolved(labels, inbound.http.headers)
    if target.upstream.key:
        if body.sent and not body.plain:
            raise ProxyError(415, "content_encoding", _UNDECODABLE)
        named = references_in(request) if isinstance(request, Request) and has_chains(inbound.wire) else {}
        await check_held_key(services, inbound, body.plain, named.values())
    if inbound.route.counts_tokens:
        return await _count_tokens(services, inbound, request, body.sent, target, labels)

    streamed = isinstance(request, Request) and request.stream and not inbound.lane
    with Heartbeat(inbound, labels.id, streamed=streamed) as heartbeat:
        try:
            chain = await _chain(services, inbound, body.plain, request, (target, labels))
            if chain:
                request, labels = chain.request, replace(labels, end_user=chain.end_user)
            plan, account = await _prepare(services, inbound, request, (target, labels), chain, heartbeat)
            with account:
                await admit(services, account, plan)
                sent = await forward(services, inbound, account, target, body.sent, plan, heartbeat)
                return await relay(inbound, account, *sent, heartbeat)
        except ProxyError as refusal:
            if not heartbeat.begun:
                raise
            return await heartbeat.end_with(refusal.status, refusal.body(inbound.wire), is_error=True)


def _end_users(request: Request | UnparsedBody, body: Body) -> list[str]:
    """Those that the request's fields name. Fallback: none."""
    with contained("reading the request"):
        if isinstance(request, Request):
            return request.wire.end_users(request)
        return end_users_in_body(body.plain)
    return []


async def _chain(
    services: Services,
    inbound: Inbound,
    body: bytes,
    request: Request | UnparsedBody,
    routed: tuple[Target, Labels],
) -> Chain | None:
    """Put together a history that the provider keeps. Fallback: the call goes on as it came."""

    def parse(whole: bytes, end_user: str) -> Awaitable[Request | UnparsedBody]:
        return _parse(services, replace(inbound, end_user=end_user), whole)

    if has_chains(inbound.wire):
        with contained("finding the stored history"):
            return await services.chains.follow(inbound, body, request, routed, services.reader, parse)
    return None


async def _prepare(
    services: Services,
    inbound: Inbound,
    request: Request | UnparsedBody,
    routed: tuple[Target, Labels],
    chain: Chain | None,
    heartbeat: Heartbeat,
) -> tuple[Plan | UnparsedBody, CallAccount]:
    """What to forward, and the account that it is booked to."""
    target, labels = routed
    if isinstance(request, UnparsedBody):
        return request, CallAccount(services, inbound.config, labels, inbound.started, chain=chain)
    stored_tokens: int | None = 0
    with contained("finding the stored history"):
        labels, stored_tokens = await services.objects.continued(request, labels)
    call = _follow(services, inbound, request, target, labels)
    call = replace(call, stored_tokens=stored_tokens, wait_until=heartbeat.wait_until)
    call, placement = await _place(services, call)
    if inbound.config.settings.add_cache_markers:
        call = await _add_markers(
            services, inbound, call, starts_conversation=bool(placement and placement.start)
        )
    plan, shadow = await _shadow(services, call) if labels.shadow else (await _plan(services, call), None)
    if chain and chain.why_not:
        plan = replace(plan, note=f"{plan.note}, and {chain.why_not}")
    labels = plan.call.labels
    return plan, CallAccount(services, inbound.config, labels, inbound.started, placement, shadow, chain)


async def _parse(services: Services, inbound: Inbound, body: bytes) -> Request | UnparsedBody:
    """Locate and hash the messages. Fallback: the body goes as it is, so that the provider answers."""
    if len(body) > _EARLY_BYTES and not services.loaded.is_set():
        await services.loaded.wait()
    why, limit = "Pleat failed to read the request", None
    with contained("reading the request"):
        try:
            if len(body) > _INLINE_BYTES:
                return await asyncio.to_thread(_read, services, inbound, body)
            return _read(services, inbound, body)
        except Unreadable as unreadable:
            why = str(unreadable)
        except OverLimit as over:
            limit = over.setting
    if limit:
        raise over_limit(400, limit, getattr(inbound.config.settings, limit))
    return UnparsedBody(
        model_named_in(body), len(body) // 4, why, inbound.route.info.stream, reply_size_in_body(body)
    )


def _read(services: Services, inbound: Inbound, body: bytes) -> Request:
    headers = inbound.http.headers
    request = services.reader.read(inbound.wire, body, inbound.caller.seed, inbound.route.info, headers)
    request.history.audience = audience_of(request, inbound.tag, headers, inbound.end_user)
    return request


def _follow(services: Services, inbound: Inbound, request: Request, target: Target, labels: Labels) -> Call:
    """The call, with what is known of its model, its thread and its cache. Fallback: nothing is known."""
    config, mode = inbound.config, compact_mode(inbound)
    with contained("finding the thread"):
        facts = services.models.facts(target, labels.request_model, labels.caller)
        thread = services.threads.follow(request, labels.conversation, keeps=not inbound.route.counts_tokens)
        call = Call(request, target, labels, config, thread, facts, mode)
        if not (trail := thread.cache):
            return call
        stated_seconds = request.wire.cache_lifetime_seconds(request, writes_billed=trail.writes_billed)
        lifetime_seconds = stated_seconds or config.settings.cache_lifetime_seconds
        return replace(
            call, cache=trail.outlook(labels.at_ms, labels.upstream, labels.request_model, lifetime_seconds)
        )
    return Call(request, target, labels, config, Thread(), ModelFacts(), mode)


async def _place(services: Services, call: Call) -> tuple[Call, Placement | None]:
    """Find the call's conversation, and its group in the hold-out.

    Fallback: none, unless a header names one.
    """
    placement = None
    with contained("finding the conversation"):
        call, placement = await services.conversations.place(call, services.folder)
        call = await in_group(services.gateway, call, placement.conversation, is_new=bool(placement.start))
    return call, placement


async def _add_markers(
    services: Services, inbound: Inbound, call: Call, *, starts_conversation: bool
) -> Call:
    """Go on as if the client had sent cache markers. Fallback: without them."""
    with contained("adding cache markers"):
        body = marked_body(call, starts_conversation=starts_conversation)
        if body and isinstance(request := await _parse(services, inbound, body), Request):
            request.before_markers, request.history.parsed = call.request, call.thread.parsed
            return replace(call, request=request)
    return call


async def _plan(services: Services, call: Call) -> Plan:
    """Measure the call, and decide what to forward. Fallback: the original."""
    with contained("compaction"):
        if await services.accounting.stops.refusal(call.labels):
            # A checkpoint made now would get no summary, and would still be in use after the resume.
            return Plan(call, View(call.request), "none: stopped")
        call = await services.sizer.measure(call)
        return await (
            plan_in_group(services.engine, call) if call.labels.holdout_group else services.engine.plan(call)
        )
    with contained("the books"):
        services.accounting.events.raise_once(
            "compaction_fallback", call.labels.id, call.labels, method="none", reason="a fault"
        )
    return Plan(call, View(call.request), "none: compaction failed; see Pleat's log")


async def _shadow(services: Services, call: Call) -> tuple[Plan, asyncio.Task[Plan]]:
    """Forward the original, and plan beside the call for its row alone."""
    with contained("counting"):
        call = await services.sizer.estimate(call)
    imagined = _plan(services, replace(call, simulates_summaries=call.settings.buys_summaries))
    return Plan(call, View(call.request), "none: shadow mode"), asyncio.create_task(imagined)


async def _count_tokens(
    services: Services,
    inbound: Inbound,
    request: Request | UnparsedBody,
    data: bytes,
    target: Target,
    labels: Labels,
) -> web.StreamResponse:
    """Have the provider count what would be forwarded. Fallback: it counts the original."""
    if isinstance(request, Request) and not labels.shadow:
        call = _follow(services, inbound, request, target, labels)
        with contained("compaction"):
            if name := labels.conversation or call.thread.conversation:
                call = replace(call, labels=replace(labels, conversation=name))
                call = await in_group(
                    services.gateway, call, services.conversations.named(name), is_new=False
                )
            view = await services.engine.preview(as_in_own_group(await services.sizer.measure(call)))
            if view.checkpoint:
                data, target = view.body(), target.unencoded()
    with CallAccount(services, inbound.config, labels, inbound.started) as account:
        return await pass_bytes(services, inbound, account, target, data)
