"""A call's path: read, fingerprint, find a checkpoint, decide, render, forward, relay, record."""

import asyncio

from aiohttp import web

from proxy.compaction.call import Call, CompactMode, Plan
from proxy.compaction.checkpoint.view import View
from proxy.conversations import ConversationState, task_id
from proxy.faults import contained
from proxy.server.bodies import Body
from proxy.server.exchange import Exchange
from proxy.server.forwarding import forward
from proxy.server.passing import pass_bytes
from proxy.server.refusal import Refusal, over_limit
from proxy.server.relay import relay
from proxy.wire.reader import OverLimit
from proxy.wire.request import Request
from proxy.wire.spans import Unreadable, model_named_in

_THREAD_BYTES = 2**20  # a smaller body is read in a few milliseconds, even at first sight
_EARLY_BYTES = 4000  # so small a call need not wait for the prices and the vocabulary to load
_WISHES: dict[str, CompactMode] = {"": "", "auto": "", "off": "off", "force": "force"}


async def handle_call(exchange: Exchange) -> web.StreamResponse:
    body = Body(exchange.services.inflight, exchange.services.settings)
    try:
        await body.read(exchange.http)
        request = exchange.request = await _fingerprint(exchange, body)
        exchange.aim(request.model if request else model_named_in(body.plain))
        if exchange.route.counts_tokens:
            return await _count_tokens(exchange, request, body)
        if request:
            await _decide(exchange, request)
        await exchange.reserve(request.reply_limit if request else 0)
        incoming = await forward(exchange, body)
        return await relay(exchange, incoming)
    finally:
        body.release()
        exchange.abandon()


async def _fingerprint(exchange: Exchange, body: Body) -> Request | None:
    """None for a body that Pleat cannot read. That is forwarded as it is, so that the provider answers."""
    services, why = exchange.services, "Pleat failed to read the request"
    if len(body.plain) > _EARLY_BYTES and not services.loaded.is_set():
        await services.loaded.wait()
    setting, arguments = None, (exchange.wire, body.plain, exchange.caller.seed, exchange.route.info)
    with contained("reading the request"):
        try:
            if len(body.plain) > _THREAD_BYTES:
                return await asyncio.to_thread(services.reader.read, *arguments)
            return services.reader.read(*arguments)
        except Unreadable as unreadable:
            why = str(unreadable)
        except OverLimit as over:
            setting = over.setting
    if setting:
        raise over_limit(400, setting, getattr(services.settings, setting))
    exchange.row.compaction = f"none: {why}"
    exchange.row.tokens_original = exchange.row.tokens_forwarded = len(body.plain) // 4
    return None


async def _decide(exchange: Exchange, request: Request) -> None:
    services, row, history = exchange.services, exchange.row, request.history
    wish = _wish(exchange)
    with contained("finding the conversation"):
        session = await services.sessions.find(history, row.at_ms)
        row.task, row.turn = task_id(history), len(history.turn_starts) + 1
        call = exchange.call = _call(exchange, request, session, wish)
        if row.shadow:
            exchange.plan = Plan.unchanged(View(request), "shadow mode")
            await services.engine.measuring.count_for_budgets(call)
            exchange.shadow_plan = asyncio.create_task(_plan(exchange, call))
        else:
            exchange.plan = await _plan(exchange, call)


def _call(exchange: Exchange, request: Request, session: ConversationState, wish: CompactMode) -> Call:
    row = exchange.row
    row.conversation = row.conversation or session.conversation
    own = exchange.services.model_settings(row.request_model, row.upstream)
    return Call(request, exchange.target, row, own, session, wish)


async def _plan(exchange: Exchange, call: Call) -> Plan:
    with contained("compaction"):
        return await exchange.services.engine.plan(call)
    exchange.services.books.events.raise_once(
        "compaction_fallback", call.row.id, call.row, method="none", reason="a fault"
    )
    return Plan.unchanged(View(call.request), "compaction failed; see Pleat's log")


async def _count_tokens(exchange: Exchange, request: Request | None, body: Body) -> web.StreamResponse:
    """Have the provider count what would be forwarded."""
    services, data, wish = exchange.services, body.sent, _wish(exchange)
    if request:
        with contained("compaction"):
            view = await services.engine.preview(
                _call(exchange, request, services.sessions.peek(request.history), wish)
            )
            if view.checkpoint:
                data = view.body()
                exchange.target.headers.popall("content-encoding", None)
    return await pass_bytes(exchange, data)


def _wish(exchange: Exchange) -> CompactMode:
    wish = _WISHES.get(exchange.http.headers.get("x-pleat-compact", "").strip().lower())
    if wish is None:
        raise Refusal(
            400, "x-pleat-compact", "The header x-pleat-compact must be off or force, or be left out."
        )
    return wish
