"""What tells conversations apart and describes them: their starts, their roots, and the names of clients.

Each function that claims expects its caller to hold the lock of the runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import astuple, replace

from proxy.store import erasures
from proxy.store.aliases import alias, is_alias
from proxy.store.database import Session, marks
from proxy.store.records import NameRecord, RunRecord, StartRecord

_START = ", ".join(StartRecord.__struct_fields__)
_RUN = ", ".join(RunRecord.__struct_fields__)
_NAME = ", ".join(NameRecord.__struct_fields__)
_FILLED_IN = ("agent", "project", "title", "folded_title")
_ADD_START = f"""INSERT INTO starts ({_START}, folded_title)
    VALUES ({marks(len(StartRecord.__struct_fields__) + 1)})
    ON CONFLICT (conversation) DO UPDATE SET continued = starts.continued OR excluded.continued,
    {", ".join(f"{name} = coalesce(nullif(starts.{name}, ''), excluded.{name})" for name in _FILLED_IN)}
    WHERE (excluded.continued AND NOT starts.continued)
    OR {" OR ".join(f"(starts.{name} = '' AND excluded.{name} <> '')" for name in _FILLED_IN)}"""
_OF_LAST_CALL = """coalesce((SELECT {} FROM calls WHERE calls.conversation = {} AND purpose = 'client'
    ORDER BY calls.at_ms DESC, seq DESC LIMIT 1), {})"""
_LISTED = 16


class Link(NamedTuple):
    """An earlier call whose latest exchange is one of those that were asked for."""

    exchange: str
    caller: str
    conversation: str
    task: str
    at_ms: int


def add_start(session: Session, start: StartRecord) -> bool:
    """Store a start, or fill in what the stored one lacks. Says whether that changed anything."""
    return session.run(_ADD_START, [*astuple(start), start.title.casefold()]) > 0


def add_run(session: Session, run: RunRecord) -> bool:
    return (
        session.run(f"INSERT INTO runs ({_RUN}) VALUES ({marks(5)}) ON CONFLICT DO NOTHING", astuple(run)) > 0
    )


def add_name(session: Session, name: NameRecord) -> bool:
    sql = f"INSERT INTO names ({_NAME}) VALUES ({marks(4)}) ON CONFLICT DO NOTHING"
    return session.run(sql, astuple(name)) > 0


def all_records(session: Session) -> list[RunRecord | StartRecord | NameRecord]:
    return [
        *(RunRecord(*row) for row in session.rows(f"SELECT {_RUN} FROM runs")),
        *(_start(row) for row in session.rows(f"SELECT {_START} FROM starts")),
        *(NameRecord(*row) for row in session.rows(f"SELECT {_NAME} FROM names")),
    ]


def _start(row: Sequence[object]) -> StartRecord:
    start = StartRecord(*row)  # type: ignore[arg-type]
    return replace(start, continued=bool(start.continued))


def run_of(session: Session, root: str) -> RunRecord | None:
    rows = session.rows(f"SELECT {_RUN} FROM runs WHERE root = ?", [root])
    return RunRecord(*rows[0]) if rows else None


def last_turn(session: Session, conversation: str) -> int:
    return int(session.value(f"SELECT {_OF_LAST_CALL.format('turn', '?', 0)}", [conversation]))


def last_call_before_audiences(session: Session, conversation: str) -> tuple[int, str] | None:
    """The turn and tag of a conversation's last call, if that was booked in a format before 12."""
    rows = session.rows(
        """SELECT turn, tag, at_ms < (SELECT applied_ms FROM pleat_migrations WHERE version = 12) FROM calls
        WHERE conversation = ? AND purpose = 'client' ORDER BY at_ms DESC, seq DESC LIMIT 1""",
        [conversation],
    )
    return (rows[0][0], rows[0][1]) if rows and rows[0][2] else None


def exists(session: Session, conversation: str) -> bool:
    """Whether a conversation has rows, erased or not."""
    sql = "SELECT 1 FROM conversations WHERE name IN (?, ?)"
    return bool(session.value(sql, [conversation, alias(conversation)]))


def links(session: Session, exchanges: Sequence[str]) -> list[Link]:
    """The latest calls that had one of these exchanges last, newest first."""
    latest = f"""SELECT * FROM (SELECT {", ".join(Link._fields)} FROM calls
        WHERE exchange = ? AND exchange <> '' ORDER BY at_ms DESC LIMIT {_LISTED}) AS latest"""
    rows = session.rows(" UNION ALL ".join([latest] * len(exchanges)), exchanges) if exchanges else []
    return sorted((Link(*row) for row in rows), key=lambda link: -link.at_ms)


