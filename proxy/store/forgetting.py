"""Deleting a conversation or the past, in short transactions so that calls in flight are not held up."""

import time
from dataclasses import dataclass, replace

from proxy.store import holdouts, rollups
from proxy.store.database import Database, Lock, Session, marks

_CALLS_PER_BATCH = 500
_ROWS_PER_BATCH = 100
_WAIT_SECONDS = 10
_CARRIED_KEY = "per, subject, month_ms"
_KEYS = {
    "checkpoints": "id",
    "summaries": "id",
    "refusals": "id",
    "events": "id",
    "scores": "conversation, call_id",
}


@dataclass(frozen=True)
class Forgotten:
    """How much was deleted."""

    calls: int
    checkpoints: int
    scrubbed: bool
    """Whether the database's files are known to be rid of the text too."""


def forget_conversation(database: Database, conversation: str) -> Forgotten:
    roots = " UNION ".join(
        f"SELECT root FROM {table} WHERE conversation = ?" for table in ("checkpoints", "summaries")
    )
    _delete(database, "runs", "root", f"root IN ({roots})", [conversation] * 2)
    for table, key in (("runs", "root"), ("starts", "conversation"), ("names", "name, caller")):
        _delete(database, table, key, "conversation = ?", [conversation])
    _delete(database, "carried_spend", _CARRIED_KEY, "per = 'conversation' AND subject = ?", [conversation])
    return _forget(database, "conversation = ?", conversation)


def forget_before(database: Database, before_ms: int, carry: rollups.Carry | None) -> Forgotten:
    if carry is None:
        _delete(database, "carried_spend", _CARRIED_KEY, "last_ms < ?", [before_ms])
    _delete(database, "runs", "root", "at_ms < ?", [before_ms])
    _delete(database, "quotas", "caller, plan, window_minutes", "at_ms < ?", [before_ms])
    # A conversation that goes on keeps its name and project, but its first words are as old as it is.
    goes_on = "EXISTS (SELECT 1 FROM calls WHERE calls.conversation = {}.conversation AND calls.at_ms >= ?)"
    _delete(
        database, "starts", "conversation", f"at_ms < ? AND NOT {goes_on.format('starts')}", [before_ms] * 2
    )
    with database.writing(Lock.LEDGER, _WAIT_SECONDS) as session:
        session.run(
            "UPDATE starts SET title = '', folded_title = '' WHERE at_ms < ? AND title <> ''", [before_ms]
        )
    forgotten = _forget(database, "at_ms < ?", before_ms, carry)
    # While a budget counts what was spent under a name, no other caller may have it.
    counted = "SELECT 1 FROM carried_spend WHERE per = 'conversation' AND subject = names.conversation"
    unused = f"at_ms < ? AND NOT {goes_on.format('names')} AND NOT EXISTS ({counted})"
    if _delete(database, "names", "name, caller", unused, [before_ms] * 2):
        return replace(forgotten, scrubbed=database.scrub())
    return forgotten


def _forget(database: Database, which: str, value: object, carry: rollups.Carry | None = None) -> Forgotten:
    # The calls go last: while one is left, an interrupted command can find the conversation again.
    deleted = {table: _delete(database, table, key, which, [value]) for table, key in _KEYS.items()}
    calls = 0
    while True:
        started = time.monotonic()
        with database.writing(Lock.LEDGER, _WAIT_SECONDS) as session:
            count = _delete_calls(session, which, value, carry)
        calls += count
        if count < _CALLS_PER_BATCH:
            break
        _give_way(started)
    scrubbed = database.scrub() if calls or any(deleted.values()) else True
    return Forgotten(calls, deleted["checkpoints"], scrubbed)


def _delete(database: Database, table: str, key: str, which: str, values: list[object]) -> int:
    sql = f"""DELETE FROM {table}
        WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {which} LIMIT {_ROWS_PER_BATCH})"""
    total = 0
    while True:
        started = time.monotonic()
        with database.writing(Lock.LEDGER, _WAIT_SECONDS) as session:
            count = session.run(sql, values)
        total += count
        if count < _ROWS_PER_BATCH:
            return total
        _give_way(started)


def _delete_calls(session: Session, which: str, value: object, carry: rollups.Carry | None) -> int:
    oldest = f"SELECT seq, conversation FROM calls WHERE {which} ORDER BY at_ms LIMIT {_CALLS_PER_BATCH}"
    rows = session.select("seq, conversation", f"({oldest}) AS oldest", [value])
    if not rows:
        return 0
    seqs, names = [row[0] for row in rows], list({row[1] for row in rows})
    batch, touched = f"seq IN ({marks(len(seqs))})", f"name IN ({marks(len(names))})"
    if carry:
        rollups.carry_over(session, batch, seqs, carry)
    rollups.subtract(session, batch, seqs)
    session.run(f"DELETE FROM calls WHERE {batch}", seqs)
    holdouts.forget(session, names)
    left = "FROM calls WHERE conversation = conversations.name"
    session.run(f"DELETE FROM conversations WHERE {touched} AND NOT EXISTS (SELECT 1 {left})", names)
    session.run(f"UPDATE conversations SET first_ms = (SELECT min(at_ms) {left}) WHERE {touched}", names)
    return len(rows)


def _give_way(started: float) -> None:
    """Leave the lock free for as long as it was held. Other processes poll for it."""
    time.sleep(min(time.monotonic() - started, 0.2))
