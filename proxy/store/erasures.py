"""What has been forgotten, and what may be stored of a record that it covers.

An erasure outlasts the command that made it, since work that began before it can end after it. A record's
`at_ms` is the time at which its call arrived, so that tells such work from later use.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar, cast

from msgspec.structs import fields, replace

from proxy.store.aliases import alias, is_alias
from proxy.store.database import Session, marks
from proxy.store.records import CallRecord, ObjectRecord, Record
from proxy.store.scope import FOREVER_MS

R = TypeVar("R", bound=Record)
# Budgets, prices and sums go by these. Every other text of a row is erased, a new column's too.
_KEPT = """id caller tag upstream api request_model response_model service_tier region compaction error_class
    cost_omits stand_in_model job subscription tool_set""".split()  # noqa: SIM905
_BLANKS = {field.name: "" for field in fields(CallRecord) if field.type is str and field.name not in _KEPT}


class Erasure(NamedTuple):
    """An order to forget what one subject did before a time."""

    per: Literal["conversation", "total"]
    subject: str
    """Empty for `total`. A conversation is stored as its alias."""
    before_ms: int = FOREVER_MS
    spend: bool = False
    """The ledger's rows go too, and their money with them."""


_COLUMNS = ", ".join(Erasure._fields)


def add(session: Session, erasure: Erasure) -> None:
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
