"""Erasing a conversation or the past, and what may still be stored of a record that an erasure covers.

- An erasure outlasts the command that made it, since work that began before it can end after it. A record's
  `at_ms` is the time at which its call arrived, so that tells such work from later use.
- Rows are erased in short transactions, so that calls in flight are not held up.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeVar, cast

from msgspec.structs import fields, replace

from proxy.store import rollups, tables
from proxy.store.database import Database, Lock, Session, Sql, among, marks
from proxy.store.records import CallRecord, ObjectRecord, Record, alias, is_alias
from proxy.store.scope import FOREVER_MS

R = TypeVar("R", bound=Record)
# Budgets, prices and sums go by these. Every other text of a row is erased, a new column's too.
_KEPT = """id caller tag upstream api request_model response_model service_tier region compaction error_class
    cost_omits stand_in_model job subscription tool_set""".split()  # noqa: SIM905
_BLANKS = {field.name: "" for field in fields(CallRecord) if field.type is str and field.name not in _KEPT}
_CALLS_PER_BATCH = 500
_ROWS_PER_BATCH = 100
_WAIT_SECONDS = 10
_KEYS = {
    **{table.name: ", ".join(table.key) for table in tables.PLAIN_TABLES.values()},
    **dict.fromkeys(("checkpoints", "summaries", "holds"), "id"),
    "carried_spend": "per, subject, month_ms",
}


class Erasure(NamedTuple):
    """An order to forget what one subject did before a time."""

    per: Literal["conversation", "total"]
    subject: str
    """Empty for `total`. A conversation is stored as its alias."""
    before_ms: int = FOREVER_MS
    spend: bool = False
    """The ledger's rows go too, and their money with them."""


_COLUMNS = ", ".join(Erasure._fields)


def _add(session: Session, erasure: Erasure) -> None:
    session.run(
        f"""INSERT INTO erasures ({_COLUMNS}) VALUES ({marks(4)}) ON CONFLICT (subject, per, spend)
        DO UPDATE SET before_ms = excluded.before_ms WHERE excluded.before_ms > erasures.before_ms""",
        erasure._replace(subject=alias(erasure.subject)),
    )


def erasures_after(session: Session, at_ms: int) -> list[Erasure]:
    """The erasures that can cover a record of this time, or a later one. For recent work there are none."""
    rows = session.rows(f"SELECT {_COLUMNS} FROM erasures WHERE before_ms > ?", [at_ms])
    return [Erasure(per, subject, before_ms, bool(spend)) for per, subject, before_ms, spend in rows]


def covering(session: Session, records: Sequence[Record]) -> list[list[Erasure]]:
    """For each record, the erasures that it falls under."""
    by_subject = defaultdict(list)
    for erasure in erasures_after(session, min(record.at_ms for record in records)):
        by_subject[erasure.per, erasure.subject].append(erasure)
    if not by_subject:
        return [[]] * len(records)
    return [
        [
            erasure
            for key in (("total", ""), ("conversation", alias(getattr(record, "conversation", ""))))
            for erasure in by_subject.get(key, ())
            if record.at_ms < erasure.before_ms
        ]
        for record in records
    ]


def remains(session: Session, records: Sequence[R]) -> list[R]:
    """What the erasures leave of these records. Each write asks this, within its transaction."""
    left: list[Record] = []
    for record, erasures in zip(records, covering(session, records), strict=True):
        # A batch's cost is booked late, with the labels of a row that may be erased by then.
        if isinstance(record, CallRecord) and (erasures or is_alias(record.conversation)):
            if not any(erasure.spend for erasure in erasures):
                left.append(erased(record))
        elif not erasures:
            left.append(record)
        elif isinstance(record, ObjectRecord):  # it must still have an owner
            left.append(replace(record, conversation=""))
    return cast(list[R], left)


def erased(call: CallRecord) -> CallRecord:
    """A row with its figures, and without its text or its conversation's name."""
    return replace(
        replace(call, **_BLANKS),
        erased=True,
        conversation=alias(call.conversation),
        cache_miss=call.cache_miss_cause,
        # The comparison of the groups needs scores, and whole conversations.
        holdout_group="",
        holdout_ppm=0,
        holdout_due=False,
    )


@dataclass(frozen=True)
class Forgotten:
    """How much was erased."""

    calls: int
    checkpoints: int
    scrubbed: bool
    """Whether the database's files are known to be rid of the text too."""


