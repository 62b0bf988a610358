"""One try at sending a call: its bytes, what was really sent, how it failed, and unreported usage."""

import dataclasses
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import asdict, replace

from proxy.call import Call
from proxy.compaction import View
from proxy.compactor import Plan
from proxy.compactor.sizing import TokenCounter
from proxy.faults import contained
from proxy.history.entry import counted_text
from proxy.history.message import Role
from proxy.history.tokens import Count, estimate_tokens
from proxy.ledger.costs import Comparison, counterfactual
from proxy.ledger.rows import Result, SentPrompt
from proxy.upstream.failures import classify, classify_exception, no_answer_message, storable_message
from proxy.upstream.prompt_cache import TELLING_TOKENS
from proxy.upstream.websocket import UpstreamResponse
from proxy.wire import Wire
from proxy.wire.errors import ProviderError
from proxy.wire.reply import Reply, Usage

_COUNTED_REPLY_CHARS = 50_000


class UnparsedBody(Struct, frozen=True):
    """A body that Pleat could not read. It stands in for both the request and the plan."""

    model: str
    tokens: int
    why: str
    stream: bool = False
    """Its path asks for a stream."""
    reply_size: tuple[int, int] = (0, 1)
    """Its reply limit and its number of replies, as far as they can be told."""


class RenderedBody(Struct, frozen=True):
    """A body, and the plan that it really follows."""

    body: bytes
    plan: Plan | UnparsedBody
    asks_for_usage: bool = False
    """Pleat has asked the stream for a usage that the client did not want."""


class Attempt(Struct, frozen=True):
    """What was sent on one try."""

    prompt: SentPrompt = SentPrompt()
    plan: Plan | None = None
    counted: bool = False
    """The prompt's sizes are counted ones, not rough."""


def render(
    plan: Plan | UnparsedBody,
    original: bytes,
    *,
    may_ask_for_usage: bool,
    shorten: Callable[[bytes | None], bytes | None] | None = None,
) -> RenderedBody:
    """Write the body for a plan. Fallback: the client's own bytes, under a plan that says so.

    `shorten` leaves out what the provider has already, as `Chain.to_send` does.
    """
    if isinstance(plan, UnparsedBody):
        return RenderedBody(original, plan)
    request = plan.call.request
    with contained("rendering"):
        changes = request.wire.usage_changes(request) if may_ask_for_usage else {}
        is_changed = changes or plan.view.checkpoint or request.before_markers
        # A subscription's backend takes only the fields that its own client sends.
        bills_writes = plan.call.cache.writes_billed and not plan.call.labels.subscription
        body = plan.view.body(changes, bills_writes=bills_writes) if is_changed else None
        return RenderedBody((shorten(body) if shorten else body) or original, plan, bool(changes))
    call = replace(plan.call, request=request.before_markers or request)
    return RenderedBody(original, Plan(call, View(call.request), "none: rendering failed; see Pleat's log"))


def describe(plan: Plan | UnparsedBody, counter: TokenCounter) -> Attempt:
    """Count and size what a plan sends. Fallback: no sizes."""
    if isinstance(plan, UnparsedBody):
        note = f"none: {plan.why}"
        return Attempt(SentPrompt(tokens_original=plan.tokens, tokens_forwarded=plan.tokens, compaction=note))
    with contained("counting"):
        counted = counter.count_if_short(plan.call.request)
        return Attempt(_sent_prompt(plan), plan, counted)
    checkpoint_id = plan.view.checkpoint.record.id if plan.view.checkpoint else ""
    return Attempt(SentPrompt(compaction=plan.note, checkpoint_id=checkpoint_id), plan)


def _sent_prompt(plan: Plan) -> SentPrompt:
    request, sizes, view = plan.call.request, plan.call.sizes, plan.view
    history, results = request.history, request.history.output_tokens()
    system = sum([entry.tokens for entry in history.entries if entry.role is Role.SYSTEM])
    system += request.system.tokens if request.system else 0
    tools = sizes.scaled(request.tools.tokens) if request.tools else 0
    original = forwarded = sizes.scaled(request.tokens)
    system, results = sizes.scaled(system), sizes.scaled(results)
    if compacted := view.checkpoint and not plan.call.labels.shadow:
        # The ratio is now that of the shorter prompt, so what is folded keeps the size that it last had.
        forwarded, (own_tokens, provider_tokens) = sizes.scaled(view.tokens()), plan.call.thread.folded_tokens
        correction = provider_tokens - sizes.scaled(own_tokens)
        results += round(correction * results / max(1, original - system - tools))
        original += correction
    return SentPrompt(
        tokens_original=original,
        tokens_forwarded=forwarded,
        window_tokens=sizes.window_tokens or 0,
        system_tokens=system,
        tool_schema_tokens=tools,
        result_tokens=results,
        dialogue_tokens=max(0, original - system - tools - results),
        compaction=plan.note,
        checkpoint_id=view.checkpoint_id,
        compactions=int(
            bool(compacted and plan.compaction and plan.compaction.call_id == plan.call.labels.id)
        ),
        **asdict(plan.forgetting) if compacted else {},
    )


def refused_by_provider(
    attempt: Attempt, http: UpstreamResponse, error: ProviderError, reply: Reply | None = None
) -> Result:
    """Fallback: no message."""
    message = ""
    with contained("reading the error"):
        fields = attempt.plan.call.request.other_fields() if attempt.plan else None
        message = storable_message(error.said, http.request_info, fields)
    return Result("error", http.status, str(classify(http.status, error)), reply, message)


def unanswered(status: int, fault: BaseException, reply: Reply | None = None) -> Result:
    """`status` is 0 if the upstream gave none."""
    message = no_answer_message(fault)
    return Result(
        "incomplete" if status == 200 else "error", status, str(classify_exception(fault)), reply, message
    )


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
    return dataclasses.replace(usage, output_tokens=max(reported.output_tokens, output_tokens))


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


def marked_body(call: Call, *, starts_conversation: bool) -> bytes | None:
    """The body with cache markers, if it is to get them.

    A first call gets none: writing the cache costs extra, and many conversations have no second call.
    """
    request = call.request
    if (
        not request.history.turn_starts
        or starts_conversation
        or call.labels.shadow
        or call.only_monitors
        or call.facts.refuses_markers
    ):
        return None
    return request.wire.with_cache_markers(request)


def without_added_markers(plan: Plan) -> Plan | None:
    """The same plan for the request as the client sent it. None if Pleat added no marker."""
    if (request := plan.call.request.before_markers) is None:
        return None
    return replace(plan, call=replace(plan.call, request=request), view=View(request, plan.view.checkpoint))
