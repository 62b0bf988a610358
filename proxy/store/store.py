"""The store: everything that Pleat keeps in a database. Synchronous, and safe to share between threads."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from proxy.compaction import CheckpointRecord, Prefix, SummaryRecord
from proxy.store import checkpoints, forgetting, rollups, tables
from proxy.store.checkpoints import Checksummed
from proxy.store.database import Database, Lock, Session, StoreUnavailable, Values, among
from proxy.store.forgetting import Erasure, Forgotten
from proxy.store.reader import Assignment, Reader
from proxy.store.records import (
    SUBJECTS,
    Anchor,
    CallRecord,
    JobLease,
    NameRecord,
    ObjectRecord,
    Per,
    Record,
    RefusalRecord,
    RunRecord,
    StartRecord,
    Stop,
    alias,
    is_alias,
)

_LEDGER_WAIT_SECONDS = 2.0
_COMMAND_WAIT_SECONDS = 10.0
_CALL_WAIT_SECONDS = 0.25  # a client's call is waiting for these
_LISTED = 16
_LAST_CALL = """FROM calls WHERE calls.conversation = {} AND purpose = 'client'
    ORDER BY calls.at_ms DESC, seq DESC LIMIT 1"""
_MOST_RECENT_STARTS = 10_000
_OPEN_STARTS = f"""SELECT * FROM (
    SELECT coalesce((SELECT outcome {_LAST_CALL.format("starts.conversation")}), '') AS outcome,
        {", ".join(tables.STARTS.columns)}
    FROM starts WHERE {{which}} AND question <> '' AND NOT continued ORDER BY at_ms DESC LIMIT {{limit}}
) AS latest"""
_ANCHORS = """(
    SELECT * FROM (
        SELECT 'checkpoint' AS kind, id, key, length, generation FROM checkpoints
        WHERE root = ? AND length <= ? ORDER BY length DESC LIMIT ?
    ) AS longest
    UNION ALL SELECT 'summary', id, key, length, generation FROM summaries WHERE root = ? AND length <= ?
    UNION ALL SELECT 'refusal', id, key, length, 0 FROM refusals WHERE root = ? AND length <= ?
) AS anchors"""


class Link(NamedTuple):
    """An earlier call whose latest exchange is one of those that were asked for."""

    exchange: str
    caller: str
    conversation: str
    task: str
    at_ms: int


class Cap(NamedTuple):
    """A limit on what one subject spends from a time on."""

    per: Per
    subject: str
    since_ms: int
    limit_nanos: int | None


class Store:
    """Reads and writes Pleat's records.

    Every method raises StoreUnavailable when the database fails, and has then changed nothing.
    Of a record that an erasure covers, every method stores only what `forgetting.remains` leaves.
    """

    def __init__(self, database: Database, *, exists: bool = True) -> None:
        self.database = database
        self.exists = exists
        """False for the empty stand-in that a reading command gets where there is no ledger yet."""

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *fault: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def read(self) -> Iterator[Reader]:
        """A reader of one snapshot, for reports.

        Do not keep it across a long wait: it holds a transaction open.
        """
        with self.database.snapshot() as session:
            yield Reader(session)

    def secret(self) -> bytes:
        """The key of the callers' hashes."""
        with self.database.reading() as session:
            return bytes(session.value("SELECT value FROM secrets WHERE name = 'caller'"))

    def write(self, records: Sequence[Record]) -> list[Record]:
        """Store records in one transaction, and return those that were absent. A call's hold is released."""
        if not records:
            return []
        with self.database.writing(Lock.LEDGER, _LEDGER_WAIT_SECONDS) as session:
            booked, ids = among("id", (record.id for record in records if isinstance(record, CallRecord)))
            session.run(f"DELETE FROM holds WHERE {booked}", ids)
            has_erased = forgetting.catch_up(session, records)
            by_kind: defaultdict[type, list[Any]] = defaultdict(list)
            for record in forgetting.remains(session, records):
                by_kind[type(record)].append(record)
            new: list[Record] = []
            for kind, batch in by_kind.items():
                if kind is CallRecord:
                    new += tables.add_calls(session, batch)
                elif table := tables.PLAIN_TABLES.get(kind):
                    new += table.absent(session, batch)
                    table.add(session, batch)
                else:  # each may have to replace a damaged one
                    new += [record for record in batch if not checkpoints.add(session, record)]
        if has_erased:
            with suppress(StoreUnavailable):
                self.database.scrub()
        return new

    def set_costs(self, rows: Sequence[CallRecord]) -> None:
        """Give stored rows the costs that these have."""
        with self.database.writing(Lock.LEDGER, _LEDGER_WAIT_SECONDS) as session:
            tables.set_costs(session, rows)

    def rename_job(self, old: str, new: str) -> None:
        with self.database.writing(Lock.LEDGER, _LEDGER_WAIT_SECONDS) as session:
            session.run("UPDATE calls SET job = ? WHERE job = ? AND job <> ''", [new, old])

    def anchors(self, root: str, max_length: int, most_checkpoints: int = 2**31) -> list[Anchor]:
        """What is stored under a root, for at most `max_length` messages. Of the checkpoints, the longest."""
        columns = (
            "kind, CAST(id AS TEXT), CAST(key AS TEXT), CAST(length AS BIGINT), CAST(generation AS BIGINT)"
        )
        with self.database.reading() as session:
            rows = session.select(
                columns, _ANCHORS, [root, max_length, most_checkpoints, *[root, max_length] * 2]
            )
        return [Anchor(kind, id_, Prefix(root, key, length), gen) for kind, id_, key, length, gen in rows]

    def checkpoint(self, checkpoint_id: str) -> CheckpointRecord | None:
        return self._load(CheckpointRecord, checkpoint_id)

    def summary(self, summary_id: str) -> SummaryRecord | None:
        return self._load(SummaryRecord, summary_id)

    def add_checkpoint(self, record: CheckpointRecord) -> CheckpointRecord:
        """Store a checkpoint, and return the one that now has its id: an earlier one wins."""
        with self.database.writing(Lock.CHECKPOINTS, _CALL_WAIT_SECONDS, record.id) as session:
            if not forgetting.remains(session, [record]):
                return record
            return checkpoints.add(session, record) or record

    def add_summary(self, record: SummaryRecord) -> None:
        with self.database.writing(Lock.CHECKPOINTS, _CALL_WAIT_SECONDS, record.id) as session:
            if forgetting.remains(session, [record]):
                checkpoints.add(session, record)

    def add_refusal(self, record: RefusalRecord) -> None:
        with self.database.writing(Lock.CHECKPOINTS, _CALL_WAIT_SECONDS, record.id) as session:
            tables.REFUSALS.add(session, forgetting.remains(session, [record]))

    def _load(self, kind: type[Checksummed], record_id: str) -> Checksummed | None:
        with suppress(checkpoints.Damaged), self.database.reading() as session:
            return checkpoints.load(session, kind, record_id)
        with (
            suppress(StoreUnavailable),
            self.database.writing(Lock.CHECKPOINTS, _CALL_WAIT_SECONDS, record_id) as session,
        ):
            return checkpoints.load_or_delete(session, kind, record_id)
        return None

    def run_of(self, root: str) -> RunRecord | None:
        with self.database.reading() as session:
            return next(iter(tables.RUNS.load(session, "root = ?", [root])), None)

    def last_call_before_audiences(self, conversation: str) -> tuple[int, str] | None:
        """The turn and tag of a conversation's last call, if that was booked in a format before 12."""
        is_old = "at_ms < (SELECT applied_ms FROM pleat_migrations WHERE version = 12)"
        with self.database.reading() as session:
            rows = session.rows(f"SELECT turn, tag, {is_old} {_LAST_CALL.format('?')}", [conversation])
        return (rows[0][0], rows[0][1]) if rows and rows[0][2] else None

    def holdout_of(self, conversation: str) -> Assignment | None:
        with self.database.reading() as session:
            return Reader(session).holdout_of(conversation)

    def links(self, exchanges: Sequence[str]) -> list[Link]:
        """The latest calls that had one of these exchanges last, newest first."""
        latest = f"""SELECT * FROM (SELECT {", ".join(Link._fields)} FROM calls
            WHERE exchange = ? AND exchange <> '' ORDER BY at_ms DESC LIMIT {_LISTED}) AS latest"""
        with self.database.reading() as session:
            rows = session.rows(" UNION ALL ".join([latest] * len(exchanges)), exchanges) if exchanges else []
        return sorted((Link(*row) for row in rows), key=lambda link: -link.at_ms)

    def open_starts(self, questions: Sequence[str]) -> list[tuple[StartRecord, str]]:
        """The latest starts with these questions that nothing has continued, each with its call's outcome."""
        latest = _OPEN_STARTS.format(which="question = ?", limit=_LISTED)
        return self._starts(" UNION ALL ".join([latest] * len(questions)), questions) if questions else []

    def failed_starts(self, since_ms: int) -> list[tuple[StartRecord, str]]:
        """Like `open_starts`, for the recent ones whose call failed, oldest first."""
        latest = _OPEN_STARTS.format(which="at_ms >= ?", limit=_MOST_RECENT_STARTS)
        return self._starts(f"{latest} WHERE outcome NOT IN ('ok', '') ORDER BY at_ms", [since_ms])

    def _starts(self, sql: str, values: Values) -> list[tuple[StartRecord, str]]:
        with self.database.reading() as session:
            rows = session.rows(sql, values)
        starts = tables.STARTS.records([row[1:] for row in rows])
        return [(start, row[0]) for start, row in zip(starts, rows, strict=True)]

    def latest_of_agent(self, caller: str, audience: str, agent: str, project: str) -> tuple[int, str] | None:
        """When a caller's agent last called, and in which conversation. A project, if given, must match."""
        sql = f"""SELECT coalesce(last_ms, at_ms), conversation FROM (
            SELECT conversation, at_ms, project FROM starts
            WHERE agent = ? AND agent <> '' AND caller = ? AND audience = ?
            ORDER BY at_ms DESC LIMIT {16 * _LISTED}
        ) AS latest LEFT JOIN conversations ON name = conversation WHERE project = ? OR ? = ''"""
        with self.database.reading() as session:
            rows = session.rows(sql, [agent, caller, audience, project, project])
        return max(((row[0], row[1]) for row in rows), default=None)

    def add_starts(self, starts: Sequence[StartRecord]) -> None:
        """Store starts, or fill in what the stored ones lack."""
        with self.database.writing(Lock.RUNS, _CALL_WAIT_SECONDS, starts[0].conversation) as session:
            tables.STARTS.add(session, forgetting.remains(session, starts))

    def claim_start(self, run: RunRecord, starts: Sequence[StartRecord], *, again: bool = False) -> str:
        """The conversation of a run: the stored one, else the first of the starts that nothing has continued.

        `again` puts a free start before the stored one. Empty if there is neither.
        """
        with self.database.writing(Lock.RUNS, _CALL_WAIT_SECONDS, starts[0].caller) as session:
            stored: str = session.value("SELECT conversation FROM runs WHERE root = ?", [run.root]) or ""
            if stored and not again:
                return stored
            for start in starts:
                if session.value("SELECT continued FROM starts WHERE conversation = ?", [start.conversation]):
                    continue
                tables.STARTS.add(session, forgetting.remains(session, [replace(start, continued=True)]))
                if kept := forgetting.remains(session, [replace(run, conversation=start.conversation)]):
                    session.run("DELETE FROM runs WHERE root = ?", [run.root])
                    tables.RUNS.add(session, kept)
                return start.conversation
            return stored

    def named(self, name: str, caller: str) -> str | None:
        with self.database.reading() as session:
            return _named(session, name, caller)

    def claim_name(self, wanted: NameRecord, spellings: Sequence[str]) -> str:
        """The conversation that a caller means by a name: the stored one, else a spelling that is no other's.

        The last spelling is always free.
        """
        with self.database.writing(Lock.RUNS, _CALL_WAIT_SECONDS, wanted.name) as session:
            if stored := _named(session, wanted.name, wanted.caller):
                return stored
            free = (name for name in spellings[:-1] if _may_take(session, name, wanted.caller))
            record = replace(wanted, conversation=next(free, spellings[-1]))
            tables.NAMES.add(session, forgetting.remains(session, [record]))
            return record.conversation

    def objects(self, keys: Sequence[str]) -> list[ObjectRecord]:
        with self.database.reading() as session:
            return tables.OBJECTS.load(session, *among("key", keys))

    def claim_job(self, lease: JobLease, now_ms: int, blocks: Callable[[JobLease], bool]) -> bool:
        """Take the lease, unless an unexpired one of the same root `blocks` it."""
        root = lease.prefix.root
        with self.database.writing(Lock.JOBS, _CALL_WAIT_SECONDS) as session:
            session.run("DELETE FROM jobs WHERE expires_at_ms <= ?", [now_ms])
            running = session.select("id, key, length, expires_at_ms", "jobs WHERE root = ?", [root])
            for job_id, key, length, expires_at_ms in running:
                if blocks(JobLease(job_id, Prefix(root, key, length), expires_at_ms)):
                    return False
            session.run(
                """INSERT INTO jobs (id, root, key, length, expires_at_ms) VALUES (?, ?, ?, ?, ?)
                ON CONFLICT (id) DO UPDATE SET expires_at_ms = excluded.expires_at_ms""",
                [lease.id, root, lease.prefix.key, lease.prefix.length, lease.expires_at_ms],
            )
            return True

    def renew_job(self, job_id: str, expires_at_ms: int) -> None:
        with self.database.writing(Lock.JOBS, _CALL_WAIT_SECONDS) as session:
            session.run("UPDATE jobs SET expires_at_ms = ? WHERE id = ?", [expires_at_ms, job_id])

    def release_job(self, job_id: str) -> None:
        with self.database.writing(Lock.JOBS, _CALL_WAIT_SECONDS) as session:
            session.run("DELETE FROM jobs WHERE id = ?", [job_id])

    def hold(
        self,
        hold_id: str,
        *,
        nanos: int,
        now_ms: int,
        expires_at_ms: int,
        caps: Sequence[Cap],
        **subjects: str,
    ) -> list[int]:
        """Reserve money for a call that has these labels, if all caps are below their limits.

        Returns what is spent or held against each cap.
        """
        with self.database.writing(Lock.HOLDS, _CALL_WAIT_SECONDS) as session:
            session.run("DELETE FROM holds WHERE expires_at_ms <= ? OR id = ?", [now_ms, hold_id])
            used = [_spent_or_held(session, cap) for cap in caps]
            limits = (cap.limit_nanos for cap in caps)
            if all(limit is None or taken < limit for limit, taken in zip(limits, used, strict=True)):
                row = [hold_id, nanos, expires_at_ms, *(subjects.get(per, "") for per in SUBJECTS)]
                session.insert("holds", ("id", "nanos", "expires_at_ms", *SUBJECTS), [row])
            return used

    def release_hold(self, hold_id: str) -> None:
        with self.database.writing(Lock.HOLDS, _CALL_WAIT_SECONDS) as session:
            session.run("DELETE FROM holds WHERE id = ?", [hold_id])

    def spent_nanos(self, per: rollups.Grouping, subject: str, since_ms: int) -> int:
        """What one subject has taken from its budgets."""
        table, values = rollups.spending(per, since_ms, [subject])
        with self.database.reading() as session:
            return session.value(f"SELECT sum(nanos) FROM {table}", values) or 0

    def stops(self) -> list[Stop]:
        """The stops in force, oldest first."""
        with self.database.reading() as session:
            return tables.STOPS.load(session, "true ORDER BY at_ms, per, subject")

    def add_stop(self, stop: Stop) -> None:
        with self.database.writing(Lock.HOLDS, _COMMAND_WAIT_SECONDS) as session:
            tables.STOPS.add(session, [stop])

    def lift_stops(self, lifted: Sequence[Stop]) -> None:
        with self.database.writing(Lock.HOLDS, _COMMAND_WAIT_SECONDS) as session:
            for stop in lifted:
                session.run("DELETE FROM stops WHERE per = ? AND subject = ?", [stop.per, stop.subject])

    def forget(self, erasure: Erasure, on_conversation: Callable[[str], None] = lambda _: None) -> Forgotten:
        """Erase what is stored, and what is still on its way here. If it fails, it can be repeated.

        `on_conversation` hears of each that a subject's erasure covers, while its name is still known.
        """
        return forgetting.forget(self.database, erasure, on_conversation)

    def forget_text(self, before_ms: int) -> None:
        """Erase the text of older messages, and no name or figure."""
        forgetting.forget_text(self.database, before_ms)

    def is_forgotten(self, record: Record) -> bool:
        """Whether an erasure covers a record, and so the files that would be written for it."""
        with self.database.reading() as session:
            return any(forgetting.covering(session, [record]))


