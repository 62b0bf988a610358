"""The hold-out's sums, which change in the same transaction as the rows that have a group.

`holdouts` has a row for each conversation with a group. Its time and labels are those of the call on which
compaction first came due, and until then those of its first call. `holdout_sizes` has its answered calls by
model and by the size of the client's request.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from proxy.store.database import Session, Values, marks
from proxy.store.records import HoldoutGroup
from proxy.store.scope import MODEL, Scope


class Assignment(NamedTuple):
    """A conversation's group, and the share in millionths that was held out when it began."""

    group: HoldoutGroup = ""
    share_ppm: int = 0


class SizeSums(NamedTuple):
    """A conversation's answered and priced calls to one model, of one size to within a factor of two."""

    model: str
    size_class: int
    calls: int
    tokens_original: int
    cost_nanos: int


class Compared(msgspec.Struct, gc=False):
    """A whole conversation in which compaction came due, with its sub-agents and Pleat's own calls."""

    group: HoldoutGroup
    share_ppm: int
    cost_nanos: int = 0
    """With stand-in prices where a model has no others."""
    avoided_nanos: int = 0
    """Pleat's own estimate of what it would have cost more in the held-out group."""
    calls: int = 0
    """The client's calls that the provider answered."""
    failed_calls: int = 0
    """The client's other calls: failed, broken off, or refused by a budget or a stop."""
    unpriced_calls: int = 0
    estimated_calls: int = 0
    """Their usage is estimated, or their price is a stand-in."""
    subscription_calls: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    dearest_nanos: int = 0
    last_answered_ms: int = 0
    last_failed_ms: int = 0
    sizes: Sequence[SizeSums] = ()
    score: float | None = None
    success: float | None = None
    """1 or 0, or the share of its scored calls that succeeded."""

    @property
    def ended_in_failure(self) -> bool:
        return self.last_failed_ms > self.last_answered_ms


class Sample(NamedTuple):
    """The conversations with a group that a period and its filters choose."""

    compared: list[Compared]
    short: int = 0
    """How many others there are, in which compaction has not come due."""
    short_nanos: int = 0


def _when(condition: str, value: str = "1") -> str:
    return f"CASE WHEN {condition} THEN {value} ELSE 0 END"


_COST = "coalesce(cost_nanos, 0) + stand_in_nanos"
_ANSWERED = "purpose = 'client' AND outcome IN ('ok', 'partial')"
_FAILED = "purpose = 'client' AND outcome NOT IN ('ok', 'partial')"
_UNPRICED = "((cost_nanos IS NULL AND cost_source <> 'none' AND stand_in_model = '') OR cost_omits <> '')"
_SUMS = {
    "cost_nanos": _COST,
    # A history beyond the window would have been compacted in either group, to half the window on average.
    "avoided_nanos": """CASE WHEN window_tokens > 0 AND tokens_original > window_tokens
        THEN saved_nanos / tokens_original * window_tokens / 2 ELSE saved_nanos END""",
    "calls": _when(_ANSWERED),
    "failed_calls": _when(_FAILED),
    "unpriced_calls": _when(_UNPRICED),
    "estimated_calls": _when("usage_source = 'estimated' OR stand_in_model <> ''"),
    "subscription_calls": _when("subscription <> ''"),
    "tool_calls": _when(_ANSWERED, "tool_calls"),
    "tool_errors": _when(_ANSWERED, "tool_errors"),
}
_MAXIMA = {
    "dearest_nanos": _COST,
    "last_answered_ms": _when(_ANSWERED, "at_ms"),
    "last_failed_ms": _when(_FAILED, "at_ms"),
}
_SIZE_CLASS = f"CASE {' '.join(f'WHEN tokens_original < {2**n} THEN {n}' for n in range(11, 21))} ELSE 21 END"
_LABELS = ("at_ms", "request_model", "response_model", "tag", "caller")
_GROUPED = "holdout_group <> ''"


def add(session: Session, which_calls: str, values: Values) -> None:
    """Add these calls to the sums. A conversation keeps the group of the first call that is stored."""
    for condition in (_GROUPED, f"{_GROUPED} AND holdout_due AND purpose = 'client'"):
        # The `|| ''` keeps SQLite from grouping along the index of all conversations.
        session.run(
            f"""INSERT INTO holdouts (conversation, holdout_group, holdout_ppm, due, {", ".join(_LABELS)})
            SELECT conversation, holdout_group, holdout_ppm, holdout_due, {", ".join(_LABELS)} FROM calls
            WHERE seq IN (
                SELECT min(seq) FROM calls WHERE ({which_calls}) AND {condition} GROUP BY conversation || '')
            ON CONFLICT (conversation)
            DO UPDATE SET due = true, {", ".join(f"{name} = excluded.{name}" for name in _LABELS)}
            WHERE excluded.due AND NOT holdouts.due""",
            values,
        )
    _change(session, which_calls, values, "")


