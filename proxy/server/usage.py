"""The usage that no provider reported: of a call that broke off, and of the call that was not made."""

from dataclasses import replace

from proxy.compactor import Plan
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.history.estimate import estimate_tokens
from proxy.server.attempt import Attempt
from proxy.spend.rows import Result
from proxy.spend.savings import Comparison, counterfactual
from proxy.upstream.prompt_cache import TELLING_TOKENS
from proxy.wire import Wire
from proxy.wire.reply import Reply, Usage

_COUNTED_REPLY_CHARS = 50_000


def estimated_usage(wire: Wire, attempt: Attempt, result: Result, count: Count) -> Usage | None:
    """What the provider will bill, where it did not get to say. None if it did, or if it did no work."""
    reply = result.reply or Reply(output_counted=False)
    reported = reply.usage or Usage()
    if reply.deferred or (reported.input_tokens and reply.output_counted):
        return None
    said = "".join(counted_text(wire.decode(item)) for item in reply.items)
    if result.outcome in ("error", "refused") and not (reply.usage or said):
        return None
    output_tokens = count(said) if len(said) < _COUNTED_REPLY_CHARS else estimate_tokens(said)
    output_tokens += round(reply.unread_chars * output_tokens / max(1, len(said)))
    usage = reported if reported.input_tokens else _likely_input(attempt)
    return replace(usage, output_tokens=max(reported.output_tokens, output_tokens))


def counterfactual_usage(plan: Plan, usage: Usage) -> Usage | None:
    """What the original would have used, or in shadow mode the compacted prompt. None if they are one."""
    call, checkpoint = plan.call, plan.view.checkpoint
    if checkpoint is None:
        return None
    history, warm = call.request.history, call.cache.warm
    if warm is None:  # any earlier call went through another process, so only this one's usage can tell
        warm = bool(history.turn_starts and usage.cache_read_tokens)
    layout = checkpoint.layout
    sizes = Comparison(
        call.request.tokens,
        plan.view.tokens(),
        plan.view.cached_tokens,
        history.tokens(history.newest_start),
        plan.switched,
        cache_warm=warm and call.cache.provider_caches,
        summary_tokens=layout.unseen_tokens if plan.assumes_summary else 0,
        shadow=call.labels.shadow,
    )
    return counterfactual(usage, sizes)


def _likely_input(attempt: Attempt) -> Usage:
    """The prompt's tokens with the cache counted. Without it a call could be booked ten times too high."""
    plan, total = attempt.plan, attempt.prompt.tokens_forwarded
    if not plan or plan.switched or total <= TELLING_TOKENS:
        return Usage(total)
    call, history = plan.call, plan.call.request.history
    if not call.cache.warm or call.cache.uncached_calls:
        return Usage(total)
    read = max(0, total - call.sizes.scaled(history.tokens(history.newest_start)))
    return Usage(total - read, read)
