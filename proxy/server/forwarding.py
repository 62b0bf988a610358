"""Send a call upstream, and again in another form where the provider's refusal is Pleat's to mend."""

import time

from proxy.compaction.call import Call, Plan
from proxy.compaction.checkpoint.view import View
from proxy.faults import contained
from proxy.server.bodies import Body
from proxy.server.exchange import Exchange
from proxy.server.relay import Incoming, receive
from proxy.store.records import CallRecord
from proxy.upstream.client import TransportError, Watched
from proxy.upstream.target import Target
from proxy.wire.errors import ProviderError

_MOST_ATTEMPTS = 6
_SMALL_TOKENS, _LARGE_TOKENS = 1000, 16_000
_SHORT_PEEK_SECONDS, _LONG_PEEK_SECONDS = 2, 30
_REFUSALS = (200, 400, 413, 422, 500)  # chat templates fail with 500, and streams with 200


async def forward(exchange: Exchange, body: Body) -> Incoming:
    """Returns before the client has seen a byte. Raises Refusal if the upstream cannot be reached."""
    exchange.row.added_us = int((time.perf_counter() - exchange.started) * 1e6)
    services = exchange.services
    may_ask, tried = exchange.row.upstream not in services.without_usage_option, set[str]()
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        incoming, asked_for_usage = await _send(exchange, body, may_ask and "usage" not in tried)
        error, call, plan = incoming.error, exchange.call, exchange.plan
        if not (error and attempts_left and call and plan and exchange.row.status in _REFUSALS):
            break
        if asked_for_usage and error.refuses_usage_option:
            tried.add("usage")
        elif (plan := await _mended(exchange, call, plan, error, tried)) is None:
            break
        incoming.response.close()
        exchange.book_attempt()
        exchange.change_plan(plan)
    # An error can quote the request or mean something else, so only a cure that worked is remembered.
    if call and not incoming.error:
        with contained("learning the window"):
            services.engine.measuring.keep_lesson(call)
        if "usage" in tried:
            services.without_usage_option.add(exchange.row.upstream)
    return incoming


async def _send(exchange: Exchange, body: Body, may_ask_for_usage: bool) -> tuple[Incoming, bool]:
    services, request, plan, target = exchange.services, exchange.request, exchange.plan, exchange.target
    data, changes = body.sent, {}
    if request:
        with contained("rendering"):
            changes = request.wire.usage_changes(request) if may_ask_for_usage else {}
            view = plan.view if plan else View(request)
            data = view.body(changes) if changes or view.checkpoint else data
    if data is not body.sent and "content-encoding" in target.headers:
        target = Target(target.upstream, target.url, target.headers.copy())
        del target.headers["content-encoding"]
    exchange.sending = True
    try:
        response = await services.client.send(target, Watched(data, exchange.enter_sizes))
        exchange.enter_sizes()
        streamed, asked = bool(request and request.stream), bool(changes)
        peek = _peek_seconds(exchange.row)
        return await receive(
            exchange, response, streamed=streamed, hide_usage=asked, peek_seconds=peek
        ), asked
    except TransportError as fault:
        exchange.enter_sizes()
        raise exchange.unreachable(fault) from None


def _peek_seconds(row: CallRecord) -> float:
    """The likelier an overflow, the longer it is worth holding a stream back to catch one."""
    if row.tokens_forwarded <= _SMALL_TOKENS:
        return 0
    likely = row.tokens_forwarded > max(_LARGE_TOKENS, 0.7 * row.window_tokens)
    return _LONG_PEEK_SECONDS if likely else _SHORT_PEEK_SECONDS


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
