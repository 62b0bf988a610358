"""Copy everything from one store into another. What is already there stays, so a copy can be repeated."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from proxy.store import forgetting, tables
from proxy.store.database import Lock
from proxy.store.reader import Reader
from proxy.store.records import Record
from proxy.store.scope import Scope
from proxy.store.store import Store

_BATCH_ROWS = 1000
_BATCH_CHECKPOINTS = 20


@dataclass(frozen=True)
class Copied:
    """What a copy added, and what it found there."""

    new: Counter[str]
    """How many records of each kind were added."""
    present: int
    """How many were there already."""


def adopt_secret(source: Store, target: Store) -> bool:
    """Give the target the source's secret, unless it has used its own. Says whether they now agree."""
    secret = source.secret()
    unused = " AND ".join(f"NOT EXISTS (SELECT 1 FROM {table})" for table in ("calls", "checkpoints", "runs"))
    with target.database.writing(Lock.LEDGER, 10) as session:
        session.run(f"UPDATE secrets SET value = ? WHERE name = 'caller' AND {unused}", [secret])
    return target.secret() == secret


def copy_records(source: Store, target: Store, on_progress: Callable[[int], None]) -> Copied:
    new: Counter[str] = Counter()
    seen = 0
    for records, size in ((_rows(source), _BATCH_ROWS), (_checkpoints(source), _BATCH_CHECKPOINTS)):
        while batch := list(islice(records, size)):
            new.update(str(record.__struct_config__.tag) for record in target.write(batch))
            seen += len(batch)
            on_progress(seen)
    _copy_carried_spend(source, target)
    # After the records, since a conversation that goes on keeps some that are older than an erasure.
    with source.database.reading() as session:
        noted = forgetting.erasures_after(session, 0)
    forgetting.note(target.database, *noted)
    for stop in source.stops():
        target.add_stop(stop)
    return Copied(new, seen - new.total())


def _copy_carried_spend(source: Store, target: Store) -> None:
    columns = ("per", "subject", "month_ms", "last_ms", "nanos")
    with source.database.reading() as session:
        rows = session.select(", ".join(columns), "carried_spend")
    with target.database.writing(Lock.LEDGER, 10) as session:
        session.insert("carried_spend", columns, rows, "ON CONFLICT DO NOTHING")


def _rows(source: Store) -> Iterator[Record]:
    with source.database.snapshot() as session:
        for table in tables.PLAIN_TABLES.values():
            yield from table.load(session)
        yield from Reader(session).each_call(Scope())


def _checkpoints(source: Store) -> Iterator[Record]:
    for table, load in (("checkpoints", source.checkpoint), ("summaries", source.summary)):
        with source.database.reading() as session:
            ids = session.rows(f"SELECT id FROM {table}")
        yield from (record for (record_id,) in ids if (record := load(record_id)))
