"""The tools that a Messages request offers at each point of its history.

A tool with `defer_loading` is no part of the prompt. Its definition appears where a reference loads it.
"""

from proxy.jsonio import JsonObject, as_object, as_text
from proxy.simulator import exchange
from proxy.simulator.exchange import Block, objects


class Toolbox:
    """The declared tools, and which of them the model can call, as a history is read from its start."""

    def __init__(self, tools: list[JsonObject]) -> None:
        self._defined = {as_text(tool.get("name")): tool for tool in tools}
        deferred = [tool for tool in tools if tool.get("defer_loading")]
        self.hidden = {as_text(tool.get("name")) for tool in deferred}
        self.faults: list[str] = []
        if tools and len(deferred) == len(tools):
            self.faults.append("At least one tool must have defer_loading=false.")
        if any(tool.get("cache_control") for tool in deferred):
            self.faults.append("A tool cannot have both defer_loading=true and cache_control set.")

    def read(self, part: JsonObject) -> list[Block]:
        """Take in the next part of the history. Returns the definitions that it brings into the prompt."""
        tool = as_object(part.get("tool"))
        match part.get("type"):
            case "tool_result":
                content = objects(part.get("content"))
                references = [inner for inner in content if inner.get("type") == "tool_reference"]
                if 0 < len(references) < len(content):
                    self.faults.append("Tool definitions cannot be mixed with other content in a result.")
                return self._load([reference.get("tool_name") for reference in references])
            case "tool_search_tool_result":
                references = objects(as_object(part.get("content")).get("tool_references"))
                return self._load([reference.get("tool_name") for reference in references])
            case "tool_addition" if tool.get("type") == "tool_definition":
                definition = as_object(tool.get("definition"))
                self._defined[as_text(definition.get("name"))] = definition
                self.hidden.discard(as_text(definition.get("name")))
            case "tool_addition" if tool.get("type") == "tool_reference":
                return self._load([tool.get("name")])
            case "tool_removal" if tool.get("type") == "tool_reference":
                self.hidden.update(self._resolved([tool.get("name")]))
        return []

    def _load(self, names: list[object]) -> list[Block]:
        loaded = [name for name in self._resolved(names) if name in self.hidden]
        self.hidden.difference_update(loaded)
        return exchange.tool_blocks([self._defined[name] for name in loaded], "loaded")

    def _resolved(self, names: list[object]) -> list[str]:
        written = list(map(as_text, names))
        unknown = [name for name in written if name not in self._defined]
        self.faults += [f"Tool reference '{name}' not found in available tools." for name in unknown]
        return [name for name in written if name in self._defined]
