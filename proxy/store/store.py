"""The store: everything that Pleat keeps in a database. Synchronous, and safe to share between threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from proxy.compaction import CheckpointRecord, SummaryRecord
from proxy.store import (
    calls,
    checkpoints,
    claims,
    conversations,
    erasures,
    forgetting,
    holdouts,
    objects,
    quotas,
    rollups,
    stops,
)
from proxy.store.checkpoints import Checksummed
from proxy.store.claims import Cap
from proxy.store.database import Database, Lock, Session, StoreUnavailable
from proxy.store.erasures import Erasure
from proxy.store.forgetting import Forgotten
from proxy.store.reader import Reader
from proxy.store.records import (
    Anchor,
    CallRecord,
    EventRecord,
    JobLease,
    NameRecord,
    ObjectRecord,
    QuotaRecord,
    Record,
    RefusalRecord,
    RunRecord,
    ScoreRecord,
    StartRecord,
    Stop,
)

_LEDGER_WAIT_SECONDS = 2.0
_COMMAND_WAIT_SECONDS = 10.0
_CALL_WAIT_SECONDS = 0.25  # a client's call is waiting for these


class Store:
    """Reads and writes Pleat's records.

    Every method raises StoreUnavailable when the database fails, and has then changed nothing.
    Of a record that an erasure covers, every method stores only what `erasures.remains` leaves.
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
        """Store those that are absent, in one transaction, and return them. A call's hold is released."""
        if not records:
            return []
        with self.database.writing(Lock.LEDGER, _LEDGER_WAIT_SECONDS) as session:
            given, records = records, erasures.remains(session, records)
            for dropped in _call_ids(given) - _call_ids(records):
                session.run("DELETE FROM holds WHERE id = ?", [dropped])
            new: list[Record] = [*calls.add_calls(session, [r for r in records if isinstance(r, CallRecord)])]
            return new + [r for r in records if not isinstance(r, CallRecord) and _add(session, r)]

    def set_costs(self, rows: Sequence[CallRecord]) -> None:
        """Give stored rows the costs that these have."""
        with self.database.writing(Lock.LEDGER, _LEDGER_WAIT_SECONDS) as session:
            calls.set_costs(session, rows)

    def rename_job(self, old: str, new: str) -> None:
        with self.database.writing(Lock.LEDGER, _LEDGER_WAIT_SECONDS) as session:
            session.run("UPDATE calls SET job = ? WHERE job = ? AND job <> ''", [new, old])

    def anchors(self, root: str, max_length: int, most_checkpoints: int = 2**31) -> list[Anchor]:
        """What is stored under a root, for at most `max_length` messages. Of the checkpoints, the longest."""
        with self.database.reading() as session:
            return checkpoints.anchors(session, root, max_length, most_checkpoints)

    def checkpoint(self, checkpoint_id: str) -> CheckpointRecord | None:
        return self._load(CheckpointRecord, checkpoint_id)

    def summary(self, summary_id: str) -> SummaryRecord | None:
        return self._load(SummaryRecord, summary_id)

    def add_checkpoint(self, record: CheckpointRecord) -> CheckpointRecord:
        """Store a checkpoint, and return the one that now has its id: an earlier one wins."""
        with self.database.writing(Lock.CHECKPOINTS, _CALL_WAIT_SECONDS, record.id) as session:
            if not erasures.remains(session, [record]):
                return record
            return checkpoints.add(session, record) or record

    def add_summary(self, record: SummaryRecord) -> None:
        with self.database.writing(Lock.CHECKPOINTS, _CALL_WAIT_SECONDS, record.id) as session:
            if erasures.remains(session, [record]):
                checkpoints.add(session, record)

    def add_refusal(self, record: RefusalRecord) -> None:
        with self.database.writing(Lock.CHECKPOINTS, _CALL_WAIT_SECONDS, record.id) as session:
            if erasures.remains(session, [record]):
                checkpoints.add_refusal(session, record)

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
            return conversations.run_of(session, root)

    def has_conversation(self, name: str) -> bool:
        with self.database.reading() as session:
            return conversations.exists(session, name)

    def last_turn(self, conversation: str) -> int:
        with self.database.reading() as session:
            return conversations.last_turn(session, conversation)

    def last_call_before_audiences(self, conversation: str) -> tuple[int, str] | None:
        with self.database.reading() as session:
            return conversations.last_call_before_audiences(session, conversation)

    def holdout_of(self, conversation: str) -> holdouts.Assignment | None:
        with self.database.reading() as session:
            return holdouts.assignment(session, conversation)

    def links(self, exchanges: Sequence[str]) -> list[conversations.Link]:
        with self.database.reading() as session:
            return conversations.links(session, exchanges)

    def open_starts(self, questions: Sequence[str]) -> list[tuple[StartRecord, str]]:
        with self.database.reading() as session:
            return conversations.open_starts(session, questions)

    def latest_of_agent(self, caller: str, audience: str, agent: str, project: str) -> tuple[int, str] | None:
        with self.database.reading() as session:
            return conversations.latest_of_agent(session, caller, audience, agent, project)

    def failed_starts(self, since_ms: int) -> list[tuple[StartRecord, str]]:
        with self.database.reading() as session:
            return conversations.failed_starts(session, since_ms)

    def add_starts(self, starts: Sequence[StartRecord]) -> None:
        with self.database.writing(Lock.RUNS, _CALL_WAIT_SECONDS, starts[0].conversation) as session:
            for start in erasures.remains(session, starts):
                conversations.add_start(session, start)

    def claim_start(self, run: RunRecord, starts: Sequence[StartRecord], *, again: bool = False) -> str:
        """The conversation of a run: the stored one, or that of the first free start. Else empty."""
        with self.database.writing(Lock.RUNS, _CALL_WAIT_SECONDS, starts[0].caller) as session:
            return conversations.claim_start(session, run, starts, again=again)

    def named(self, name: str, caller: str) -> str | None:
        with self.database.reading() as session:
            return conversations.named(session, name, caller)

    def claim_name(self, wanted: NameRecord, spellings: Sequence[str]) -> str:
        """The conversation that a caller means by a name. Of the spellings, the last is always free."""
        with self.database.writing(Lock.RUNS, _CALL_WAIT_SECONDS, wanted.name) as session:
            return conversations.claim_name(session, wanted, spellings)

    def objects(self, keys: Sequence[str]) -> list[ObjectRecord]:
        with self.database.reading() as session:
            return objects.with_keys(session, keys)

    def claim_job(self, lease: JobLease, now_ms: int, blocks: Callable[[JobLease], bool]) -> bool:
        """Take the lease, unless an unexpired one of the same root `blocks` it."""
        with self.database.writing(Lock.JOBS, _CALL_WAIT_SECONDS) as session:
            return claims.claim_job(session, lease, now_ms, blocks)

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
        conversation: str,
        tag: str,
        caller: str,
        nanos: int,
        now_ms: int,
        expires_at_ms: int,
        caps: Sequence[Cap],
    ) -> list[int]:
        """Reserve money for a call, if all caps are below their limits.

        Returns what is spent or held against each cap.
        """
        hold = claims.Hold(hold_id, conversation, tag, caller, nanos, expires_at_ms)
        with self.database.writing(Lock.HOLDS, _CALL_WAIT_SECONDS) as session:
            return claims.place_hold(session, hold, now_ms, caps)

    def release_hold(self, hold_id: str) -> None:
        with self.database.writing(Lock.HOLDS, _CALL_WAIT_SECONDS) as session:
            session.run("DELETE FROM holds WHERE id = ?", [hold_id])

    def spent_nanos(self, per: rollups.Per, subject: str, since_ms: int) -> int:
        with self.database.reading() as session:
            return int(session.value(*rollups.spent(per, subject, since_ms)))

    def stops(self) -> list[Stop]:
        """The stops in force, oldest first."""
        with self.database.reading() as session:
            return stops.in_force(session)

    def add_stop(self, stop: Stop) -> None:
        with self.database.writing(Lock.HOLDS, _COMMAND_WAIT_SECONDS) as session:
            stops.add(session, stop)

    def lift_stops(self, lifted: Sequence[Stop]) -> None:
        with self.database.writing(Lock.HOLDS, _COMMAND_WAIT_SECONDS) as session:
            stops.lift(session, lifted)

    def forget(self, erasure: Erasure) -> Forgotten:
        """Erase what is stored, and what is still on its way here. If it fails, it can be repeated."""
        return forgetting.forget(self.database, erasure)

    def is_forgotten(self, record: Record) -> bool:
        """Whether an erasure covers a record, and so the files that would be written for it."""
        with self.database.reading() as session:
            return any(erasures.covering(session, [record]))


def _call_ids(records: Sequence[Record]) -> set[str]:
    return {record.id for record in records if isinstance(record, CallRecord)}


def _add(
    session: Session,
    record: CheckpointRecord
    | SummaryRecord
    | RefusalRecord
    | RunRecord
    | StartRecord
    | NameRecord
    | ObjectRecord
    | EventRecord
    | ScoreRecord
    | QuotaRecord,
) -> bool:
    match record:
        case CheckpointRecord():
            return checkpoints.add(session, record) is None
        case SummaryRecord():
            return checkpoints.add(session, record) is None
        case RefusalRecord():
            return checkpoints.add_refusal(session, record)
        case RunRecord():
            return conversations.add_run(session, record)
        case StartRecord():
            return conversations.add_start(session, record)
        case NameRecord():
            return conversations.add_name(session, record)
        case ObjectRecord():
            return objects.add(session, record)
        case EventRecord():
            return calls.add_event(session, record)
        case QuotaRecord():
            return quotas.set_quota(session, record)
        case ScoreRecord():
            return calls.set_score(session, record)
