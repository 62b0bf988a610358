"""The tools that a Responses request offers by the end of its input."""

from dataclasses import dataclass

from proxy.jsonio import JsonObject, as_object, as_text
from proxy.simulator.exchange import objects


@dataclass(frozen=True, slots=True)
class Declared:
    """One tool, out of its namespace."""

    definition: JsonObject
    namespace: str = ""


def name_of(tool: JsonObject) -> str:
    return as_text(tool.get("name") or tool.get("server_label") or tool.get("type"))


def without_deferred(tools: object) -> list[JsonObject]:
    """What the model reads of these tools before it searches."""
    return [
        tool | {"tools": without_deferred(tool["tools"])} if "tools" in tool else tool
        for tool in objects(tools)
        if not tool.get("defer_loading")
    ]


class Toolbox:
    """The declared tools, and which of them the model can call, as the input is read from its start."""

    def __init__(self, tools: object) -> None:
        self.declared: dict[str, Declared] = {}
        self.hidden: set[str] = set()
        self.faults: list[str] = []
        self._declare(tools)

    def read(self, item: JsonObject) -> None:
        match item.get("type"):
            case "additional_tools":
                self._declare(item.get("tools"))
                if item.get("role") != "developer":
                    self.faults.append("Invalid 'role' of an 'additional_tools' item: expected 'developer'.")
            case "tool_search_output":
                self._declare(item.get("tools"), loaded=True)
            case "configuration_update":
                self._update(as_object(item.get("tools")))

    def _declare(self, tools: object, *, loaded: bool = False, namespace: str = "") -> None:
        for tool in objects(tools):
            if tool.get("type") == "namespace":
                self._declare(tool.get("tools"), loaded=loaded, namespace=name_of(tool))
                continue
            self.declared[name_of(tool)] = Declared(tool, namespace)
            self.hidden.discard(name_of(tool))
            if tool.get("defer_loading") and not loaded:
                self.hidden.add(name_of(tool))

    def _update(self, change: JsonObject) -> None:
        if "replace" in change:
            self.hidden.update(self.declared)
            if len(change) > 1:
                self.faults.append("'tools.replace' cannot be used together with 'add' or 'remove'.")
        for entry in objects(change.get("replace") or change.get("add")):
            if "reference" in entry:
                self.hidden.difference_update(self._resolved(as_object(entry["reference"])))
            else:
                self._declare([entry.get("definition")])
        for reference in objects(change.get("remove")):
            self.hidden.update(self._resolved(reference))

    def _resolved(self, reference: JsonObject) -> list[str]:
        wanted = name_of(reference)
        names = [name for name, tool in self.declared.items() if wanted in (name, tool.namespace)]
        if not names:
            self.faults.append(f"Tool reference '{wanted}' does not name a tool that was declared before it.")
        return names
