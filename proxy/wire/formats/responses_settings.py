"""The items of Responses that set tools and settings, as they stand in a row once their turns are folded."""

from collections.abc import Sequence

from proxy import jsonio
from proxy.jsonio import JsonObject, as_list, as_object

_UPDATE = "configuration_update"
_BETWEEN = {"type": "message", "role": "developer", "content": "[The settings changed again.]"}


def lasting_items(raws: Sequence[bytes]) -> list[bytes]:
    """A search's output becomes the tools that it found. Updates may not be adjacent, so they merge."""
    items: list[bytes] = []
    previous: JsonObject = {}
    for raw in raws:
        item = as_object(jsonio.loads_exact(raw))
        if item.get("type") == "tool_search_output":
            item = {"type": "additional_tools", "role": "developer", "tools": _loaded(item.get("tools"))}
            raw = jsonio.dumps(item)
        elif item.get("type") == previous.get("type") == _UPDATE:
            if not ("tools" in item and "tools" in previous):  # changes of tools do not add up so
                items.pop()
                raw = jsonio.dumps(item := _merged(previous, item))
            else:
                items.append(jsonio.dumps(_BETWEEN))
        items.append(raw)
        previous = item
    return items


def _loaded(tools: object) -> list[JsonObject]:
    return [
        {
            key: _loaded(value) if key == "tools" else value
            for key, value in tool.items()
            if key != "defer_loading"
        }
        for tool in map(as_object, as_list(tools))
    ]


def _merged(earlier: JsonObject, later: JsonObject) -> JsonObject:
    """Each setting, such as `reasoning.effort`, as the later of the two updates that names it has it."""
    groups = {key: value for key, value in later.items() if isinstance(value, dict)}
    merged = earlier | later | {key: as_object(earlier.get(key)) | value for key, value in groups.items()}
    return {key: value for key, value in merged.items() if key != "id"}
