"""Read the `content` of a message or result: a string, a list of parts, or nothing."""

from collections.abc import Mapping
from typing import Any

from proxy import jsonio
from proxy.history.message import Media, Part, ToolResult
from proxy.jsonio import JsonObject
from proxy.wire.media import media

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_REFERENCE_TOKENS = 10


def read_part(part: Any) -> Part:
    if not isinstance(part, dict):
        return text_of(part)
    if part.get("type") in _TEXT_TYPES:
        return text_of(part.get("text"))
    if part.get("type") == "tool_reference":
        return Media("tool", unmarked(part), _REFERENCE_TOKENS)
    return text_of(part.get("refusal")) if part.get("type") == "refusal" else media(unmarked(part))


def read_parts(content: Any) -> tuple[Part, ...]:
    if isinstance(content, list):
        return tuple(filter(None, map(read_part, content)))
    return (text_of(content),) if content else ()


def read_result(call_id: Any, content: Any, failed: bool = False) -> ToolResult:
    if isinstance(content, str):
        return ToolResult(text_of(call_id), content, failed)
    parts = read_parts(content)
    text = "\n".join(part for part in parts if isinstance(part, str))
    found = tuple(part for part in parts if isinstance(part, Media))
    loads = tuple(text_of(media.part.get("tool_name")) for media in found if media.loads)
    return ToolResult(text_of(call_id), text, failed, found, loads)


def unmarked(part: Mapping[str, Any]) -> JsonObject:
    """The part without the cache markers that clients move from call to call."""
    return {
        key: value for key, value in part.items() if key not in ("cache_control", "prompt_cache_breakpoint")
    }


def text_of(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else jsonio.dumps(value).decode()