def subtract(session: Session, which_calls: str, values: Values) -> None:
    """Take these calls out of the sums, before their costs change."""
    _change(session, which_calls, values, "-")


def _change(session: Session, which_calls: str, values: Values, sign: str) -> None:
    added = [f"{name} = holdouts.{name} + excluded.{name}" for name in _SUMS]
    raised = [
        f"{name} = CASE WHEN excluded.{name} > holdouts.{name} THEN excluded.{name} ELSE holdouts.{name} END"
        for name in _MAXIMA
    ]
    measures = [*(f"{sign}sum({one})" for one in _SUMS.values()), *map("max({})".format, _MAXIMA.values())]
    session.run(
        f"""INSERT INTO holdouts (conversation, {", ".join(_SUMS | _MAXIMA)})
        SELECT conversation || '', {", ".join(measures)}
        FROM calls WHERE ({which_calls}) AND {_GROUPED} GROUP BY 1
        ON CONFLICT (conversation) DO UPDATE SET {", ".join(added + raised)}""",
        values,
    )
    session.run(
        f"""INSERT INTO holdout_sizes (conversation, {", ".join(SizeSums._fields)})
        SELECT conversation || '', {MODEL}, {_SIZE_CLASS},
            {sign}count(*), {sign}sum(tokens_original), {sign}sum({_COST})
        FROM calls WHERE ({which_calls}) AND {_GROUPED} AND {_ANSWERED} AND NOT {_UNPRICED} GROUP BY 1, 2, 3
        ON CONFLICT (conversation, model, size_class) DO UPDATE SET
            calls = holdout_sizes.calls + excluded.calls,
            tokens_original = holdout_sizes.tokens_original + excluded.tokens_original,
            cost_nanos = holdout_sizes.cost_nanos + excluded.cost_nanos""",
        values,
    )


def forget(session: Session, conversations: Sequence[str]) -> None:
    """Take conversations that have lost calls out of the comparison. One that goes on keeps its group."""
    which = f"conversation IN ({marks(len(conversations))})"
    gone = "NOT EXISTS (SELECT 1 FROM calls WHERE calls.conversation = holdouts.conversation)"
    session.run(f"DELETE FROM holdout_sizes WHERE {which}", conversations)
    session.run(f"DELETE FROM holdouts WHERE {which} AND {gone}", conversations)
    session.run(f"UPDATE holdouts SET cut = true WHERE {which}", conversations)


def assignment(session: Session, conversation: str) -> Assignment | None:
    """What the ledger says of a conversation's group. None if it has no call with a history yet."""
    rows = session.rows(
        """SELECT holdout_group, holdout_ppm FROM holdouts WHERE conversation = ?
        UNION ALL SELECT '', 0 WHERE EXISTS (SELECT 1 FROM calls WHERE conversation = ? AND turn > 0)""",
        [conversation] * 2,
    )
    return max((Assignment(*row) for row in rows), default=None)


def is_used(session: Session) -> bool:
    return bool(session.value("SELECT 1 FROM holdouts LIMIT 1"))


def sample(session: Session, scope: Scope) -> Sample:
    """Conversations are chosen only by what was so before their groups were treated differently."""
    which, values = scope.condition()
    short, short_nanos = session.rows(
        f"SELECT count(*), coalesce(sum(cost_nanos), 0) FROM holdouts WHERE NOT due AND NOT cut AND {which}",
        values,
    )[0]
    chosen = f"holdouts WHERE due AND NOT cut AND {which}"
    columns = f"conversation, holdout_group, holdout_ppm, {', '.join(_SUMS | _MAXIMA)}"
    found = {row[0]: Compared(*row[1:]) for row in session.select(columns, chosen, values)}

    among = f"conversation IN (SELECT conversation FROM {chosen})"
    sizes = defaultdict(list)
    for row in session.select(
        f"conversation, {', '.join(SizeSums._fields)}",
        f"holdout_sizes WHERE {among} AND tokens_original > 0",
        values,
    ):
        sizes[row[0]].append(SizeSums(*row[1:]))
    for name, own in sizes.items():
        found[name].sizes = own

    # A verdict on the whole conversation wins over the mean of its calls'.
    verdicts = (
        f"CAST(coalesce(avg(CASE WHEN call_id = '' THEN {one} END), avg({one})) AS DOUBLE PRECISION)"
        for one in ("score", "CAST(success AS INTEGER)")
    )
    scored = f"SELECT conversation, {', '.join(verdicts)} FROM scores WHERE {among} GROUP BY conversation"
    for name, score, success in session.rows(scored, values):
        found[name].score, found[name].success = score, success
    return Sample([found[name] for name in sorted(found)], short, short_nanos)
