"""One try at sending a call: the bytes that a plan comes to, and the record of what was really sent."""

from msgspec import Struct
from msgspec.structs import asdict, replace

from proxy.compaction import View
from proxy.compactor import Plan
from proxy.faults import contained
from proxy.history.message import Role
from proxy.sizing import TokenCounter
from proxy.spend.rows import SentPrompt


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


def render(plan: Plan | UnparsedBody, original: bytes, *, may_ask_for_usage: bool) -> RenderedBody:
    """Write the body for a plan. Fallback: the client's own bytes, under a plan that says so."""
    if isinstance(plan, UnparsedBody):
        return RenderedBody(original, plan)
    request = plan.call.request
    with contained("rendering"):
        changes = request.wire.usage_changes(request) if may_ask_for_usage else {}
        is_changed = changes or plan.view.checkpoint or request.unmarked
        # A subscription's backend takes only the fields that its own client sends.
        bills_writes = plan.call.cache.writes_billed and not plan.call.labels.subscription
        body = plan.view.body(changes, bills_writes=bills_writes) if is_changed else original
        return RenderedBody(body, plan, bool(changes))
    call = replace(plan.call, request=request.unmarked or request)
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
    original, system, results = sizes.scaled(request.tokens), sizes.scaled(system), sizes.scaled(results)
    tools = sizes.scaled(request.tools.tokens) if request.tools else 0
    compacted = view.checkpoint and not plan.call.labels.shadow
    return SentPrompt(
        tokens_original=original,
        tokens_forwarded=sizes.scaled(view.tokens()) if compacted else original,
        window_tokens=sizes.window_tokens or 0,
        system_tokens=system,
        tool_schema_tokens=tools,
        result_tokens=results,
        dialogue_tokens=max(0, original - system - tools - results),
        compaction=plan.note,
        checkpoint_id=view.checkpoint_id,
        **asdict(plan.forgetting) if compacted else {},
    )
