"""What the readers share to build the histories of logged calls."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from proxy import jsonio
from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.jsonio import JsonObject, as_list, as_object, as_text
from proxy.replay.logs.reader import MessageChain
from proxy.wire.reply import Usage

_COMPACTED_SHARE = 0.7
"""A prompt that is smaller than this share of the one before has been compacted."""


def extended(history: MessageChain | None, messages: Iterable[Message]) -> MessageChain | None:
    for message in messages:
        history = MessageChain(message, history)
    return history


class Rewritable:
    """The history of an agent that edits what it has sent. Each version shares all it can with the last."""

    def __init__(self) -> None:
        self._nodes: list[MessageChain] = []

    def of(self, messages: Sequence[Message]) -> MessageChain | None:
        nodes, shared = self._nodes, 0
        for node, message in zip(nodes, messages, strict=False):
            if node.message is not message and node.message != message:
                break
            shared += 1
        del nodes[shared:]
        for message in messages[shared:]:
            nodes.append(MessageChain(message, nodes[-1] if nodes else None))
        return nodes[-1] if nodes else None


class UnloggedCompactions:
    """Finds the agent's own compactions in a log that keeps every message and does not note them.

    One shows as a fall in the prompt's size. It is taken to have kept as many of the newest turns as fit.
    """

    def __init__(self) -> None:
        self._replies: list[tuple[int, int]] = []
        """For each reply: its place in the messages, and how many tokens all prompts have added so far."""
        self._first_tokens = self._last_tokens = self._added_tokens = self._first_kept = 0
        self._summary = user_message("[A summary of the earlier turns, which the log does not hold.]")

    def sent(self, messages: list[Message], input_tokens: int) -> list[Message]:
        """What was sent of these messages, which end with a reply to a prompt of that size."""
        self._first_tokens = self._first_tokens or input_tokens
        fell = input_tokens < _COMPACTED_SHARE * self._last_tokens
        if self._last_tokens:
            self._added_tokens += max(0, input_tokens - self._last_tokens)
        self._replies.append((len(messages) - 1, self._added_tokens))
        self._last_tokens = input_tokens
        if fell:
            dropped_tokens = self._added_tokens - (input_tokens - self._first_tokens)
            oldest = bisect_left(self._replies, dropped_tokens, key=lambda reply: reply[1]) + 1
            self._first_kept = self._replies[min(oldest, len(self._replies) - 1)][0]
        return self._summary + messages[self._first_kept :] if self._first_kept else messages


def user_message(*texts: str) -> list[Message]:
    """A message of the texts that are not empty, if there are any."""
    parts = tuple(filter(None, texts))
    return [Message(Role.USER, parts)] if parts else []


def reply_message(texts: Iterable[str], calls: Iterable[ToolCall], thoughts: Iterable[str] = ()) -> Message:
    return Message(Role.ASSISTANT, tuple(filter(None, texts)), tuple(calls), reasoning="".join(thoughts))


def result_messages(results: Iterable[ToolResult]) -> list[Message]:
    return [Message(Role.TOOL, results=(result,)) for result in results]


def tool_call(call_id: object, name: object, arguments: object) -> ToolCall:
    return ToolCall(as_text(call_id), as_text(name), json_text({} if arguments is None else arguments))


def json_text(value: object) -> str:
    return value if isinstance(value, str) else jsonio.dumps(value).decode()


def blocks_of(content: object) -> list[JsonObject]:
    """Content that is a text, one block or a list of them, as a list of blocks."""
    blocks = as_list(content) or ([content] if content else [])
    return [
        {"type": "text", "text": block} if isinstance(block, str) else as_object(block) for block in blocks
    ]


def shown_text(block: JsonObject) -> str:
    """A typed block's text, or a mark such as `[image]`."""
    kind = as_text(block.get("type"))
    return as_text(block.get("text")) if kind == "text" else f"[{kind or 'file'}]"


def fingerprint(usage: Usage, *marks: object) -> str:
    """An id for a call whose copies get new ids, from what they keep."""
    return ":".join(map(str, (*marks, usage.uncached_tokens, usage.input_tokens, usage.output_tokens)))


def reply_of(content: object) -> Message:
    """A reply from parts in Google's form, which Gemini CLI and Qwen Code both log."""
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
