"""What processes claim from one another: a summary job, or a part of a budget.

Each function that claims expects its caller to hold the matching lock.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from proxy.compaction import Prefix
from proxy.store import rollups
from proxy.store.database import Session
from proxy.store.records import JobLease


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
