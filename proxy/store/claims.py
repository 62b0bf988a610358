"""What processes claim from one another: a run's ordinal, a summary job, a part of a budget.

Each function that claims expects its caller to hold the matching lock.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from proxy.store import rollups
from proxy.store.database import Session
from proxy.store.records import JobLease, Prefix, RunRecord


class Cap(NamedTuple):
    """A limit on what one subject spends from a time on."""

    per: Literal["conversation", "tag", "caller", "total"]
    subject: str
    since_ms: int
    limit_nanos: int | None


class Hold(NamedTuple):
    """Money set aside for a call in flight."""

    id: str
    conversation: str
    tag: str
    caller: str
    nanos: int
    expires_at_ms: int


def stored_ordinal(session: Session, root: str) -> int | None:
    ordinal: int | None = session.value("SELECT ordinal FROM runs WHERE root = ?", [root])
    return ordinal


def add_run(session: Session, run: RunRecord) -> bool:
    sql = "INSERT INTO runs (root, opening, ordinal, at_ms) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
    return session.run(sql, [run.root, run.opening, run.ordinal, run.at_ms]) > 0


def claim_run(session: Session, run: RunRecord) -> int:
    free = session.value("SELECT coalesce(max(ordinal) + 1, 0) FROM runs WHERE opening = ?", [run.opening])
    add_run(session, RunRecord(run.root, run.opening, free, run.at_ms))
    return stored_ordinal(session, run.root) or 0


def next_ordinals(session: Session, limit: int) -> dict[str, int]:
    """The next free ordinal of each recent opening, oldest first.

    Only the latest runs are read, so that the time taken does not grow with the ledger.
    """
    sql = """SELECT opening, (SELECT max(ordinal) + 1 FROM runs WHERE runs.opening = latest.opening)
        FROM (SELECT opening, at_ms FROM runs ORDER BY at_ms DESC LIMIT ?) AS latest
        GROUP BY opening ORDER BY max(at_ms) DESC LIMIT ?"""
    return {row[0]: row[1] for row in reversed(session.rows(sql, [max(10 * limit, 10_000), limit]))}


def claim_job(session: Session, lease: JobLease, now_ms: int, blocks: Callable[[JobLease], bool]) -> bool:
    session.run("DELETE FROM jobs WHERE expires_at_ms <= ?", [now_ms])
    root = lease.prefix.root
    running = session.select("id, key, length, expires_at_ms", "jobs WHERE root = ?", [root])
    if any(
        blocks(JobLease(id_, Prefix(root, key, length), ends_ms)) for id_, key, length, ends_ms in running
    ):
        return False
    session.run(
        """INSERT INTO jobs (id, root, key, length, expires_at_ms) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET expires_at_ms = excluded.expires_at_ms""",
        [lease.id, root, lease.prefix.key, lease.prefix.length, lease.expires_at_ms],
    )
    return True


def place_hold(session: Session, hold: Hold, now_ms: int, caps: Sequence[Cap]) -> list[int]:
    session.run("DELETE FROM holds WHERE expires_at_ms <= ? OR id = ?", [now_ms, hold.id])
    used = [_used_nanos(session, cap) for cap in caps]
    if all(cap.limit_nanos is None or nanos < cap.limit_nanos for cap, nanos in zip(caps, used, strict=True)):
        session.run(f"INSERT INTO holds ({', '.join(Hold._fields)}) VALUES (?, ?, ?, ?, ?, ?)", hold)
    return used


def _used_nanos(session: Session, cap: Cap) -> int:
    # One statement, so that a call being booked counts as its hold or as its cost, never as neither.
    spent, values = rollups.spent(cap.per, cap.subject, cap.since_ms)
    held = "SELECT coalesce(sum(nanos), 0) FROM holds"
    if cap.per != "total":
        held += f" WHERE {cap.per} = ?"
        values.append(cap.subject)
    return int(session.value(f"SELECT ({spent}) + ({held})", values))
