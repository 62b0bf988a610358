"""Keep track of which of a caller's tools are never called."""

from collections.abc import Iterable
from dataclasses import dataclass

from proxy import jsonio
from proxy.bounded import BoundedCache
from proxy.history.entry import encoded, short_hash
from proxy.spend.labels import label
from proxy.wire.tools import ToolDefinition

_LISTED_FOR_MS = 3_600_000  # rows are deleted in time, so a list is repeated now and then
_MOST_LISTED = 300
_NAME_BYTES = 150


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

    def __init__(self) -> None:
        self._sets: BoundedCache[str, ToolSet] = BoundedCache(2**23)

    def of(self, caller: str, tools: tuple[ToolDefinition, ...]) -> ToolSet:
        names = sorted([tool.name for tool in tools])
        set_id = short_hash(encoded("\0".join([caller, *names]))).hex()[:12]
        if (found := self._sets.get(set_id)) is None:
            total_bytes = sum(tool.size_bytes for tool in tools)
            largest = sorted(tools, key=lambda tool: -tool.size_bytes)[:_MOST_LISTED]
            shares = {label(t.name): round(t.size_bytes / total_bytes, 4) for t in largest if t.name}
            self._sets.put(set_id, found := ToolSet(set_id, shares), _NAME_BYTES * (1 + len(shares)))
        return found
