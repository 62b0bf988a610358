"""Messages as Cline stores them, in a form like Anthropic's."""

import re

from proxy.agents.logs.histories import (
    blocks_of,
    json_text,
    reply_message,
    result_messages,
    shown_text,
    tool_call,
    user_message,
)
from proxy.history.message import Message, ToolResult
from proxy.jsonio import JsonObject, as_text

_READ_TOOLS = ("read", "read_files")
_LONGEST_READ_CHARS, _LONGEST_RESULT_CHARS = 50_000, 8_000
_MEDIA = ("image", "document", "file")
_TYPED = re.compile(r"\A<user_input\b[^>]*>(.*)</user_input>\Z", re.DOTALL)
"""The CLI stores the user's words in a tag that it does not send."""


def is_message(item: JsonObject) -> bool:
    return "role" in item and "content" in item


def messages_of(stored: JsonObject, clips_results: bool = False) -> list[Message]:
    """With `clips_results`, long output loses its middle, as when the CLI sends it."""
    blocks = blocks_of(stored.get("content"))
    if stored.get("role") == "assistant":
        calls = (block for block in blocks if block.get("type") == "tool_use")
        return [
            reply_message(
                (as_text(block.get("text")) for block in blocks),
                (tool_call(call.get("id"), call.get("name"), call.get("input")) for call in calls),
                (as_text(block.get("thinking")) for block in blocks),
            )
        ]
    results = (_result(block, clips_results) for block in blocks if block.get("type") == "tool_result")
    words = (
        as_text(block.get("content")) or shown_text(block)
        for block in blocks
        if block.get("type") != "tool_result"
    )
    return result_messages(results) + user_message(*(_TYPED.sub(r"\1", text) for text in words))


def _result(block: JsonObject, clips: bool) -> ToolResult:
    longest = _LONGEST_READ_CHARS if block.get("name") in _READ_TOOLS else _LONGEST_RESULT_CHARS
    content = _shown(block.get("content"), longest if clips else None)
    blocks = blocks_of(content)
    # The CLI's own tools return lists of objects, which are sent as JSON.
    text = "\n".join(map(shown_text, blocks)) if all("type" in one for one in blocks) else json_text(content)
    return ToolResult(as_text(block.get("tool_use_id")), text, bool(block.get("is_error")))


def _shown(value: object, longest_chars: int | None) -> object:
    if isinstance(value, list):
        return [_shown(item, longest_chars) for item in value]
    if isinstance(value, dict):
        if value.get("type") in _MEDIA:
            return as_text(value.get("content")) or shown_text(value)
        return {name: _shown(item, longest_chars) for name, item in value.items()}
    if isinstance(value, str) and longest_chars and len(value) > longest_chars:
        mark = f"\n\n...[truncated {len(value) - longest_chars} chars]...\n\n"
        kept = (longest_chars - len(mark)) // 2
        return value[:kept] + mark + value[-kept:]
    return value
