"""Find another form for a call that the provider has refused."""

from proxy.call import Call
from proxy.compaction import View
from proxy.compactor import Plan
from proxy.faults import contained
from proxy.server.receiving import Response
from proxy.server.services import Services
from proxy.upstream.failures import Failure
from proxy.wire.errors import ProviderError

# Chat templates fail with 500, streams with 200, and rate caps with 429.
REFUSAL_STATUSES = (200, 400, 413, 422, 429, 500)
_UNEXPLAINED_STATUSES = (400, 413, 422)


class Recovery:
    """The search for a form of one call that the provider takes: smaller, repaired, or the original."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._tried_repair = self._original_refused = False
        self._before_guess: Call | None = None
        """The call as it was sized before its one smaller try for a refusal of unknown wording."""
        self._suspect: Plan | None = None
        """A plan whose checkpoint has served before, and which the original has now replaced."""

    async def next_plan(self, plan: Plan, response: Response, error: ProviderError) -> Plan | None:
        """The plan to try after a refusal. Fallback: none, and the client gets the refusal."""
        status = response.http.status
        overflow = error.overflow if response.error_class == Failure.OVERFLOW else None
        unexplained = status == 413 or (status in _UNEXPLAINED_STATUSES and not error.recognised)
        invalid = status != 429 and (error.about_history or error.unbound_thinking)
        self._original_refused |= not plan.view.checkpoint
        with contained("recovering from a refusal"):
            engine, sizer, call = self._services.engine, self._services.sizer, plan.call
            if call.labels.shadow or not engine.may_change(call):
                return None
            # A checkpoint that was made as a cure, and cured nothing, must not outlive the call either.
            in_vain = bool(call.sizes.implied) and response.error_class == Failure.VALIDATION
            if plan.is_untried and (overflow or unexplained or invalid or in_vain):
                await engine.reject(plan)
            if overflow or unexplained:
                await self._services.counter.count(call.request)
            if overflow:
                resized = sizer.after_overflow(call, plan.view.tokens(), plan.size, overflow)
                return await engine.shrink(resized, plan.view) if resized else None
            if unexplained and not self._before_guess:
                resized = sizer.after_unknown_refusal(call, plan.size, about_bytes=status == 413)
                if resized and (smaller := await engine.shrink(resized, plan.view)):
                    self._before_guess = call
                    return smaller
            if invalid or (unexplained and status != 413 and plan.is_untried and not self._original_refused):
                return await self._other_form(plan, error)
        return None

    async def succeeded(self, plan: Plan) -> None:
        """Keep what the last try has shown. An error can mislead, so only a cure that worked counts."""
        with contained("learning from a refusal"):
            self._services.sizer.remember_limits(plan.call)
            if self._suspect and not plan.view.checkpoint:
                await self._services.engine.reject(self._suspect)

    async def _other_form(self, plan: Plan, error: ProviderError) -> Plan | None:
        """A repaired checkpoint or the original, for a refusal that is not about size."""
        call = self._before_guess or plan.call
        original = Plan.unchanged(call, View(call.request), "the provider refused the compacted form")
        may_go_back = bool(plan.view.checkpoint) and not self._original_refused and original.fits
        # A checkpoint that has served is seldom at fault, so the original is the better test of it.
        ours = plan.is_untried or (bool(plan.view.checkpoint) and not may_go_back)
        if not self._tried_repair and (ours or error.unbound_thinking):
            self._tried_repair = True
            if repaired := await self._services.engine.repair(call):
                return repaired
        if may_go_back and not plan.is_untried:
            self._suspect = plan
        return original if may_go_back else None
