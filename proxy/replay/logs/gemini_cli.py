"""Gemini CLI's chats: a journal of messages and of changes to them, or in older versions one JSON object."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from proxy.history.message import Message, Role, ToolResult
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.replay.logs.files import json_records, unix_seconds
from proxy.replay.logs.histories import (
    Rewritable,
    UnloggedCompactions,
    answers_of,
    reply_of,
    result_messages,
    results_of,
    tool_call,
)
from proxy.replay.logs.reader import Flaw, LoggedCall, LogReader, MessageChain, Wanted, total_tokens
from proxy.wire.reply import Usage

_NOTICES = ("info", "warning", "error")
_HEADER = ("sessionId", "projectHash", "kind", "directories")


def _folders(home: Path, environment: Mapping[str, str]) -> list[Path]:
    # The rest of a project's folder holds saved output, and can be large.
    base, pattern = Path(environment.get("GEMINI_CLI_HOME") or home), ".gemini/tmp/*/chats"
    return sorted(base.glob(pattern)) or [base / pattern]  # so that a replay can say where it looked


def _recognises(_path: Path, records: list[JsonObject]) -> bool:
    return any("projectHash" in record or record.get("type") == "gemini" for record in records)


def _is_message(record: JsonObject) -> bool:
    return "id" in record and "type" in record and "timestamp" in record


def _read(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    chat = _Chat(path, wanted)
    for found in json_records(path):
        if isinstance(found, Flaw):
            yield found
        else:
            yield from chat.take(f"line {found[0]}", found[1])
    yield from chat.end_reply()


@dataclass(slots=True)
class _ChatEntry:
    """What one logged message adds to a prompt."""

    messages: list[Message] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    """Those noted on a reply's calls. They stand in where the next message does not hold them."""


class _Chat:
    """A journal's state. A reply is written several times, so it is held until something else comes.

    The older form is a journal of one record, which sets the header and all the messages.
    """

    def __init__(self, path: Path, wanted: Wanted) -> None:
        self._path, self._wanted = path, wanted
        self._header: JsonObject = {"sessionId": path.stem}
        self._project = _project(path)
        self._entries: dict[str, _ChatEntry] = {}
        self._history, self._compactions = Rewritable(), UnloggedCompactions()
        self._reply: JsonObject = {}
        self._reply_where = ""
        self._counted: set[str] = set()

    def take(self, where: str, record: JsonObject) -> Iterator[LoggedCall | Flaw]:
        if _is_message(record):
            yield from self._message(where, record)
        elif "$rewindTo" in record:
            yield from self._before_edit()
            ids, target = list(self._entries), record["$rewindTo"]
            self._entries = {id: self._entries[id] for id in ids[: ids.index(target) if target in ids else 0]}
        elif "$patch" in record:
            yield from self._before_edit()
            self._patch(as_object(record["$patch"]))
        elif "$set" in record or "projectHash" in record:
            changes = as_object(record.get("$set", record))
            self._header |= {name: changes[name] for name in _HEADER if name in changes}
            if isinstance(changes.get("messages"), list):
                yield from self._before_edit()
                self._entries = {}
                for message in map(as_object, changes["messages"]):
                    yield from self._message(f"message {message.get('id')}", message)
        else:
            yield Flaw("a record of an unknown kind", where)

    def end_reply(self) -> Iterator[LoggedCall | Flaw]:
        reply, self._reply = self._reply, {}
        usage, at_seconds = _usage(as_object(reply.get("tokens"))), unix_seconds(reply.get("timestamp"))
        if not total_tokens(usage) or at_seconds is None:
            # Replies that the program made up, or wrote again after a compaction, name no model.
            if reply.get("model") or total_tokens(usage):
                yield Flaw("a reply without usage or time", self._reply_where)
            return
        self._counted.add(id := str(reply["id"]))
        yield LoggedCall(
            id=id,
            at_seconds=at_seconds,
            model=as_text(reply.get("model")),
            usage=usage,
            session=self._session,
            subagent=as_text(self._header["sessionId"]) if self._is_subagent else "",
            project=self._project,
            history=self._history_to(id, usage) if self._wanted.history(self._session) else None,
        )

    def _before_edit(self) -> Iterator[LoggedCall | Flaw]:
        yield from self.end_reply()
        self._compactions = UnloggedCompactions()  # the next fall in size has its reason in the log

    @property
    def _is_subagent(self) -> bool:
        return self._header.get("kind") == "subagent"

    @property
    def _session(self) -> str:
        in_parents_folder = self._is_subagent and self._path.parent.parent.name == "chats"
        return self._path.parent.name if in_parents_folder else as_text(self._header["sessionId"])

    def _message(self, where: str, record: JsonObject) -> Iterator[LoggedCall | Flaw]:
        id, kind = str(record.get("id")), record.get("type")
        if kind not in ("user", "gemini", *_NOTICES) or "id" not in record:
            yield Flaw("a message of an unknown kind", where)
            return
        if self._goes_on_in(record):
            self._entries.pop(id, None)
            record = record | {name: value for name, value in self._reply.items() if value}
            id = str(record["id"])
        elif id != str(self._reply.get("id")) and kind not in _NOTICES:
            yield from self.end_reply()
        if kind == "gemini" and id not in self._counted:
            self._reply, self._reply_where = record, where
        self._entries[id] = _entry(record) if self._wanted.history(self._session) else _ChatEntry()

    def _goes_on_in(self, record: JsonObject) -> bool:
        """Older versions can log a reply's words and its calls as two messages, one with the usage."""
        held = self._reply
        is_other = bool(held.get("model")) and held["id"] != record.get("id")
        both_paid = held.get("tokens") and record.get("tokens")
        return is_other and bool(record.get("toolCalls")) and not held.get("toolCalls") and not both_paid

    def _patch(self, patch: JsonObject) -> None:
        for update in map(as_object, [patch, *as_list(patch.get("updates"))]):
            entry = self._entries.get(as_text(update.get("id")))
            if entry and entry.messages:
                if "content" in update:
                    entry.messages = _with_content(entry.messages, update["content"])
                new = {result.call_id: result for result in _noted_results(update)}
                entry.results = [new.get(result.call_id, result) for result in entry.results]
        for id in as_list(patch.get("removeIds")):
            self._entries.pop(as_text(id), None)
        for id in map(as_text, as_list(patch.get("orderIds"))):
            if id in self._entries:
                self._entries[id] = self._entries.pop(id)

    def _history_to(self, last_id: str, usage: Usage) -> MessageChain | None:
        messages: list[Message] = []
        noted: list[ToolResult] = []
        for id, entry in self._entries.items():
            if entry.messages:
                if noted:
                    sent = {result.call_id for message in entry.messages for result in message.results}
                    messages += result_messages(result for result in noted if result.call_id not in sent)
                messages += entry.messages
                noted = entry.results
            if id == last_id:
                break
        return self._history.of(self._compactions.sent(messages, usage.input_tokens))


