"""Find another form for a call that the provider has refused."""

from dataclasses import dataclass

from proxy.compaction import Plan, View
from proxy.faults import contained
from proxy.server.attempt import Attempt
from proxy.server.services import Services
from proxy.wire.errors import Overflow, ProviderError


@dataclass(frozen=True, slots=True)
class Recovery:
    """The plan to try next."""

    plan: Plan
    tried_repair: bool = False


async def recover(
    services: Services, attempt: Attempt, plan: Plan, error: ProviderError, *, may_repair: bool
) -> Recovery | None:
    """A smaller prompt, a repaired one, or the original. Fallback: none, and the client gets the refusal."""
    call = plan.call
    with contained("recovering from a refusal"):
        if error.overflow:
            smaller = await _smaller(services, plan, error.overflow)
            return Recovery(smaller) if smaller else None
        ours = bool(plan.view.checkpoint and error.about_history)
        repairs = may_repair and (error.unbound_thinking or (ours and plan.switched))
        if repairs and (repaired := await services.engine.repair(plan)):
            return Recovery(repaired, tried_repair=True)
        window = call.sizes.window_tokens
        if ours and (not window or attempt.prompt.tokens_original <= window):
            original = Plan.unchanged(call, View(call.request), "the provider refused the compacted form")
            return Recovery(original, repairs)
    return None


async def _smaller(services: Services, plan: Plan, overflow: Overflow) -> Plan | None:
    if not services.engine.may_change(plan.call):
        return None
    await services.counter.count(plan.call.request)
    resized = services.sizer.after_overflow(plan.call, plan.view.tokens(), overflow)
    return await services.engine.shrink(resized, plan.view) if resized else None