def note(database: Database, erasure: Erasure) -> None:
    """Make later writes heed an erasure. When this returns, no write that has missed it is still open."""
    # What has not happened yet cannot be forgotten.
    before_ms = min(erasure.before_ms, time.time_ns() // 10**6 + 1)
    with database.writing(Lock.ERASURES, _WAIT_SECONDS) as session:
        _add(session, erasure._replace(before_ms=before_ms))


def forget(database: Database, erasure: Erasure) -> Forgotten:
    note(database, erasure)
    which, values = _selection(erasure)
    others = _of_the_past(database, erasure) if erasure.per == "total" else _of_subject(database, erasure)
    checkpoints = _delete(database, "checkpoints", which, values)
    for table in ("summaries", "refusals", "events", "scores"):
        others += _delete(database, table, which, values)
    if erasure.spend:  # a run holds only hashes, by which an unnamed conversation still meets its cap
        others += _delete(database, "runs", which, values)
    others += _update(database, "objects", "conversation = ''", f"conversation > '' AND {which}", values)
    # The calls go last: while one is left, an interrupted command can find the conversation again.
    count = _in_batches(database, partial(_erase_calls, erasure), _CALLS_PER_BATCH)
    return Forgotten(count, checkpoints, database.scrub() if count or checkpoints or others else True)


def _selection(erasure: Erasure) -> Sql:
    """The rows that an erasure covers, in any table with a conversation and a time."""
    if erasure.per == "total":
        return "at_ms < ?", [erasure.before_ms]
    return "conversation IN (?, ?) AND at_ms < ?", [
        erasure.subject,
        alias(erasure.subject),
        erasure.before_ms,
    ]


def _of_subject(database: Database, erasure: Erasure) -> int:
    """Erase what only the forgetting of a conversation selects. Returns how many rows that changed."""
    (which, values), name = _selection(erasure), erasure.subject
    count = sum(_delete(database, table, which, values) for table in ("starts", "names"))
    if name != alias(name):
        count += _update(database, "holds", "conversation = ?", "conversation = ?", [alias(name), name])
    if erasure.spend:
        count += _delete(database, "carried_spend", "per = 'conversation' AND subject = ?", [alias(name)])
    return count


def _of_the_past(database: Database, erasure: Erasure) -> int:
    """Erase what only the forgetting of the past selects. Returns how many rows that changed."""
    which, values = _selection(erasure)
    count = _delete(database, "quotas", which, values)
    # A conversation that goes on keeps its name and project, but its first words are as old as it is.
    for table in ("starts", "names"):
        goes_on = f"SELECT 1 FROM calls WHERE calls.conversation = {table}.conversation AND calls.at_ms >= ?"
        count += _delete(database, table, f"{which} AND NOT EXISTS ({goes_on})", values * 2)
    count += _update(database, "starts", "title = '', folded_title = ''", f"{which} AND title <> ''", values)
    if erasure.spend:
        count += _delete(database, "carried_spend", "last_ms < ?", values)
    return count


def _erase_calls(erasure: Erasure, session: Session) -> int:
    """Take a batch of rows out of the ledger and its sums, and put back what the erasure leaves of them."""
    which, values = _selection(erasure)
    which += "" if erasure.spend else " AND NOT erased"
    rows, _ = tables.load_calls(session, f"{which} ORDER BY at_ms, seq LIMIT {_CALLS_PER_BATCH}", values)
    if not rows:
        return 0
    batch = among("id", (row.id for row in rows))
    rollups.subtract(session, batch)
    session.run(f"DELETE FROM calls WHERE {batch[0]}", batch[1])
    touched, names = among("name", {row.conversation for row in rows})
    left = "FROM calls WHERE conversation = conversations.name"
    session.run(f"DELETE FROM conversations WHERE {touched} AND NOT EXISTS (SELECT 1 {left})", names)
    change = f"has_lost_calls = true, first_ms = (SELECT min(at_ms) {left})"
    session.run(f"UPDATE conversations SET {change} WHERE {touched}", names)
    if not erasure.spend:
        tables.add_calls(session, [erased(row) for row in rows])
    return len(rows)


def _delete(database: Database, table: str, which: str, values: list[object]) -> int:
    sql = f"DELETE FROM {table} WHERE {_some_of(table, which)}"
    return _in_batches(database, lambda session: session.run(sql, values), _ROWS_PER_BATCH)


def _update(database: Database, table: str, change: str, which: str, values: list[object]) -> int:
    """Change rows in such a way that `which` no longer selects them."""
    sql = f"UPDATE {table} SET {change} WHERE {_some_of(table, which)}"
    return _in_batches(database, lambda session: session.run(sql, values), _ROWS_PER_BATCH)


def _some_of(table: str, which: str) -> str:
    return f"({_KEYS[table]}) IN (SELECT {_KEYS[table]} FROM {table} WHERE {which} LIMIT {_ROWS_PER_BATCH})"


def _in_batches(database: Database, step: Callable[[Session], int], size: int) -> int:
    """Repeat a step until it handles fewer rows than a batch has. Returns how many it handled."""
    total = 0
    while True:
        started = time.monotonic()
        with database.writing(Lock.LEDGER, _WAIT_SECONDS) as session:
            count = step(session)
        total += count
        if count < size:
            return total
        # Other processes poll for the lock, so it stays free for as long as it was held.
        time.sleep(min(time.monotonic() - started, 0.2))
