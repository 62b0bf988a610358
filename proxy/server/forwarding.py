"""Send a call upstream, and again in another form where the provider's refusal is Pleat's to mend."""

import time

from proxy.compaction.call import Call, Plan
from proxy.compaction.fallback import contained
from proxy.compaction.view import View
from proxy.server.bodies import Body
from proxy.server.exchange import Exchange
from proxy.server.relay import Incoming, receive
from proxy.upstream.client import TransportError, Watched
from proxy.upstream.target import Target
from proxy.wire.errors import ProviderError

_MOST_ATTEMPTS = 6
_MAY_OVERFLOW_TOKENS = 1000
_REFUSALS = (200, 400, 413, 422, 500)  # chat templates fail with 500, and streams with 200


async def forward(exchange: Exchange, body: Body) -> Incoming:
    """Returns before the client has seen a byte. Raises Refusal if the upstream cannot be reached."""
    exchange.row.added_us = int((time.perf_counter() - exchange.started) * 1e6)
    tried: set[str] = set()
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        incoming, asked_for_usage = await _send(exchange, body)
        error = incoming.error
        if not (
            error and attempts_left and exchange.call and exchange.plan and exchange.row.status in _REFUSALS
        ):
            break
        if asked_for_usage and error.refuses_usage_option:
            exchange.services.without_usage_option.add(exchange.row.upstream)
            plan: Plan | None = exchange.plan
        else:
            plan = await _mended(exchange, exchange.call, exchange.plan, error, tried)
        if plan is None:
            break
        incoming.response.close()
        exchange.book_attempt()
        exchange.plan = plan
    return incoming


async def _send(exchange: Exchange, body: Body) -> tuple[Incoming, bool]:
    services, call, plan, target = exchange.services, exchange.call, exchange.plan, exchange.target
    data, changes = body.sent, {}
    if call and plan:
        with contained("rendering"):
            if exchange.row.upstream not in services.without_usage_option:
                changes = call.request.wire.usage_changes(call.request)
            if changes or plan.view.checkpoint:
                data = plan.view.body(changes)
    if data is not body.sent and "content-encoding" in target.headers:
        target = Target(target.upstream, target.url, target.headers.copy())
        del target.headers["content-encoding"]
    exchange.sending = True
    if call:
        call.counted = False  # this form of it
    try:
        response = await services.client.send(target, Watched(data, exchange.enter_sizes))
        if not (call and call.counted):
            exchange.enter_sizes()
        streamed, asked = bool(call and call.request.stream), bool(changes)
        peek = exchange.row.tokens_forwarded > _MAY_OVERFLOW_TOKENS
        return await receive(exchange, response, streamed=streamed, hide_usage=asked, peek=peek), asked
    except TransportError as fault:
        exchange.enter_sizes()
        raise exchange.unreachable(fault) from None


async def _mended(
    exchange: Exchange, call: Call, plan: Plan, error: ProviderError, tried: set[str]
) -> Plan | None:
    engine, ours = exchange.services.engine, plan.view.checkpoint and error.about_history
    exchange.sending = False
    with contained("recovering from a refusal"):
        if error.overflow:
            return await engine.after_overflow(call, plan, error.overflow)
        if "repair" not in tried and (error.unbound_thinking or (ours and plan.switched)):
            tried.add("repair")
            if repaired := await engine.repaired(call, plan):
                return repaired
        fits = not call.window_tokens or exchange.row.tokens_original <= call.window_tokens
        if ours and fits:
            return Plan.unchanged(View(call.request), "the provider refused the compacted form")
    return None
