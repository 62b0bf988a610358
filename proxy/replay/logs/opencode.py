"""opencode's sessions. Each step of the model is a call, and a fork copies messages under new ids.

It has kept them in JSON files, then in two sets of tables in SQLite. Each store, and an export, gives a
`_StoredSession`. A `_SessionPrompt` works out what was sent for its messages.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from proxy import jsonio
from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.replay.logs.files import is_database, json_records, small_document, unix_seconds
from proxy.replay.logs.histories import (
    Rewritable,
    blocks_of,
    fingerprint,
    json_text,
    reply_message,
    result_messages,
    shown_text,
    tool_call,
    user_message,
)
from proxy.replay.logs.reader import Flaw, LoggedCall, LogReader, MessageChain, Wanted, total_tokens
from proxy.wire.reply import Usage

_NEWER_KINDS = ("user", "synthetic", "system", "shell", "compaction", "skill", "idle")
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
_Stored = tuple[JsonObject, list[JsonObject]] | Flaw
"""A message and its parts."""

_Row = TypeVar("_Row")

_DAMAGED = "a damaged message"
_USAGE_OR_DAMAGE = """AND (instr(data, '"step-finish"') OR NOT json_valid(data))"""


def _folders(home: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    """Not the whole of its folder, which also holds copies of projects and its logins."""
    data = Path(environment.get("XDG_DATA_HOME") or home / ".local/share") / "opencode"
    if chosen := environment.get("OPENCODE_DB"):
        yield data / chosen
    yield from sorted(data.glob("opencode*.db")) or [data / "opencode.db"]
    yield data / "storage/session"
    yield from sorted(data.glob("project/*/storage/session/info"))


def _is_session_file(path: Path) -> bool:
    return (
        path.match("ses_*.json")
        and path.absolute().parent.parent.name == "session"
        and path.parent.name != "share"
    )


def _recognises(path: Path, records: list[JsonObject]) -> bool:
    if not records and is_database(path):
        return path.name.startswith("opencode") or _has_sessions(path)
    if _is_session_file(path):
        return True
    export = records[0] if records else {}
    return as_text(as_object(export.get("info")).get("id")).startswith("ses_") and "messages" in export


def _changed_seconds(path: Path) -> float:
    beside = _message_folder(path) if _is_session_file(path) else _write_ahead_log(path)
    return max(file.stat().st_mtime for file in (path, beside) if file.exists())


def _read(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    sessions: Iterator[_StoredSession | Flaw]
    if is_database(path):
        sessions = _in_database(path, wanted)
    else:
        sessions = _in_files(path) if _is_session_file(path) else _in_export(path)
    for session in sessions:
        yield from [session] if isinstance(session, Flaw) else _calls(session, wanted.history(session.root))


@dataclass(frozen=True, slots=True)
class _StoredSession:
    id: str
    root: str
    """The user's session: this one, unless it is a sub-agent's."""
    folder: str
    messages: Iterable[_Stored]
    """As versions before 2 keep them."""
    newer_messages: Iterable[JsonObject | Flaw] = ()


def _in_database(path: Path, wanted: Wanted) -> Iterator[_StoredSession | Flaw]:
    """Only the tables of sessions and messages are read: others hold credentials."""
    try:
        with closing(_connect(path)) as connection:
            yield from _SessionTables(connection).sessions(wanted)
    except sqlite3.Error:
        yield Flaw("a database that is damaged, locked or of an unknown version")


def _has_sessions(path: Path) -> bool:
    """Whether a database of any name is opencode's."""
    try:
        with closing(_connect(path)) as connection:
            tables = _SessionTables(connection).tables
    except sqlite3.Error:
        return False
    return {"session", "message", "part"} <= tables or "session_message" in tables


def _connect(path: Path) -> sqlite3.Connection:
    # Even a read-only connection would leave files beside a database that is not in use.
    mode = "mode=ro" if _write_ahead_log(path).exists() else "immutable=1"
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection


def _write_ahead_log(database: Path) -> Path:
    return Path(f"{database.resolve()}-wal")


def _in_files(path: Path) -> Iterator[_StoredSession]:
    """`path` is storage/session/PROJECT/ID.json, or in the first versions storage/session/info/ID.json."""

    def noted(session: str, name: str) -> str:
        return as_text(as_object(small_document(path.parent / f"{Path(session).name}.json")).get(name))

    root = _root(path.stem, lambda session: noted(session, "parentID"))
    yield _StoredSession(path.stem, root, noted(path.stem, "directory"), _filed_messages(path))