def _named(session: Session, name: str, caller: str) -> str | None:
    sql = "SELECT conversation FROM names WHERE name = ? AND caller = ?"
    found: str | None = session.value(sql, [name, caller])
    return found


def _may_take(session: Session, conversation: str, caller: str) -> bool:
    """Whether no other caller has a conversation's name, and so its budget.

    A name that Pleat generated, or one that is erased, is not in `names`: only its calls say whose it is.
    """
    first = "(SELECT caller FROM {} WHERE conversation = ? ORDER BY at_ms LIMIT 1)"
    either = f"SELECT coalesce({', '.join(map(first.format, ('names', 'calls', 'calls')))})"
    owner = session.value(either, [conversation, conversation, alias(conversation)])
    return owner in (None, caller, alias(caller)) and not is_alias(conversation)


def _spent_or_held(session: Session, cap: Cap) -> int:
    # One statement, so that a call being booked counts as its hold or as its cost, never as neither.
    spent, values = rollups.spending(cap.per, cap.since_ms, [cap.subject])
    held = "holds"
    if cap.per != "total":
        held += f" WHERE {cap.per} IN (?, ?)"
        values += [cap.subject, alias(cap.subject)]
    either = f"(SELECT nanos FROM {spent} UNION ALL SELECT nanos FROM {held}) AS either"
    return session.value(f"SELECT sum(nanos) FROM {either}", values) or 0
