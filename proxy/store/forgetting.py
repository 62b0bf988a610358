"""Erasing a subject or the past, and what may still be stored of a record that an erasure covers.

- An erasure outlasts the command that made it, since work that began before it can end after it. A record's
  `at_ms` is the time at which its call arrived, so that tells such work from later use.
- Rows are erased in short transactions, so that calls in flight are not held up.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

from msgspec.structs import fields, replace

from proxy.store import rollups, tables
from proxy.store.database import Database, Lock, Session, Sql, all_of, among, marks
from proxy.store.records import SUBJECTS, CallRecord, ObjectRecord, Per, Record, StartRecord, alias, is_alias
from proxy.store.scope import FOREVER_MS

R = TypeVar("R", bound=Record)
# Budgets, prices and sums go by these. Every other text of a row is erased, a new column's too.
_KEPT = """id caller tag end_user upstream api request_model response_model service_tier region compaction
    error_class cost_omits stand_in_model job subscription tool_set""".split()  # noqa: SIM905
_BLANKS = {field.name: "" for field in fields(CallRecord) if field.type is str and field.name not in _KEPT}
_CALLS_PER_BATCH = 500
_ROWS_PER_BATCH = 100
_WAIT_SECONDS = 10
_KEYS = {
    **{table.name: ", ".join(table.key) for table in tables.PLAIN_TABLES.values()},
    **dict.fromkeys(("checkpoints", "summaries", "holds", "calls"), "id"),
    "stops": "per, subject",
    "carried_spend": "per, subject, month_ms",
}


class Erasure(NamedTuple):
    """An order to forget what one subject did before a time."""

    per: Per
    subject: str
    """Empty for `total`. It is stored as its alias."""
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
    by_subject: dict[tuple[str, str], list[Erasure]] = defaultdict(list)
    for erasure in erasures_after(session, min(record.at_ms for record in records)):
        by_subject[erasure.per, erasure.subject].append(erasure)
    if not by_subject:
        return [[]] * len(records)
    return [
        [
            erasure
            for per in ("total", *SUBJECTS)
            for erasure in by_subject.get((per, alias(getattr(record, per, ""))), ())
            if record.at_ms < erasure.before_ms
        ]
        for record in records
    ]


def catch_up(session: Session, records: Sequence[Record]) -> bool:
    """Erase the conversations that only these records show to be a forgotten subject's. Says if any were."""
    late = {
        (record.conversation, erasure.before_ms)
        for record, erasures in zip(records, covering(session, records), strict=True)
        for erasure in erasures
        if isinstance(record, CallRecord | StartRecord) and erasure.per not in ("total", "conversation")
    }
    for name, before_ms in late:
        if name:
            _add(session, Erasure("conversation", name, before_ms))
            for change in _of_conversations([name], before_ms):
                while change.run(session) == _ROWS_PER_BATCH:
                    pass
    return bool(late)


def remains(session: Session, records: Sequence[R]) -> list[R]:
    """What the erasures leave of these records. Each write asks this, within its transaction."""
    left: list[Record] = []
    for record, erasures in zip(records, covering(session, records), strict=True):
        # A batch's cost is booked late, with the labels of a row that may be erased by then.
        if isinstance(record, CallRecord) and (erasures or is_alias(record.conversation)):
            if not any(erasure.spend for erasure in erasures):
                left.append(erased(record, erasures))
        elif not erasures:
            left.append(record)
        elif isinstance(record, ObjectRecord):  # it must still have an owner
            left.append(replace(record, conversation="", end_user=""))
    return cast(list[R], left)


