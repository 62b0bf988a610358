"""pi's sessions: a header, then entries that form a tree. A fork is a new file with copies of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from proxy.history.message import Message, ToolResult
from proxy.jsonio import JsonObject, as_count, as_object, as_text
from proxy.replay.logs.files import json_records, unix_seconds
from proxy.replay.logs.histories import (
    blocks_of,
    extended,
    fingerprint,
    reply_message,
    result_messages,
    shown_text,
    tool_call,
    user_message,
)
from proxy.replay.logs.reader import Flaw, LoggedCall, LogReader, MessageChain, Wanted, total_tokens
from proxy.wire.reply import Usage

_SUMMARIES = {
    "compaction": "The conversation history before this point was compacted into the following summary:"
    "\n\n<summary>\n{}\n</summary>",
    "branch_summary": "The following is a summary of a branch that this conversation came back from:"
    "\n\n<summary>\n{}</summary>",
}
_ROLES = ("user", "assistant", "toolResult", "bashExecution", "custom", "hookMessage", "system")
_KINDS = (*_SUMMARIES, "custom_message", "context_edit", "custom", "label", "session_info", "usage")
_FAILED = ("error", "aborted")


def _folders(home: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    if chosen := environment.get("PI_CODING_AGENT_SESSION_DIR"):
        yield Path(chosen)
    yield Path(environment.get("PI_CODING_AGENT_DIR") or home / ".pi/agent") / "sessions"


def _recognises(_: Path, records: list[JsonObject]) -> bool:
    return any(_is_header(record) or _is_pis_reply(record) for record in records)


def _is_header(record: JsonObject) -> bool:
    return record.get("type") == "session" and "id" in record and "cwd" in record


def _is_pis_reply(record: JsonObject) -> bool:
    return record.get("type") == "message" and "stopReason" in as_object(record.get("message"))


def _read(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    session, project, model, tree = path.stem.rpartition("_")[2], "", "", _EntryTree()
    for found in json_records(path):
        if isinstance(found, Flaw):
            yield found
            continue
        number, entry = found
        if _is_header(entry):
            session, project = as_text(entry["id"]), as_text(entry["cwd"])
            continue
        message = as_object(entry.get("message"))
        history = tree.add(entry, number) if wanted.history(session) else None
        model = as_text(message.get("model") or entry.get("modelId")) or model
        is_reply = message.get("role") == "assistant"
        usage = _usage(message.get("usage") or entry.get("usage"))
        times = message.get("timestamp"), entry.get("timestamp")
        at_seconds = unix_seconds(times[0]) or unix_seconds(times[1])
        if not total_tokens(usage):
            if problem := _problem(entry, message):
                yield Flaw(problem, f"line {number}")
        elif at_seconds is None:
            yield Flaw("a reply without a time", f"line {number}")
        else:
            yield LoggedCall(
                # Entries' own ids are short, and are made anew when an old file is upgraded.
                id=fingerprint(usage, *times, message.get("responseId")),
                at_seconds=at_seconds,
                model=as_text(entry.get("model")) or model,
                usage=usage,
                session=session,
                project=project,
                output_is_short=message.get("stopReason") in _FAILED,
                aside=not is_reply,
                history=history if is_reply else None,
            )


def _problem(entry: JsonObject, message: JsonObject) -> str:
    """What is wrong with an entry that has no usage."""
    kind = as_text(entry.get("type"))
    if message.get("role") == "assistant":
        return "" if message.get("stopReason") in _FAILED else "a reply without usage"
    known = message.get("role") in _ROLES or kind in _KINDS or kind.endswith("_change")
    return "" if known else "an entry of an unknown kind"


def _usage(value: object) -> Usage:
    usage = as_object(value)
    return Usage(
        uncached_tokens=as_count(usage.get("input")),
        cache_read_tokens=as_count(usage.get("cacheRead")),
        cache_write_tokens=as_count(usage.get("cacheWrite")),
        long_cache_write_tokens=as_count(usage.get("cacheWrite1h")),
        output_tokens=as_count(usage.get("output")),
        reasoning_tokens=as_count(usage.get("reasoning")),
    )


@dataclass(slots=True, eq=False)
class _TreeEntry:
    id: str
    role: str
    messages: list[Message]
    """What it adds to later prompts."""
    parent: "_TreeEntry | None" = field(repr=False)
    history: MessageChain | None = None

    def back_to(self, first_id: str) -> list["_TreeEntry"]:
        """The entries of its branch from that one to itself. None of them if that is not on the branch."""
        found: list[_TreeEntry] = []
        at: _TreeEntry | None = self
        while at:
            found.append(at)
            if at.id == first_id:
                return found[::-1]
            at = at.parent
        return []


class _EntryTree:
    """A session's entries, each with the history that ends there."""

    def __init__(self) -> None:
        self._entries: dict[str, _TreeEntry] = {}
        self._last: _TreeEntry | None = None

    def add(self, record: JsonObject, line: int) -> MessageChain | None:
        # In the first format, entries are known by their places. A damaged parent is passed over.
        is_root = record.get("parentId", "") is None
        parent = None if is_root else self._entries.get(as_text(record.get("parentId")), self._last)
        message, before = as_object(record.get("message")), parent.history if parent else None
        entry = _TreeEntry(str(record.get("id", line - 1)), as_text(message.get("role")), [], parent, before)
        self._last = self._entries[entry.id] = entry
        if record.get("type") == "compaction":
            first = str(record.get("firstKeptEntryId", record.get("firstKeptEntryIndex")))
            kept = [message for earlier in entry.back_to(first) for message in earlier.messages]
            entry.history = extended(None, _messages(record) + kept)
        elif record.get("type") == "context_edit":
            entry.history = self._edited(before, record)
        elif message.get("stopReason") in _FAILED:
            return extended(before, _messages(record))  # paid for, but never sent again
        else:
            entry.messages = _messages(record)
            entry.history = extended(before, entry.messages)
        return entry.history

    def _edited(self, history: MessageChain | None, edit: JsonObject) -> MessageChain | None:
        """The history with an earlier entry's content replaced or left out."""
        target, later, at = self._entries.get(as_text(edit.get("targetId"))), [], history
        if not target or not target.messages:
            return history
        while at and at.message is not target.messages[0]:
            later.append(at.message)
            at = at.before
        if not at:
            return history
        new = as_object(edit.get("replacement"))
        call_id = at.message.results[0].call_id if at.message.results else ""
        target.messages = (
            _messages({"message": new | {"role": target.role, "toolCallId": call_id}}) if new else []
        )
        return extended(at.before, target.messages + later[::-1])


