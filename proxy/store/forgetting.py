"""Erasing a conversation or the past, in short transactions so that calls in flight are not held up."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from proxy.store import erasures, rollups, tables
from proxy.store.aliases import alias
from proxy.store.database import Database, Lock, Session, Sql, among
from proxy.store.erasures import Erasure

_CALLS_PER_BATCH = 500
_ROWS_PER_BATCH = 100
_WAIT_SECONDS = 10
_KEYS = {
    **{table.name: ", ".join(table.key) for table in tables.PLAIN_TABLES.values()},
    **dict.fromkeys(("checkpoints", "summaries", "holds"), "id"),
    "carried_spend": "per, subject, month_ms",
}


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
        erasures.add(session, erasure._replace(before_ms=before_ms))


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
        tables.add_calls(session, [erasures.erased(row) for row in rows])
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
