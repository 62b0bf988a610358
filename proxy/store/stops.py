"""The stops that `pleat stop` has set. Every process reads them all, about twice a second."""

from collections.abc import Sequence

from proxy.store.database import Session
from proxy.store.records import Stop


def in_force(session: Session) -> list[Stop]:
    """All stops, oldest first."""
    rows = session.rows("SELECT per, subject, at_ms FROM stops ORDER BY at_ms, per, subject")
    return [Stop(*row) for row in rows]


def add(session: Session, stop: Stop) -> None:
    sql = "INSERT INTO stops (per, subject, at_ms) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    session.run(sql, [stop.per, stop.subject, stop.at_ms])


def lift(session: Session, stops: Sequence[Stop]) -> None:
    for stop in stops:
        session.run("DELETE FROM stops WHERE per = ? AND subject = ?", [stop.per, stop.subject])