def _message_folder(session: Path) -> Path:
    sessions = session.absolute().parent.parent
    return (sessions if session.parent.name == "info" else sessions.parent) / "message" / session.stem


def _in_export(path: Path) -> Iterator[_StoredSession | Flaw]:
    for found in json_records(path):
        if isinstance(found, Flaw):
            yield found
            continue
        info, messages = as_object(found[1].get("info")), _objects(found[1].get("messages"))
        id = as_text(info.get("id")) or path.stem
        stored = [(as_object(message.get("info")), _objects(message.get("parts"))) for message in messages]
        yield _StoredSession(id, as_text(info.get("parentID")) or id, as_text(info.get("directory")), stored)


def _root(session: str, parent_of: Callable[[str], str | None]) -> str:
    seen = set()
    while session not in seen and (parent := parent_of(session)):
        seen.add(session)
        session = parent
    return session


def _objects(values: object) -> list[JsonObject]:
    return list(map(as_object, as_list(values)))


def _filed_messages(session: Path) -> Iterator[_Stored]:
    folder = _message_folder(session)
    parts_folder = folder.parent.parent / "part" / (session.stem if session.parent.name == "info" else "")
    for file in sorted(folder.glob("*.json")):
        info = small_document(file)
        parts = list(map(small_document, sorted(parts_folder.glob(f"{file.stem}/*.json"))))
        if not all(isinstance(document, dict) for document in (info, *parts)):
            yield Flaw(_DAMAGED, file.stem)
        if isinstance(info, dict):
            yield info, _objects(parts)


