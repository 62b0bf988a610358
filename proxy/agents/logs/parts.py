"""Messages in Google's form, as lists of parts, which Gemini CLI and Qwen Code both log."""

from proxy.agents.logs.histories import (
    blocks_of,
    json_text,
    reply_message,
    result_messages,
    tool_call,
    user_message,
)
from proxy.history.message import Message, ToolResult
from proxy.jsonio import JsonObject, as_object, as_text


def reply_of(content: object) -> Message:
    parts = blocks_of(content)
    calls = [as_object(part["functionCall"]) for part in parts if "functionCall" in part]
    return reply_message(
        (_text(part) for part in parts if not part.get("thought")),
        (tool_call(call.get("id") or call.get("name"), call.get("name"), call.get("args")) for call in calls),
        (_text(part) for part in parts if part.get("thought")),
    )


def answers_of(content: object) -> list[Message]:
    """What is sent in the user's role: results, and then any words."""
    return result_messages(results_of(content)) + user_message(*map(_text, blocks_of(content)))


def results_of(content: object) -> list[ToolResult]:
    found = (part["functionResponse"] for part in blocks_of(content) if "functionResponse" in part)
    return [_result(as_object(response)) for response in found]


def _result(found: JsonObject) -> ToolResult:
    response = as_object(found.get("response"))
    shown = response.get("output", response.get("error", response))
    return ToolResult(as_text(found.get("id") or found.get("name")), json_text(shown), "error" in response)


def _text(part: JsonObject) -> str:
    if media := as_object(part.get("inlineData") or part.get("fileData")):
        return "[image]" if as_text(media.get("mimeType")).startswith("image/") else "[file]"
    return as_text(part.get("text"))