def _messages(entry: JsonObject) -> list[Message]:
    kind = as_text(entry.get("type"))
    if kind in _SUMMARIES:
        return user_message(_SUMMARIES[kind].format(as_text(entry.get("summary"))))
    message = entry | {"role": "custom"} if kind == "custom_message" else as_object(entry.get("message"))
    blocks = blocks_of(message.get("content"))
    match message.get("role"):
        case "assistant":
            calls = (block for block in blocks if block.get("type") == "toolCall")
            return [
                reply_message(
                    (as_text(block.get("text")) for block in blocks),
                    (tool_call(call.get("id"), call.get("name"), call.get("arguments")) for call in calls),
                    (as_text(block.get("thinking")) for block in blocks),
                )
            ]
        case "toolResult":
            text, failed = "\n".join(map(shown_text, blocks)), bool(message.get("isError"))
            return result_messages([ToolResult(as_text(message.get("toolCallId")), text, failed)])
        case "bashExecution" if not message.get("excludeFromContext"):
            output = f"```\n{message['output']}\n```" if message.get("output") else "(no output)"
            return user_message(f"Ran `{message.get('command')}`\n{output}")
        case "user" | "custom" | "hookMessage":
            return user_message(*map(shown_text, blocks))
    return []


READER = LogReader(
    agent="pi",
    title="pi",
    command="pi",
    own_setup="as its provider's baseUrl in ~/.pi/agent/models.json",
    folders=_folders,
    patterns=("*.jsonl",),
    recognises=_recognises,
    read=_read,
)