def open_starts(session: Session, questions: Sequence[str]) -> list[tuple[StartRecord, str]]:
    """The latest starts with these questions that nothing has continued, each with its call's outcome."""
    outcome = _OF_LAST_CALL.format("outcome", "starts.conversation", "''")
    latest = f"""SELECT * FROM (SELECT {_START}, {outcome} AS outcome FROM starts
        WHERE question = ? AND question <> '' AND NOT continued
        ORDER BY at_ms DESC LIMIT {_LISTED}) AS latest"""
    rows = session.rows(" UNION ALL ".join([latest] * len(questions)), questions) if questions else []
    return [(_start(row[:-1]), row[-1]) for row in rows]


def latest_of_agent(
    session: Session, caller: str, audience: str, agent: str, project: str
) -> tuple[int, str] | None:
    """When a caller's agent last called, and in which conversation. A project, if given, must match."""
    rows = session.rows(
        f"""SELECT coalesce(last_ms, at_ms), conversation FROM (
            SELECT conversation, at_ms, project FROM starts
            WHERE agent = ? AND agent <> '' AND caller = ? AND audience = ?
            ORDER BY at_ms DESC LIMIT {16 * _LISTED}
        ) AS latest LEFT JOIN conversations ON name = conversation WHERE project = ? OR ? = ''""",
        [agent, caller, audience, project, project],
    )
    return max(((row[0], row[1]) for row in rows), default=None)


def claim_start(session: Session, run: RunRecord, starts: Sequence[StartRecord], *, again: bool) -> str:
    """The conversation of a run: the stored one, else the first of the starts that nothing has continued.

    `again` puts a free start before the stored one. Empty if there is neither.
    """
    stored = run_of(session, run.root)
    if stored and stored.conversation and not again:
        return stored.conversation
    for start in starts:
        if not session.value("SELECT continued FROM starts WHERE conversation = ?", [start.conversation]):
            for kept_start in erasures.remains(session, [replace(start, continued=True)]):
                add_start(session, kept_start)
            for kept_run in erasures.remains(session, [replace(run, conversation=start.conversation)]):
                session.run("DELETE FROM runs WHERE root = ?", [run.root])
                add_run(session, kept_run)
            return start.conversation
    return stored.conversation if stored else ""


def named(session: Session, name: str, caller: str) -> str | None:
    found: str | None = session.value(
        "SELECT conversation FROM names WHERE name = ? AND caller = ?", [name, caller]
    )
    return found


def claim_name(session: Session, wanted: NameRecord, spellings: Sequence[str]) -> str:
    """The conversation that a caller means by a name: the stored one, else a spelling that is no other's."""
    if stored := named(session, wanted.name, wanted.caller):
        return stored
    free = (
        name
        for name in spellings[:-1]
        if not is_alias(name) and _owner(session, name) in (None, wanted.caller)
    )
    record = replace(wanted, conversation=next(free, spellings[-1]))
    for kept in erasures.remains(session, [record]):
        add_name(session, kept)
    return record.conversation


def _owner(session: Session, conversation: str) -> object:
    """The caller that has a name. Erased rows count, or their spend would meet another caller's budget."""
    first = "(SELECT caller FROM {} WHERE conversation = ? ORDER BY at_ms LIMIT 1)"
    either = f"SELECT coalesce({', '.join(map(first.format, ('names', 'calls', 'calls')))})"
    return session.value(either, [conversation, conversation, alias(conversation)])


def failed_starts(session: Session, since_ms: int) -> list[tuple[StartRecord, str]]:
    """The starts since then that nothing has continued and whose last call failed, each with its outcome."""
    outcome = _OF_LAST_CALL.format("outcome", "starts.conversation", "''")
    rows = session.rows(
        f"""SELECT * FROM (SELECT {_START}, {outcome} AS outcome FROM starts
        WHERE at_ms >= ? AND question <> '' AND NOT continued ORDER BY at_ms DESC LIMIT 10000) AS latest
        WHERE outcome NOT IN ('ok', '') ORDER BY at_ms""",
        [since_ms],
    )
    return [(_start(row[:-1]), row[-1]) for row in rows]
