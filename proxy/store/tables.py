"""How each kind of record is written to its table, a batch at a time, and read back."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import astuple

from proxy import jsonio
from proxy.compaction import Prefix
from proxy.store import rollups
from proxy.store.database import Row, Session, Values, among, storable
from proxy.store.records import (
    CallRecord,
    EventRecord,
    NameRecord,
    ObjectRecord,
    QuotaRecord,
    RefusalRecord,
    RunRecord,
    ScoreRecord,
    StartRecord,
    Stop,
)
from proxy.store.scope import project_in

R = TypeVar("R", bound=msgspec.Struct)


class RecordTable(Generic[R]):
    """The table of one kind of record. Unless `columns` says otherwise, it has a column for each field."""

    def __init__(
        self,
        name: str,
        kind: type[R],
        key: Sequence[str],
        on_conflict: str = "DO NOTHING",
        *,
        columns: Sequence[str] = (),
        to_row: Callable[[R], Row] = astuple,
        to_fields: Callable[[dict[str, Any]], dict[str, Any]] = lambda row: row,
    ) -> None:
        self.name, self.kind, self.key = name, kind, key
        self.columns = columns or kind.__struct_fields__
        self._on_conflict = f"ON CONFLICT ({', '.join(key)}) {on_conflict}"
        self._to_row, self._to_fields = to_row, to_fields

    def absent(self, session: Session, records: Sequence[R]) -> list[R]:
        """The first record with each key that the table lacks."""
        key_of = attrgetter(*self.key)
        which, values = among(self.key[0], map(attrgetter(self.key[0]), records))
        rows = session.select(", ".join(self.key), f"{self.name} WHERE {which}", values)
        stored = {tuple(row) if len(row) > 1 else row[0] for row in rows}
        first: dict[object, R] = {}
        for record in records:
            first.setdefault(key_of(record), record)
        return [record for key, record in first.items() if key not in stored]

    def add(self, session: Session, records: Sequence[R]) -> None:
        session.insert(self.name, self.columns, list(map(self._to_row, records)), self._on_conflict)

    def load(self, session: Session, rest: str = "true", values: Values = ()) -> list[R]:
        """The records that the rest of a query selects."""
        sql = f"SELECT {', '.join(self.columns)} FROM {self.name} WHERE {rest}"
        return self.records(session.rows(sql, values))

    def records(self, rows: Sequence[Row]) -> list[R]:
        fields = [self._to_fields(dict(zip(self.columns, row, strict=True))) for row in rows]
        return msgspec.convert(fields, list[self.kind], strict=False)  # type: ignore[name-defined]


def _replacing(*columns: str, where: str) -> str:
    return f"DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in columns)} WHERE {where}"


def _event_row(event: EventRecord) -> Row:
    labels = map(storable, (event.kind, event.conversation, event.caller, event.tag, event.end_user))
    return [storable(event.id), event.at_ms, *labels, jsonio.dumps_spaced(event.detail, default=str)]


_FILLED_IN = ("agent", "project", "title", "folded_title")
STARTS = RecordTable(
    "starts",
    StartRecord,
    ["conversation"],
    f"""DO UPDATE SET continued = starts.continued OR excluded.continued,
    {", ".join(f"{name} = coalesce(nullif(starts.{name}, ''), excluded.{name})" for name in _FILLED_IN)}""",
    columns=(*StartRecord.__struct_fields__, "folded_title"),
    to_row=lambda start: (*astuple(start), start.title.casefold()),
)
RUNS = RecordTable("runs", RunRecord, ["root"])
NAMES = RecordTable("names", NameRecord, ["name", "caller"])
STOPS = RecordTable("stops", Stop, ["per", "subject"])
# Records may be replayed in any order, so these three replace only an earlier one.
OBJECTS = RecordTable(
    "objects",
    ObjectRecord,
    ["key", "caller"],
    _replacing("at_ms", "conversation", "tokens", "lead", "end_user", where="excluded.at_ms > objects.at_ms"),
)
QUOTAS = RecordTable(
    "quotas",
    QuotaRecord,
    ["caller", "plan", "window_minutes"],
    _replacing("at_ms", "used_ppm", "resets_at_ms", where="excluded.at_ms > quotas.at_ms"),
)
SCORES = RecordTable(
    "scores",
    ScoreRecord,
    ["conversation", "call_id"],
    _replacing("at_ms", "score", "success", where="excluded.at_ms >= scores.at_ms"),
)
EVENTS = RecordTable(
    "events",
    EventRecord,
    ["id"],
    to_row=_event_row,
    to_fields=lambda row: row | {"detail": jsonio.loads(row["detail"])},
)
REFUSALS = RecordTable(
    "refusals",
    RefusalRecord,
    ["id"],
    columns=("id", "at_ms", "conversation", *Prefix.__struct_fields__),
    to_row=lambda refusal: (refusal.id, refusal.at_ms, refusal.conversation, *astuple(refusal.prefix)),
    to_fields=lambda row: row | {"prefix": row},
)
PLAIN_TABLES: dict[type, RecordTable[Any]] = {
    table.kind: table for table in (REFUSALS, RUNS, STARTS, NAMES, OBJECTS, EVENTS, SCORES, QUOTAS)
}
"""The tables whose records need nothing but their own row."""

CALLS = RecordTable("calls", CallRecord, ["id"])
_READ_COLUMNS = ", ".join(project_in("page") if name == "project" else name for name in CALLS.columns)
_COST_COLUMNS = [
    name for name in CALLS.columns if name.endswith("_nanos") or name.startswith(("cost_", "stand_in_"))
]
# The `|| ''` keeps SQLite from grouping along the index of all conversations.
_NOTE_CONVERSATIONS = """
    INSERT INTO conversations (name, task, first_ms, last_ms)
    SELECT name, max(task), min(at_ms), max(at_ms)
    FROM (SELECT conversation || '' AS name, CASE WHEN thread IN ('', 'main') THEN task ELSE '' END AS task,
        at_ms FROM calls WHERE seq > ? AND seq <= ?) AS added
    WHERE name <> '' GROUP BY name
    ON CONFLICT (name) DO UPDATE SET
        task = coalesce(nullif(conversations.task, ''), excluded.task),
        first_ms = CASE WHEN excluded.first_ms < conversations.first_ms
            THEN excluded.first_ms ELSE conversations.first_ms END,
        last_ms = CASE WHEN excluded.last_ms > conversations.last_ms
            THEN excluded.last_ms ELSE conversations.last_ms END"""


def load_calls(session: Session, rest: str, values: Values) -> tuple[list[CallRecord], int]:
    """The calls that the rest of a query selects, oldest first, and the last one's `seq`."""
    page = f"(SELECT * FROM calls WHERE {rest}) AS page"
    rows = session.select(f"at_ms, seq, {_READ_COLUMNS}", page, values)
    rows.sort(key=lambda row: (row[0], row[1]))
    return CALLS.records([row[2:] for row in rows]), rows[-1][1] if rows else 0


