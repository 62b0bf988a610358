"""What opencode sends for the messages that it has stored."""

from dataclasses import dataclass, field, replace

from proxy.agents.logs.histories import (
    Rewritable,
    blocks_of,
    json_text,
    reply_message,
    result_messages,
    shown_text,
    tool_call,
    user_message,
)
from proxy.agents.logs.reader import History
from proxy.agents.logs.records import unix_seconds
from proxy.history.message import Message, Role, ToolResult
from proxy.jsonio import JsonObject, as_list, as_object, as_text

_CLEARED = "[Old tool result content cleared]"
_INTERRUPTED = "[Tool execution was interrupted]"
_STOCK_TEXTS = {
    "compaction": "What did we do so far?",
    "subtask": "The following tool was executed by the user",
}
_CHECKPOINT = (
    "<conversation-checkpoint>\n<summary>\n{}\n</summary>\n\n<recent-context>\n{}\n</recent-context>\n"
    "</conversation-checkpoint>"
)


@dataclass(slots=True)
class _Sent:
    """A message, and the id of the stored one that it comes from."""

    id: str
    message: Message
    cleared_seconds: float | None = None
    """When opencode put a note in place of this result."""


@dataclass
class Prompt:
    """One session's history, as it grows."""

    _sent: list[_Sent] = field(default_factory=list)
    _versions: Rewritable = field(default_factory=Rewritable)
    _asked: tuple[str, str] = ("", "")
    """The newest request for a compaction, and the first message that it keeps."""

    def add_user(self, id: str, parts: list[JsonObject]) -> None:
        self._sent += (_Sent(id, message) for message in user_message(*map(_user_text, parts)))
        for part in parts:
            if part.get("type") == "compaction":
                self._asked = id, as_text(part.get("tail_start_id"))

    def add_newer(self, message: JsonObject) -> None:
        """Add a message of version 2 that is no reply."""
        text = as_text(message.get("text"))
        if message["type"] == "compaction" and (summary := as_text(message.get("summary"))):
            self._sent, text = [], _CHECKPOINT.format(summary, as_text(message.get("recent")))
        elif message["type"] == "shell":
            text = f"Shell command: {message.get('command')}\n\n{json_text(message.get('output'))}"
        role = Role.SYSTEM if message["type"] == "system" else Role.USER
        texts = user_message(text, *("[file]" for _ in as_list(message.get("files"))))
        self._sent += (_Sent(message["id"], replace(one, role=role)) for one in texts)

    def add_reply(self, id: str, parts: list[JsonObject], at_seconds: float, kept: bool) -> History | None:
        """Returns the history that ends with it. One that is not `kept` is never sent again."""
        for sent in self._sent:
            if sent.cleared_seconds and sent.cleared_seconds <= at_seconds:
                (sent.message,) = result_messages([ToolResult(sent.message.results[0].call_id, _CLEARED)])
                sent.cleared_seconds = None
        tools = [part for part in parts if part.get("type") == "tool"]
        reply = reply_message(
            (as_text(part.get("text")) for part in parts if part.get("type") == "text"),
            (
                tool_call(
                    _call_id(part),
                    part.get("tool") or part.get("name"),
                    as_object(part.get("state")).get("input"),
                )
                for part in tools
            ),
            (as_text(part.get("text")) for part in parts if part.get("type") == "reasoning"),
        )
        history = self._versions.of([*(sent.message for sent in self._sent), reply])
        if kept and (reply.parts or reply.calls):
            self._sent += [_Sent(id, reply), *(_result(id, part) for part in tools)]
        return history

    def compact(self) -> None:
        """Start anew: the request for a summary, the summary, and then the turns that were kept."""
        ids, (request, first_kept) = [sent.id for sent in self._sent], self._asked
        # The first versions stored no request.
        start = ids.index(request) if request in ids else max(0, len(ids) - 1)
        kept = self._sent[ids.index(first_kept) : start] if first_kept in ids else []
        self._sent, self._asked = self._sent[start:] + kept, ("", "")


def _user_text(part: JsonObject) -> str:
    kind, media_type = as_text(part.get("type")), as_text(part.get("mime"))
    if kind == "file" and media_type not in ("text/plain", "application/x-directory"):
        return "[image]" if media_type.startswith("image/") else "[file]"
    return (
        as_text(part.get("text"))
        if kind == "text" and not part.get("ignored")
        else _STOCK_TEXTS.get(kind, "")
    )


def _call_id(part: JsonObject) -> str:
    return as_text(part.get("callID") or part.get("id"))


def _result(id: str, part: JsonObject) -> _Sent:
    state = as_object(part.get("state"))
    failed = state.get("status") != "completed"
    if failed:
        error = state.get("error")
        text = as_text(as_object(error).get("message") or error) or _INTERRUPTED
    else:
        text = "\n".join(map(shown_text, blocks_of(state.get("output") or state.get("content"))))
    cleared = as_object(state.get("time")).get("compacted") or as_object(part.get("time")).get("pruned")
    return _Sent(id, result_messages([ToolResult(_call_id(part), text, failed)])[0], unix_seconds(cleared))
