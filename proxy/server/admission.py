"""Let a call past the stops, the budgets and the guard on held keys, or refuse it."""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from proxy.call import Call
from proxy.compactor import Plan
from proxy.faults import contained
from proxy.ledger.budgets import WAIT_SECONDS, Demand, NoRoomYet
from proxy.ledger.rows import Result
from proxy.server.account import CallAccount
from proxy.server.attempt import Attempt, UnparsedBody, describe
from proxy.server.inbound import Inbound
from proxy.server.refusal import ProxyError
from proxy.server.services import Services
from proxy.settings.model import matches
from proxy.wire.headers import NO_RETRY, RETRY_SOON
from proxy.wire.other_routes import is_model_call, object_in_path, objects_in_body

_UNKNOWN_WINDOW_TOKENS = 200_000
_LONG_CACHE_SECONDS = (3600, 43_200)  # the lifetimes for which a write costs extra

_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
_REMEDY = 'To open a route to every client, add it to open_routes, as in open_routes = ["GET /files"].'


async def admit(services: Services, account: CallAccount, plan: Plan | UnparsedBody) -> None:
    """Reserve what a plan can cost. Raises ProxyError."""
    if not (account.config.settings.budgets or await account.stop_in_force()):
        return
    attempt = describe(plan, services.counter)
    if isinstance(plan, UnparsedBody):
        await admit_demand(account, attempt, Demand(plan.tokens, *plan.reply_size))
    else:
        demand = _demand(plan.call, attempt.prompt.tokens_forwarded)
        wait_seconds = min(WAIT_SECONDS, plan.call.wait_until - time.perf_counter())
        await admit_demand(account, attempt, demand, wait_seconds)


async def admit_demand(
    account: CallAccount, attempt: Attempt, demand: Demand, wait_seconds: float = WAIT_SECONDS
) -> None:
    """Reserve what so many tokens can cost. A call that is refused is booked. Raises ProxyError."""
    refusal = None if await account.stop_in_force() else await account.reserve(demand, wait_seconds)
    stopped = await account.stop_in_force()  # it may have come while the call waited
    if not (stopped or refusal):
        return
    why = stopped or str(refusal)
    attempt = replace(attempt, prompt=replace(attempt.prompt, tokens_forwarded=0))
    account.close(
        attempt, Result("refused", error_class="stopped" if stopped else "budget", error_message=why)
    )
    if not stopped and isinstance(refusal, NoRoomYet):  # not 429, which some agents never retry
        raise ProxyError(503, "budget_reserved", why, RETRY_SOON | account.reply_headers(attempt))
    raise ProxyError(429, "budget", why, NO_RETRY | account.reply_headers(attempt))


def _demand(call: Call, sent_tokens: int) -> Demand:
    """The most that a call can use. A stored history of unknown size may fill the window."""
    request, wire, stored_tokens = call.request, call.request.wire, call.stored_tokens
    if stored_tokens is None:
        stored_tokens = call.sizes.window_tokens or _UNKNOWN_WINDOW_TOKENS
    demand = Demand(sent_tokens + stored_tokens, request.reply_limit)
    with contained("reading what the call can cost"):
        lifetime_seconds = wire.cache_lifetime_seconds(request, writes_billed=False)
        return demand._replace(
            choices=wire.choices(request),
            service_tier=wire.service_tier(request),
            long_lived_cache=lifetime_seconds in _LONG_CACHE_SECONDS,
        )
    return demand


async def check_held_key(
    services: Services, inbound: Inbound, body: bytes, items: Iterable[str] = ()
) -> None:
    """Raise ProxyError unless a request that names these items may go with a key that Pleat holds."""
    http, route, caller = inbound.http, inbound.route, inbound.caller.name
    method = next(filter(None, map(http.headers.get, _OVERRIDES)), http.method)
    if any(matches(f"{method} {route.path}", opened) for opened in inbound.config.settings.open_routes):
        return
    if not (inbound.lane or (route.wire and method == "POST") or is_model_call(method, route.path)):
        await _check_object(services, method, object_in_path(route.path), caller)
    # An object that no caller made is the organisation's own, such as a shared vector store.
    # And an outage never fails a call to a model.
    if (named := {*objects_in_body(body), *items}) and not all(
        await services.objects.are_own(named, caller) or ()
    ):
        raise _refusal("This request refers to an object that another caller made.")


async def _check_object(services: Services, method: str, object_id: str | None, caller: str) -> None:
    """Raise ProxyError unless the route makes an object, or is about one of the caller's."""
    if not object_id:
        if object_id is None or method != "POST":
            raise _refusal("Pleat's key serves only calls to models, and the objects that you have made.")
        return
    is_own = await services.objects.are_own([object_id], caller)
    if is_own == [True]:
        return
    if is_own is None or (not is_own and services.accounting.queue.outage):
        message = "Pleat cannot tell whose object this is while its database is away. Try again."
        raise ProxyError(503, "database", message, RETRY_SOON)
    raise _refusal("You did not make this object through Pleat, so Pleat's key does not reach it.")


def _refusal(why: str) -> ProxyError:
    return ProxyError(403, "open_routes", f"{why} {_REMEDY}", NO_RETRY)