def erased(call: CallRecord, erasures: Sequence[Erasure]) -> CallRecord:
    """A row with its figures, and without its text, its conversation's name or its erased subjects' names."""
    # With the past go the names of end users, but not those that the operator has given.
    named = {"conversation", *("end_user" if erasure.per == "total" else erasure.per for erasure in erasures)}
    return replace(
        call,
        **_BLANKS | {per: alias(getattr(call, per)) for per in named} | {"cache_miss": call.cache_miss_cause},
        erased=True,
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


class _Change(NamedTuple):
    """A deletion of the rows that a condition selects, or an update after which it no longer does."""

    table: str
    which: Sql
    update: Sql | None = None

    def run(self, session: Session) -> int:
        """Change a batch of the rows. Returns how many."""
        (which, values), key = self.which, _KEYS[self.table]
        some = f"({key}) IN (SELECT {key} FROM {self.table} WHERE {which} LIMIT {_ROWS_PER_BATCH})"
        if self.update:
            return session.run(
                f"UPDATE {self.table} SET {self.update[0]} WHERE {some}", self.update[1] + values
            )
        return session.run(f"DELETE FROM {self.table} WHERE {some}", values)


def note(database: Database, *erasures: Erasure) -> None:
    """Make later writes heed erasures. When this returns, no write that has missed them is still open."""
    with database.writing(Lock.ERASURES, _WAIT_SECONDS) as session:
        for erasure in erasures:
            _add(session, erasure)


def forget(database: Database, erasure: Erasure, on_conversation: Callable[[str], None]) -> Forgotten:
    # What has not happened yet cannot be forgotten.
    noted = erasure._replace(before_ms=min(erasure.before_ms, time.time_ns() // 10**6 + 1))
    note(database, noted)
    per, before_ms, counts = erasure.per, erasure.before_ms, Counter[str]()
    names = _conversations_of(database, erasure)
    for at in range(0, len(names), _ROWS_PER_BATCH):
        batch = names[at : at + _ROWS_PER_BATCH]
        note(database, *(Erasure("conversation", name, noted.before_ms) for name in batch))
        for name in batch:
            on_conversation(name)
        counts += _apply(database, _of_conversations(batch, before_ms))
        if per != "conversation":  # others' rows in them can quote the subject's words
            theirs = all_of([among("conversation", batch), (f"{per} <> ? AND NOT erased", [erasure.subject])])
            _erase_calls(database, theirs, Erasure("conversation", "", before_ms))
    counts += _apply(database, _of_the_past(erasure) if per == "total" else _of_subject(erasure))
    # The calls go last: while one is left, an interrupted command can find its conversation again.
    counts["calls"] = _erase_calls(database, _calls_of(erasure), erasure)
    is_scrubbed = database.scrub(at_any_cost=per != "total") if counts.total() else True
    return Forgotten(counts["calls"], counts["checkpoints"], is_scrubbed)


def forget_text(database: Database, before_ms: int) -> None:
    if _apply(database, _text_before(before_ms)):
        database.scrub()


def _conversations_of(database: Database, erasure: Erasure) -> list[str]:
    if erasure.per in ("total", "conversation"):
        return [erasure.subject] if erasure.subject else []
    which, values = _is_subject(erasure)
    sql = f"""SELECT conversation FROM calls WHERE {which} AND conversation <> '' AND NOT erased
        UNION SELECT conversation FROM starts WHERE {which}"""
    with database.reading() as session:
        return [row[0] for row in session.rows(sql, values * 2)]


def _is_subject(erasure: Erasure) -> Sql:
    """The rows that have an erasure's subject, by its name or its alias."""
    per, name = erasure.per, erasure.subject
    return f"{per} IN (?, ?) AND {per} <> '' AND at_ms < ?", [name, alias(name), erasure.before_ms]


def _calls_of(erasure: Erasure) -> Sql:
    """The rows of the ledger that an erasure has yet to change."""
    whose = ("true", []) if erasure.per == "total" else _is_subject(erasure)
    if erasure.spend:
        return whose
    if erasure.per == "total" or is_alias(erasure.subject):
        return all_of([whose, ("NOT erased", [])])
    return all_of([whose, (f"{erasure.per} = ?", [erasure.subject])])


def _of_conversations(names: Sequence[str], before_ms: int) -> Iterator[_Change]:
    which = all_of([among("conversation", [*names, *map(alias, names)]), ("at_ms < ?", [before_ms])])
    yield from _history(which)
    yield from (_Change(table, which) for table in ("starts", "names"))
    for name in names:
        yield from _renamed("conversation", name)


def _history(which: Sql) -> Iterator[_Change]:
    yield from (
        _Change(table, which) for table in ("checkpoints", "summaries", "refusals", "events", "scores")
    )
    yield _Change(
        "objects", all_of([which, ("conversation > ''", [])]), ("conversation = '', end_user = ''", [])
    )


def _renamed(per: Per, name: str) -> Iterator[_Change]:
    """Give a subject its alias in what must go on holding it back."""
    if is_alias(name):
        return
    yield _Change("holds", (f"{per} = ?", [name]), (f"{per} = ?", [alias(name)]))
    for table in ("stops", "carried_spend"):
        taken = f"EXISTS (SELECT 1 FROM {table} WHERE per = ? AND subject = ?)"
        yield _Change(table, (f"per = ? AND subject = ? AND {taken}", [per, name, per, alias(name)]))
        yield _Change(table, ("per = ? AND subject = ?", [per, name]), ("subject = ?", [alias(name)]))


def _of_subject(erasure: Erasure) -> Iterator[_Change]:
    per, name, which = erasure.per, erasure.subject, _is_subject(erasure)
    yield from _renamed(per, name)
    yield _Change("events", which)
    if per == "caller":
        yield from (_Change(table, which) for table in ("names", "quotas"))
        yield _Change(
            "events", ("kind = 'caller_changed' AND replace(detail, ?, '') <> detail", [f'"{name}"'])
        )
    if erasure.spend:
        yield _Change("carried_spend", ("per = ? AND subject = ?", [per, alias(name)]))
        if per == "conversation":  # a run holds only hashes, by which an unnamed one still meets its cap
            yield _Change("runs", which)


def _of_the_past(erasure: Erasure) -> Iterator[_Change]:
    older: Sql = ("at_ms < ?", [erasure.before_ms])
    yield from _history(older)
    yield _Change("quotas", older)
    # A conversation that goes on keeps its name and project, but its first words are as old as it is.
    for table in ("starts", "names"):
        goes_on = f"SELECT 1 FROM calls WHERE calls.conversation = {table}.conversation AND calls.at_ms >= ?"
        yield _Change(table, (f"at_ms < ? AND NOT EXISTS ({goes_on})", older[1] * 2))
    yield _titles_before(erasure.before_ms)
    if erasure.spend:
        yield _Change("runs", older)
        yield _Change("carried_spend", ("last_ms < ?", older[1]))


def _text_before(before_ms: int) -> Iterator[_Change]:
    yield from (_Change(table, ("at_ms < ?", [before_ms])) for table in ("checkpoints", "summaries"))
    yield _titles_before(before_ms)
    quoting = "at_ms < ? AND (error_message <> '' OR cache_miss <> cache_miss_cause)"  # as in calls_with_text
    yield _Change("calls", (quoting, [before_ms]), ("error_message = '', cache_miss = cache_miss_cause", []))


def _titles_before(before_ms: int) -> _Change:
    return _Change(
        "starts", ("at_ms < ? AND title <> ''", [before_ms]), ("title = '', folded_title = ''", [])
    )


def _apply(database: Database, changes: Iterable[_Change]) -> Counter[str]:
    """Returns how many rows of each table were changed."""
    counts, waiting = Counter[str](), deque(changes)

    def step(session: Session) -> bool:
        changed = 0
        while waiting and changed < _ROWS_PER_BATCH:
            counts[waiting[0].table] += (count := waiting[0].run(session))
            changed += count
            if count < _ROWS_PER_BATCH:
                waiting.popleft()
        return bool(waiting)

    _in_batches(database, step)
    return +counts


def _erase_calls(database: Database, which: Sql, erasure: Erasure) -> int:
    """Take rows out of the ledger and its sums, and put back what the erasure leaves. Returns how many."""
    total = since_ms = 0

    def step(session: Session) -> bool:
        nonlocal total, since_ms
        rest = f"{which[0]} AND at_ms >= ? AND at_ms < ? ORDER BY at_ms, seq LIMIT {_CALLS_PER_BATCH}"
        if not (rows := tables.load_calls(session, rest, [*which[1], since_ms, erasure.before_ms])[0]):
            return False
        batch = among("id", (row.id for row in rows))
        rollups.subtract(session, batch)
        session.run(f"DELETE FROM calls WHERE {batch[0]}", batch[1])
        touched, names = among("name", {row.conversation for row in rows})
        left = "FROM calls WHERE conversation = conversations.name"
        session.run(f"DELETE FROM conversations WHERE {touched} AND NOT EXISTS (SELECT 1 {left})", names)
        change = f"has_lost_calls = true, first_ms = (SELECT min(at_ms) {left})"
        session.run(f"UPDATE conversations SET {change} WHERE {touched}", names)
        if not erasure.spend:
            tables.add_calls(session, [erased(row, [erasure]) for row in rows])
        total, since_ms = total + len(rows), rows[-1].at_ms
        return len(rows) == _CALLS_PER_BATCH

    _in_batches(database, step)
    return total


def _in_batches(database: Database, step: Callable[[Session], bool]) -> None:
    """Repeat a step, each time in a transaction of its own, while it says that there is more."""
    while True:
        started = time.monotonic()
        with database.writing(Lock.LEDGER, _WAIT_SECONDS) as session:
            if not step(session):
                return
        # Other processes poll for the lock, so it stays free for as long as it was held.
        time.sleep(min(time.monotonic() - started, 0.2))
