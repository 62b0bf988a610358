"""Send a call upstream, and again in another form where the provider's refusal is Pleat's to mend."""

from proxy.compaction import Plan
from proxy.server.account import CallAccount
from proxy.server.attempt import Attempt, Rendered, Unread, describe, render
from proxy.server.receiving import Response, receive
from proxy.server.recovery import REFUSAL_STATUSES, Recovery
from proxy.server.refusal import unreachable
from proxy.server.services import Services
from proxy.spend.rows import Result, SentPrompt
from proxy.upstream.client import NotifyingBody, TransportError
from proxy.upstream.failures import classify_exception
from proxy.upstream.target import Target
from proxy.wire import Wire

_MOST_ATTEMPTS = 6
_SMALL_TOKENS, _LARGE_TOKENS = 1000, 16_000
_SHORT_PEEK_SECONDS, _LONG_PEEK_SECONDS = 2, 30


async def forward(
    services: Services, account: CallAccount, wire: Wire, target: Target, original: bytes, plan: Plan | Unread
) -> tuple[Attempt, Response]:
    """The last attempt and its response, of which the client has seen nothing. Raises Refusal."""
    account.mark_forwarded()
    upstream = account.labels.upstream
    may_ask, recovery = upstream not in services.without_usage_option, Recovery(services)
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        rendered = render(plan, original, may_ask_for_usage=may_ask)
        sent_to = target if rendered.body is original else target.unencoded()
        attempt, response = await _send(services, account, wire, sent_to, rendered)
        error = response.error
        if not (error and attempts_left and attempt.plan and response.http.status in REFUSAL_STATUSES):
            break
        refused = Result("error", response.http.status, response.error_class)
        if rendered.asks_for_usage and error.refuses_usage_option:
            may_ask = False
        else:
            try:
                next_plan = await recovery.next_plan(attempt.plan, response, error)
            except BaseException:  # the client has left
                response.http.close()
                account.close(attempt, refused)
                raise
            if next_plan is None:
                break
            plan = next_plan
        response.http.close()
        account.record_refused(attempt, refused)

    if attempt.plan and not response.error and attempts_left < _MOST_ATTEMPTS - 1:
        await recovery.succeeded(attempt.plan)
        if not may_ask:
            services.without_usage_option.add(upstream)
    return attempt, response


async def _send(
    services: Services, account: CallAccount, wire: Wire, target: Target, rendered: Rendered
) -> tuple[Attempt, Response]:
    """Send one attempt. If it gets no whole answer, the call is booked here."""
    plan, status = rendered.plan, 0
    described: list[Attempt] = []

    def attempt() -> Attempt:
        """Describe it once the body has gone, so that the counting is done while the provider works."""
        if not (described and described[-1].counted):
            described.append(describe(plan, services.counter))
        return described[-1]

    try:
        http = await services.client.send(target, NotifyingBody(rendered.body, attempt))
        status, sent = http.status, attempt()
        return sent, await receive(
            wire,
            http,
            streamed=isinstance(plan, Plan) and plan.call.request.stream,
            hide_usage=rendered.asks_for_usage,
            peek_seconds=_peek_seconds(sent.prompt),
        )
    except TransportError as fault:
        failure = str(classify_exception(fault))
        account.close(attempt(), Result("incomplete" if status == 200 else "error", status, failure))
        raise unreachable(target, fault, account.reply_headers(attempt())) from None
    except BaseException:  # the client has left
        account.close(attempt(), Result("partial", status))
        raise


def _peek_seconds(prompt: SentPrompt) -> float:
    """How long to hold a stream back to catch an overflow: the longer, the likelier one is."""
    if prompt.tokens_forwarded <= _SMALL_TOKENS:
        return 0
    likely = prompt.tokens_forwarded > max(_LARGE_TOKENS, 0.7 * prompt.window_tokens)
    return _LONG_PEEK_SECONDS if likely else _SHORT_PEEK_SECONDS
