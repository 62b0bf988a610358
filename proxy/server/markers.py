"""The setting `add_cache_markers`: mark a prompt as cacheable for a client that does not."""

from msgspec.structs import replace

from proxy.call import Call
from proxy.compaction import View
from proxy.compactor import Plan


def marked_body(call: Call, *, is_first: bool) -> bytes | None:
    """The body with cache markers, if it is to get them.

    A first call gets none: writing the cache costs extra, and many conversations have no second call.
    """
    request = call.request
    if not request.history.turn_starts or is_first or call.labels.shadow or call.facts.refuses_markers:
        return None
    return request.wire.with_cache_markers(request)


def without_added_markers(plan: Plan) -> Plan | None:
    """The same plan for the request as the client sent it. None if Pleat added no marker."""
    if (request := plan.call.request.unmarked) is None:
        return None
    return replace(plan, call=replace(plan.call, request=request), view=View(request, plan.view.checkpoint))
