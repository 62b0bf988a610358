"""Count the steps that a call reports back, and those that failed, for the hold-out's comparison."""

from msgspec.structs import replace

from proxy.activity import actions_of
from proxy.call import Call
from proxy.spend.rows import Waste

_MOST_BYTES = 2**20  # reading a larger turn would hold up other calls


def with_tool_errors(waste: Waste, call: Call) -> Waste:
    """The waste with the tool calls of the newest turn. A side call only repeats its session's."""
    history = call.request.history
    if not history.turn_starts or call.labels.thread.startswith("side") or call.request.compacts:
        return waste
    if history.size_bytes(history.newest_start, len(history)) > _MOST_BYTES:
        return waste
    (turn,) = history.turns(len(history.turn_starts))
    actions = actions_of(turn)
    return replace(waste, tool_calls=len(actions), tool_errors=sum(one.outcome.failed for one in actions))
