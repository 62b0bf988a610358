"""Let a call past the stops and the budgets, or refuse it."""

import time

from msgspec.structs import replace

from proxy.call import Call
from proxy.compactor import Plan
from proxy.faults import contained
from proxy.server.account import CallAccount
from proxy.server.attempt import Attempt, UnparsedBody, describe
from proxy.server.refusal import ProxyError
from proxy.server.services import Services
from proxy.spend.budgets import WAIT_SECONDS, Demand, NoRoomYet
from proxy.spend.rows import Result
from proxy.wire.headers import NO_RETRY, RETRY_SOON

_UNKNOWN_WINDOW_TOKENS = 200_000
_LONG_CACHE_SECONDS = (3600, 43_200)  # the lifetimes for which a write costs extra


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
