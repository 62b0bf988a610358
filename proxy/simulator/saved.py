"""Make out the format of a request body or a list of messages that somebody saved."""

from itertools import chain
from typing import Any

from proxy.jsonio import JsonObject, as_object, as_text
from proxy.simulator.client import Tool
from proxy.simulator.exchange import Api, canonical, objects

_ROLE_NAMES = {"human": "user", "ai": "assistant"}
# Below these keys the names are a tool's own, and their letter case matters.
_FOREIGN = ("arguments", "parameters", "input_schema", "output")
_ITEM_ENDINGS = ("_call", "_output", "reasoning", "additional_tools")
_MESSAGES_PARTS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")


def respelled(value: Any) -> Any:
    """A saved value with its field names and roles in lower case, as the providers spell them."""
    if isinstance(value, list):
        return [respelled(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    result = {}
    for written, inner in value.items():
        name = written.strip().lower()
        if name in ("role", "type") and isinstance(inner, str):
            inner = _ROLE_NAMES.get(inner.strip().lower(), inner.strip().lower())
        foreign = name in _FOREIGN or (name == "input" and isinstance(inner, dict))
        result[name] = inner if foreign else respelled(inner)
    return result


def is_item(value: object) -> bool:
    """Whether this is one entry of a history, in any of the formats."""
    return isinstance(value, dict) and ("role" in value or as_text(value.get("type")).endswith(_ITEM_ENDINGS))


def kind_of(item: object) -> str:
    """What an item is, in words for the user."""
    name = next((name for name in ("role", "type") if name in as_object(item)), None)
    return f"with the {name} {as_object(item)[name]!a:.40}" if name else "without a role"


def is_body(value: object) -> bool:
    return not is_item(value) and any(
        isinstance(as_object(value).get(n), list) for n in ("messages", "input")
    )


def items_of(body: JsonObject) -> list[Any]:
    items: list[Any] = body["messages"] if isinstance(body.get("messages"), list) else body["input"]
    return items


def api_of(body: JsonObject, items: list[Any]) -> Api:
    """The format of a saved request.

    `body` is empty where only the items were saved. Plain dialogue reads the same in every format.
    """
    parts = [part for item in objects(items) for part in objects(item.get("content"))]
    kinds = {as_text(part.get("type")) for part in parts}
    roleless = any(is_item(item) and "role" not in item for item in items)
    if isinstance(body.get("input"), list) or roleless or kinds & {"input_text", "output_text"}:
        return "responses"
    if any("tool_call_id" in item or item.get("tool_calls") for item in objects(items)):
        return "chat"
    schemas = any("input_schema" in tool for tool in objects(body.get("tools")))
    return "messages" if body.get("system") or schemas or kinds.intersection(_MESSAGES_PARTS) else "chat"


def model_of(holder: JsonObject) -> str:
    return as_text(holder.get("model")).strip()


def system_of(body: JsonObject) -> Any:
    """The system prompt, where it stands outside the history."""
    geminis = as_object(body.get("systemInstruction") or body.get("system_instruction"))
    return (
        body.get("system")
        or body.get("instructions")
        or [p.get("text") for p in objects(geminis.get("parts"))]
    )


def tools_of(body: JsonObject) -> list[Tool]:
    tools = []
    groups = (objects(tool.get("functionDeclarations")) or [tool] for tool in objects(body.get("tools")))
    for declared in chain.from_iterable(groups):
        tool = as_object(declared.get("function")) or declared
        schema = as_object(
            tool.get("parameters") or tool.get("input_schema") or tool.get("parametersJsonSchema")
        )
        name = as_text(tool.get("name") or tool.get("type"))
        # A tool of another kind keeps its size, which is all that a replay needs of it.
        tools.append(
            Tool(name, as_text(tool.get("description")), schema) if schema else Tool(name, canonical(tool))
        )
    return tools