def add_calls(session: Session, calls: Sequence[CallRecord]) -> list[CallRecord]:
    """Insert and sum those that are absent, and return them. The caller holds the ledger's lock."""
    new = CALLS.absent(session, calls)
    if not new:
        return []
    last_seq = session.value("SELECT coalesce(max(seq), 0) FROM calls")
    rows = [(seq, *astuple(call)) for seq, call in enumerate(new, last_seq + 1)]
    session.insert("calls", ("seq", *CALLS.columns), rows)
    # The upper bound tells both planners that these are few rows.
    added = [last_seq, last_seq + len(new)]
    rollups.add(session, ("seq > ? AND seq <= ?", added))
    session.run(_NOTE_CONVERSATIONS, added)
    if jobs := {call.job for call in new if call.job and call.usage_source != "none"}:
        _close_jobs(session, jobs)
    return new


def _close_jobs(session: Session, jobs: set[str]) -> None:
    """The calls that began a job have no cost of their own, once its usage has a row."""
    which, values = among("job", jobs)
    awaiting = f"calls WHERE {which} AND job <> '' AND usage_source = 'none' AND cost_nanos IS NULL"
    ids = [row[0] for row in session.select("id", awaiting, values)]
    set_costs(session, [CallRecord(id=call_id, at_ms=0, cost_source="none", cost_nanos=0) for call_id in ids])


def set_costs(session: Session, calls: Sequence[CallRecord]) -> None:
    """Give stored rows the costs that these have. The caller holds the ledger's lock."""
    changed = among("id", (call.id for call in calls))
    update = f"UPDATE calls SET {', '.join(f'{name} = ?' for name in _COST_COLUMNS)} WHERE id = ?"
    rollups.subtract(session, changed)
    for call in calls:
        session.run(update, attrgetter(*_COST_COLUMNS, "id")(call))
    rollups.add(session, changed)
