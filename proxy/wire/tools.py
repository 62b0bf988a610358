"""The tools that a request defines, one by one, in any format."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from proxy import jsonio
from proxy.jsonio import as_list, as_object, as_text
from proxy.wire.content import unmarked

_GROUPS = ("functionDeclarations", "function_declarations", "tools")  # Gemini's, and a namespace's


class ToolDefinition(NamedTuple):
    name: str
    """Empty for a provider's own tool that has none."""
    fingerprint: int
    size_bytes: int


def tool_definitions(tools: Any) -> Iterator[ToolDefinition]:
    """The definitions in a request's field of tools, in order. Deferred ones are no part of the prompt."""
    for tool in map(as_object, as_list(tools)):
        if tool.get("defer_loading"):
            continue
        if group := next(filter(None, map(tool.get, _GROUPS)), None):
            yield from tool_definitions(group)
        else:
            named, written = tool.get("function") or tool.get("custom") or tool, jsonio.dumps(unmarked(tool))
            yield ToolDefinition(
                as_text(as_object(named).get("name")), xxh3_64_intdigest(written), len(written)
            )
