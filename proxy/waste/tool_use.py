"""Which of a caller's tools are never called, and how many calls of them fail."""

from collections.abc import Iterable
from dataclasses import dataclass

from proxy import jsonio
from proxy.bounded import Cache, Memory
from proxy.call import Call
from proxy.hashing import encoded, short_hash
from proxy.text.lines import label
from proxy.threads import BilledPrompt
from proxy.wire.reply import Reply
from proxy.wire.tools import ToolDefinition

_LISTED_FOR_MS = 3_600_000  # rows are deleted in time, so a list is repeated now and then
_MOST_LISTED = 300
_NAME_BYTES = 150
_LEAST_TOOL_TOKENS = 500
_MOST_TURN_BYTES = 2**20  # reading a larger turn would hold up other calls


@dataclass(slots=True)
class ToolSet:
    """One caller's tools of the same names, in whichever conversation."""

    id: str
    unused: dict[str, float]
    """The share of all definitions that each takes."""
    listed_ms: int | None = None

    def note(self, called: Iterable[str], at_ms: int) -> str:
        """Take in some calls. Returns the row's `unused_tools`, which is empty if it has nothing new."""
        gone = [name for name in called if self.unused.pop(label(name), None) is not None]
        if not gone and self.listed_ms is not None and at_ms - self.listed_ms < _LISTED_FOR_MS:
            return ""
        self.listed_ms = at_ms
        return jsonio.dumps(self.unused).decode()


class ToolSets:
    """The sets of tools that this process has seen lately."""

    def __init__(self, memory: Memory) -> None:
        self._sets: Cache[str, ToolSet] = Cache(memory)

    def note(self, call: Call, prompt: BilledPrompt, reply: Reply) -> tuple[str, str]:
        """Take in a call. Returns its row's `tool_set` and `unused_tools`."""
        request, history, before = call.request, call.request.history, call.thread.billed
        # Only a history shows which tools a stream called, so jobs of one call are left out.
        if not (request.tools and request.tools.tokens >= _LEAST_TOOL_TOKENS and history.turn_starts):
            return "", ""
        tools, called = self._of(call.labels.caller, prompt.head.tools), []
        if tools.unused:
            seen = len(before.entries) if before and tools.listed_ms is not None else 0
            start = min(history.leading + seen, history.newest_start)
            called = [name for entry in history.entries[start:] for name in entry.called]
            called += [made.name for item in reply.items for made in request.wire.decode(item).calls]
        return tools.id, tools.note(called, call.labels.at_ms)

    def _of(self, caller: str, tools: tuple[ToolDefinition, ...]) -> ToolSet:
        names = sorted([tool.name for tool in tools])
        set_id = short_hash(encoded("\0".join([caller, *names]))).hex()[:12]
        if (found := self._sets.get(set_id)) is None:
            total_bytes = sum(tool.size_bytes for tool in tools)
            largest = sorted(tools, key=lambda tool: -tool.size_bytes)[:_MOST_LISTED]
            shares = {label(t.name): round(t.size_bytes / total_bytes, 4) for t in largest if t.name}
            self._sets.put(set_id, found := ToolSet(set_id, shares), _NAME_BYTES * (1 + len(shares)))
        return found


def count_steps(call: Call) -> tuple[int, int]:
    """The steps that a call reports back, and how many failed. A side call only repeats its session's."""
    history = call.request.history
    if not history.turn_starts or call.labels.thread.startswith("side") or call.request.compacts:
        return 0, 0
    if history.size_bytes(history.newest_start, len(history)) > _MOST_TURN_BYTES:
        return 0, 0
    (turn,) = history.turns(len(history.turn_starts))
    return len(turn.actions), sum(action.outcome.failed for action in turn.actions)