def _entry(record: JsonObject) -> _ChatEntry:
    if record["type"] != "gemini":
        return _ChatEntry(answers_of(record.get("content")) if record["type"] == "user" else [])
    reply = replace(reply_of(record.get("content")), reasoning="")  # thoughts are not sent back
    noted = map(as_object, as_list(record.get("toolCalls")))
    calls = reply.calls or tuple(
        tool_call(call.get("id"), call.get("name"), call.get("args")) for call in noted
    )
    return _ChatEntry([replace(reply, calls=calls)], _noted_results(record))


def _with_content(messages: list[Message], content: object) -> list[Message]:
    if messages[0].role is not Role.ASSISTANT:
        return answers_of(content)
    reply = reply_of(content)
    return [replace(reply, calls=reply.calls or messages[0].calls, reasoning="")]


def _noted_results(record: JsonObject) -> list[ToolResult]:
    results = []
    for call in map(as_object, as_list(record.get("toolCalls"))):
        id, noted = as_text(call.get("id")), call.get("result")
        # Each call may be given the results of all that were made with it.
        found = [ToolResult(id, noted)] if isinstance(noted, str) else results_of(noted)
        own = [result for result in found if result.call_id == id] or found
        results += [replace(result, call_id=id) for result in own[:1]]
    return results


def _usage(tokens: JsonObject) -> Usage:
    prompt, cached, thoughts = (as_count(tokens.get(name)) for name in ("input", "cached", "thoughts"))
    return Usage(
        uncached_tokens=max(0, prompt - cached) + as_count(tokens.get("tool")),
        cache_read_tokens=cached,
        output_tokens=as_count(tokens.get("output")) + thoughts,
        reasoning_tokens=thoughts,
    )


def _project(path: Path) -> str:
    """The folder that is noted beside the chats. Older versions have only a hash of it."""
    folder = next((parent.parent for parent in path.absolute().parents[:2] if parent.name == "chats"), None)
    if folder is None:
        return ""
    with suppress(OSError):
        return (folder / ".project_root").read_text("utf-8", "replace").strip()
    return folder.name[:12] if len(folder.name) == 64 else folder.name


READER = LogReader(
    agent="gemini-cli",
    title="Gemini CLI",
    command="gemini",
    folders=_folders,
    patterns=("*.jsonl", "*.json"),
    recognises=_recognises,
    read=_read,
    headers={"user-agent": "GeminiCLI"},
)