class _SessionTables:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute
        self.tables = {name for (name,) in self._run("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def sessions(self, wanted: Wanted) -> Iterator[_StoredSession]:
        """First those whose histories are wanted. Then the oldest, so that a call precedes its copies."""
        rows = {
            id: (as_text(parent), as_text(folder))
            for table in ("session", "session_v2")
            if table in self.tables
            for id, parent, folder in self._run(
                f"SELECT id, parent_id, directory FROM {table} ORDER BY time_created"
            )
        }
        if not self.tables & {"message", "session_message"}:
            raise sqlite3.DatabaseError("no table of messages")
        parents = {id: parent for id, (parent, _) in rows.items()}
        roots = {id: _root(id, parents.get) for id in rows}
        for id in sorted(rows, key=lambda id: not wanted.history(roots[id])):
            if self._last_message_ms(id) >= wanted.since_seconds * 1000:
                older = _until_damage(self._messages(id, wanted.history(roots[id])), id)
                yield _StoredSession(
                    id, roots[id], rows[id][1], older, _until_damage(self._newer_messages(id), id)
                )

    def _last_message_ms(self, session: str) -> int:
        tables = self.tables & {"message", "session_message"}
        queries = (f"SELECT max(time_created) FROM {table} WHERE session_id = ?" for table in tables)
        return max(self._run(query, (session,)).fetchone()[0] or 0 for query in queries)

    def _messages(self, session: str, with_text: bool) -> Iterator[_Stored]:
        if "message" not in self.tables:
            return
        only_usage = "" if with_text else _USAGE_OR_DAMAGE
        query = "SELECT id, data FROM message WHERE session_id = ? ORDER BY time_created, id"
        for id, data in self._run(query, (session,)):
            rows = self._run(f"SELECT data FROM part WHERE message_id = ? {only_usage} ORDER BY id", (id,))
            info, parts = _parsed(data), [_parsed(part) for (part,) in rows]
            if not info or not all(parts):
                yield Flaw(_DAMAGED, id)
            if info:
                yield info | {"id": id}, parts

    def _newer_messages(self, session: str) -> Iterator[JsonObject | Flaw]:
        if "session_message" not in self.tables:
            return
        columns = {row[1] for row in self._run("PRAGMA table_info(session_message)")}
        order = "seq" if "seq" in columns else "time_created, id"
        query = f"SELECT id, type, data FROM session_message WHERE session_id = ? ORDER BY {order}"
        for id, kind, data in self._run(query, (session,)):
            message = _parsed(data)
            yield message | {"id": id, "type": kind} if message else Flaw(_DAMAGED, id)


def _until_damage(rows: Iterator[_Row], session: str) -> Iterator[_Row | Flaw]:
    try:
        yield from rows
    except sqlite3.Error:
        yield Flaw("a damaged part of the database", session)


def _parsed(data: object) -> JsonObject:
    try:
        return as_object(jsonio.loads(data)) if isinstance(data, str | bytes) else {}
    except ValueError:
        return {}


@dataclass(slots=True)
class _SentMessage:
    """A message, and the id of the stored one that it comes from."""

    id: str
    message: Message
    cleared_seconds: float | None = None
    """When opencode put a note in place of this result."""


@dataclass
class _SessionPrompt:
    """One session's history, as it grows."""

    _sent: list[_SentMessage] = field(default_factory=list)
    _versions: Rewritable = field(default_factory=Rewritable)
    _asked: tuple[str, str] = ("", "")
    """The newest request for a compaction, and the first message that it keeps."""

    def add_user(self, id: str, parts: list[JsonObject]) -> None:
        self._sent += (_SentMessage(id, message) for message in user_message(*map(_user_text, parts)))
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
        self._sent += (_SentMessage(message["id"], replace(said, role=role)) for said in texts)

    def add_reply(
        self, id: str, parts: list[JsonObject], at_seconds: float, kept: bool
    ) -> MessageChain | None:
        """Returns the history that ends with it. One that is not `kept` is never sent again."""
        for sent in self._sent:
            if sent.cleared_seconds and sent.cleared_seconds <= at_seconds:
                (sent.message,) = result_messages([ToolResult(sent.message.results[0].call_id, _CLEARED)])
                sent.cleared_seconds = None
        tools = [part for part in parts if part.get("type") == "tool"]
        reply = reply_message(
            (as_text(part.get("text")) for part in parts if part.get("type") == "text"),
            map(_tool_call, tools),
            (as_text(part.get("text")) for part in parts if part.get("type") == "reasoning"),
        )
        history = self._versions.of([*(sent.message for sent in self._sent), reply])
        if kept and (reply.parts or reply.calls):
            self._sent += [_SentMessage(id, reply), *(_result(id, part) for part in tools)]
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
    is_sent = kind == "text" and not part.get("ignored")
    return as_text(part.get("text")) if is_sent else _STOCK_TEXTS.get(kind, "")


def _call_id(part: JsonObject) -> str:
    return as_text(part.get("callID") or part.get("id"))


def _tool_call(part: JsonObject) -> ToolCall:
    arguments = as_object(part.get("state")).get("input")
    return tool_call(_call_id(part), part.get("tool") or part.get("name"), arguments)


def _result(id: str, part: JsonObject) -> _SentMessage:
    state = as_object(part.get("state"))
    failed = state.get("status") != "completed"
    if failed:
        error = state.get("error")
        text = as_text(as_object(error).get("message") or error) or _INTERRUPTED
    else:
        text = "\n".join(map(shown_text, blocks_of(state.get("output") or state.get("content"))))
    cleared = as_object(state.get("time")).get("compacted") or as_object(part.get("time")).get("pruned")
    return _SentMessage(
        id, result_messages([ToolResult(_call_id(part), text, failed)])[0], unix_seconds(cleared)
    )


def _calls(session: _StoredSession, with_history: bool) -> Iterator[LoggedCall | Flaw]:
    """A session that was upgraded is in both sets of tables, not always under the same ids and times."""
    newer = list(_newer_calls(session, _SessionPrompt() if with_history else None))
    upgraded = Counter(_spent(call) for call in newer if isinstance(call, LoggedCall))
    for found in _older_calls(session, _SessionPrompt() if with_history else None):
        if isinstance(found, LoggedCall) and upgraded[_spent(found)]:
            upgraded[_spent(found)] -= 1
        else:
            yield found
    yield from newer


def _spent(call: LoggedCall) -> str:
    return fingerprint(call.usage, call.model)


def _older_calls(session: _StoredSession, prompt: _SessionPrompt | None) -> Iterator[LoggedCall | Flaw]:
    for stored in session.messages:
        if isinstance(stored, Flaw):
            yield stored
            continue
        info, parts = stored
        id = as_text(info.get("id"))
        if info.get("role") == "assistant":
            for step, tokens in _steps(info, parts):
                usage = _usage(tokens, _reasoning_is_apart(info, tokens))
                yield from _call(session, info, step, usage, prompt)
            if prompt and info.get("summary") is True and not info.get("error"):
                prompt.compact()
        elif info.get("role") != "user":
            yield Flaw("a message of an unknown kind", id)
        elif prompt:
            prompt.add_user(id, parts)


def _newer_calls(session: _StoredSession, prompt: _SessionPrompt | None) -> Iterator[LoggedCall | Flaw]:
    for message in session.newer_messages:
        if isinstance(message, Flaw):
            yield message
            continue
        kind, usage = as_text(message["type"]), _usage(as_object(message.get("tokens")), True)
        if kind == "assistant":
            yield from _call(session, message, _objects(message.get("content")), usage, prompt)
        elif kind not in _NEWER_KINDS and not kind.endswith("-switched"):
            yield Flaw("a message of an unknown kind", message["id"])
        else:
            if total_tokens(usage):
                yield from _call(session, message | {"summary": True}, [], usage, None)
            if prompt:
                prompt.add_newer(message)


def _steps(info: JsonObject, parts: list[JsonObject]) -> Iterator[tuple[list[JsonObject], JsonObject]]:
    """A message's calls, with their tokens. Early versions put several in one, which kept only the last's."""
    ends = [at for at, part in enumerate(parts) if part.get("type") == "step-finish"]
    if len(ends) < 2:
        yield parts, as_object((parts[ends[0]] if ends else {}).get("tokens") or info.get("tokens"))
        return
    for start, end in zip([0, *ends], ends, strict=False):
        yield parts[start:end], as_object(parts[end].get("tokens"))


def _call(
    session: _StoredSession,
    info: JsonObject,
    parts: list[JsonObject],
    usage: Usage,
    prompt: _SessionPrompt | None,
) -> Iterator[LoggedCall | Flaw]:
    id, times, error = as_text(info.get("id")), as_object(info.get("time")), as_object(info.get("error"))
    at_seconds = unix_seconds(times.get("created"))
    if at_seconds is None:
        yield Flaw("a reply without a time", id)
        return
    kept = not error or error.get("name") == "MessageAbortedError"
    history = prompt.add_reply(id, parts, at_seconds, kept) if prompt else None
    if not total_tokens(usage):
        # One that failed, is still being written or only runs the user's command has no such ending.
        if not error and info.get("finish") in ("stop", "length"):
            yield Flaw("a reply without usage", id)
        return
    model = as_text(info.get("modelID") or as_object(info.get("model")).get("id"))
    is_summary = info.get("summary") is True
    yield LoggedCall(
        id=fingerprint(usage, times["created"], times.get("completed"), model),
        at_seconds=at_seconds,
        model=model,
        usage=usage,
        session=session.root,
        subagent="" if session.id == session.root else session.id,
        project=session.folder or as_text(as_object(info.get("path")).get("cwd")),
        aside=is_summary,
        history=None if is_summary else history,
    )


def _reasoning_is_apart(info: JsonObject, tokens: JsonObject) -> bool:
    """Earlier versions kept the provider's count of the output. Only Google's leaves the reasoning out."""
    usage = _usage(tokens, True)
    if total := as_count(tokens.get("total")):
        return total >= usage.input_tokens + usage.output_tokens
    is_googles = "google" in as_text(info.get("providerID"))
    return is_googles or usage.reasoning_tokens > as_count(tokens.get("output"))


def _usage(tokens: JsonObject, reasoning_is_apart: bool) -> Usage:
    cache = as_object(tokens.get("cache"))
    output, reasoning = as_count(tokens.get("output")), as_count(tokens.get("reasoning"))
    return Usage(
        uncached_tokens=as_count(tokens.get("input")),
        cache_read_tokens=as_count(cache.get("read")),
        cache_write_tokens=as_count(cache.get("write")),
        output_tokens=output + reasoning if reasoning_is_apart else output,
        reasoning_tokens=reasoning,
    )


READER = LogReader(
    agent="opencode",
    title="opencode",
    command="opencode",
    folders=_folders,
    patterns=("opencode*.db", "ses_*.json", "session-ses_*.json"),
    recognises=_recognises,
    read=_read,
    changed_seconds=_changed_seconds,
    headers={"user-agent": "opencode/1"},
    api="responses",
)
