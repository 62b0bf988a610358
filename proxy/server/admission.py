"""Let a call past the stops and the budgets, or refuse it."""

from msgspec.structs import replace

from proxy.compaction import Plan
from proxy.server.account import CallAccount
from proxy.server.attempt import Attempt, Unread, describe
from proxy.server.refusal import Refusal
from proxy.server.services import Services
from proxy.spend.rows import Result
from proxy.wire.headers import NO_RETRY


async def admit(services: Services, account: CallAccount, plan: Plan | Unread) -> None:
    """Reserve what a plan can cost. Raises Refusal."""
    if account.config.settings.budgets or await account.stop_in_force():
        attempt = describe(plan, services.counter)
        reply_limit = plan.call.request.reply_limit if isinstance(plan, Plan) else 0
        await admit_tokens(account, attempt, attempt.prompt.tokens_forwarded, reply_limit)


async def admit_tokens(account: CallAccount, attempt: Attempt, input_tokens: int, reply_limit: int) -> None:
    """Reserve what so many tokens can cost. A call that is refused is booked. Raises Refusal."""
    stopped = await account.stop_in_force()
    if why := stopped or await account.reserve(input_tokens, reply_limit):
        attempt = replace(attempt, prompt=replace(attempt.prompt, tokens_forwarded=0))
        account.close(
            attempt, Result("refused", error_class="stopped" if stopped else "budget", error_message=why)
        )
        raise Refusal(429, "budget", why, NO_RETRY | account.reply_headers(attempt))
