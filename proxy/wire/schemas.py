"""Tool definitions as a model reads them, for counting.

OpenAI shows functions to its models as TypeScript types, which is much shorter than their JSON.
"""

from typing import Any

from proxy import jsonio
from proxy.jsonio import as_list, as_object, as_text


def schema_text(tools: list[Any]) -> str:
    if not tools:
        return ""
    body = "".join(_function(as_object(tool)) for tool in tools)
    return f"# Tools\n\n## functions\n\nnamespace functions {{\n\n{body}}} // namespace functions"


def _function(tool: dict[str, Any]) -> str:
    function = as_object(tool.get("function")) or tool
    schema = function.get("parameters")
    if "name" not in function or (schema is None and tool.get("type") != "function"):
        return jsonio.dumps(tool).decode()
    schema = as_object(schema)
    argument = f"_: {_type(schema)}" if schema.get("properties") else ""
    shared = "".join(
        f"type {name} = {_type(as_object(inner))};\n"
        for name, inner in as_object(schema.get("$defs")).items()
    )
    return f"{shared}{_comment(function)}type {function['name']} = ({argument}) => any;\n\n"


def _comment(schema: dict[str, Any]) -> str:
    return "".join(f"// {line}\n" for line in as_text(schema.get("description")).splitlines())


def _type(schema: dict[str, Any]) -> str:
    if choices := as_list(schema.get("enum")):
        return " | ".join(jsonio.dumps(choice).decode() for choice in choices)
    if choices := as_list(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")):
        return " | ".join(_type(as_object(choice)) for choice in choices)
    if properties := as_object(schema.get("properties")):
        required = {name for name in as_list(schema.get("required")) if isinstance(name, str)}
        lines = (
            f"{_comment(inner)}{name}{'' if name in required else '?'}: {_type(inner)},\n"
            for name, inner in zip(properties, map(as_object, properties.values()), strict=True)
        )
        return f"{{\n{''.join(lines)}}}"
    if schema.get("type") == "array":
        return f"{_type(as_object(schema.get('items')))}[]"
    return as_text(schema.get("type")) or "any"
