"""Where opencode has kept its sessions: JSON files, then two sets of tables in SQLite, and its exports."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

from proxy import jsonio
from proxy.agents.logs.documents import ITEM, json_members, small_document
from proxy.agents.logs.reader import Unread, Wanted
from proxy.jsonio import JsonObject, as_list, as_object, as_text

Stored = tuple[JsonObject, list[JsonObject]] | Unread
"""A message and its parts."""

Row = TypeVar("Row")

_DAMAGED = "a damaged message"
_USAGE_OR_DAMAGE = """AND (instr(data, '"step-finish"') OR NOT json_valid(data))"""


@dataclass(frozen=True, slots=True)
class Session:
    id: str
    root: str
    """The user's session: this one, unless it is a sub-agent's."""
    folder: str
    messages: Iterable[Stored]
    """As versions before 2 keep them."""
    newer_messages: Iterable[JsonObject | Unread] = ()


def in_database(path: Path, wanted: Wanted) -> Iterator[Session | Unread]:
    """Only the tables of sessions and messages are read: others hold credentials."""
    try:
        with closing(_connect(path)) as connection:
            yield from _Database(connection).sessions(wanted)
    except sqlite3.Error:
        yield Unread("a database that is damaged, locked or of an unknown version")


def has_sessions(path: Path) -> bool:
    """Whether a database of any name is opencode's."""
    try:
        with closing(_connect(path)) as connection:
            tables = _Database(connection).tables
    except sqlite3.Error:
        return False
    return {"session", "message", "part"} <= tables or "session_message" in tables


def _connect(path: Path) -> sqlite3.Connection:
    # Even a read-only connection would leave files beside a database that is not in use.
    mode = "mode=ro" if write_ahead_log(path).exists() else "immutable=1"
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection


def write_ahead_log(database: Path) -> Path:
    return Path(f"{database.resolve()}-wal")


def in_files(path: Path) -> Iterator[Session]:
    """`path` is storage/session/PROJECT/ID.json, or in the first versions storage/session/info/ID.json."""

    def noted(session: str, name: str) -> str:
        return as_text(as_object(small_document(path.parent / f"{Path(session).name}.json")).get(name))

    root = _root(path.stem, lambda session: noted(session, "parentID"))
    yield Session(path.stem, root, noted(path.stem, "directory"), _filed_messages(path))


def message_folder(session: Path) -> Path:
    sessions = session.absolute().parent.parent
    return (sessions if session.parent.name == "info" else sessions.parent) / "message" / session.stem


def in_export(path: Path) -> Iterator[Session]:
    members = json_members(path, lambda item: "info" in item and "parts" in item)
    first = next(members)
    info = as_object(first[1]) if not isinstance(first, Unread) and first[0] == "info" else {}
    messages = (
        found if isinstance(found, Unread) else (as_object(found[1]["info"]), _objects(found[1]["parts"]))
        for found in chain([first], members)
        if isinstance(found, Unread) or found[0] == ITEM
    )
    id = as_text(info.get("id")) or path.stem
    yield Session(id, as_text(info.get("parentID")) or id, as_text(info.get("directory")), messages)


def _root(session: str, parent_of: Callable[[str], str | None]) -> str:
    seen = set()
    while session not in seen and (parent := parent_of(session)):
        seen.add(session)
        session = parent
    return session


def _objects(values: object) -> list[JsonObject]:
    return list(map(as_object, as_list(values)))


def _filed_messages(session: Path) -> Iterator[Stored]:
    folder = message_folder(session)
    parts_folder = folder.parent.parent / "part" / (session.stem if session.parent.name == "info" else "")
    for file in sorted(folder.glob("*.json")):
        info, parts = (
            small_document(file),
            list(map(small_document, sorted(parts_folder.glob(f"{file.stem}/*.json")))),
        )
        if not all(isinstance(one, dict) for one in (info, *parts)):
            yield Unread(_DAMAGED, file.stem)
        if isinstance(info, dict):
            yield info, _objects(parts)


class _Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute
        self.tables = {name for (name,) in self._run("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def sessions(self, wanted: Wanted) -> Iterator[Session]:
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
                yield Session(id, roots[id], rows[id][1], older, _until_damage(self._newer_messages(id), id))

    def _last_message_ms(self, session: str) -> int:
        tables = self.tables & {"message", "session_message"}
        queries = (f"SELECT max(time_created) FROM {table} WHERE session_id = ?" for table in tables)
        return max(self._run(query, (session,)).fetchone()[0] or 0 for query in queries)

    def _messages(self, session: str, with_text: bool) -> Iterator[Stored]:
        if "message" not in self.tables:
            return
        only_usage = "" if with_text else _USAGE_OR_DAMAGE
        query = "SELECT id, data FROM message WHERE session_id = ? ORDER BY time_created, id"
        for id, data in self._run(query, (session,)):
            rows = self._run(f"SELECT data FROM part WHERE message_id = ? {only_usage} ORDER BY id", (id,))
            info, parts = _parsed(data), [_parsed(part) for (part,) in rows]
            if not info or not all(parts):
                yield Unread(_DAMAGED, id)
            if info:
                yield info | {"id": id}, parts

    def _newer_messages(self, session: str) -> Iterator[JsonObject | Unread]:
        if "session_message" not in self.tables:
            return
        columns = {row[1] for row in self._run("PRAGMA table_info(session_message)")}
        order = "seq" if "seq" in columns else "time_created, id"
        query = f"SELECT id, type, data FROM session_message WHERE session_id = ? ORDER BY {order}"
        for id, kind, data in self._run(query, (session,)):
            message = _parsed(data)
            yield message | {"id": id, "type": kind} if message else Unread(_DAMAGED, id)


def _until_damage(rows: Iterator[Row], session: str) -> Iterator[Row | Unread]:
    try:
        yield from rows
    except sqlite3.Error:
        yield Unread("a damaged part of the database", session)


def _parsed(data: object) -> JsonObject:
    try:
        return as_object(jsonio.loads(data)) if isinstance(data, str | bytes) else {}
    except ValueError:
        return {}
