"""What the hold-out's groups are compared by. `holdout_sums` has it for the calls that have a group.

A period and its filters choose a conversation by the call on which compaction first came due, and until then
by its first call. They so go only by what was true before the groups were treated differently.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from proxy.store.database import Session, among, when
from proxy.store.records import HoldoutGroup
from proxy.store.scope import MODEL, Scope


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
    sizes: list[SizeSums] = []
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


_COST = "coalesce(cost_nanos, 0) + stand_in_nanos"
_ANSWERED = "purpose = 'client' AND outcome IN ('ok', 'partial')"
_FAILED = "purpose = 'client' AND outcome NOT IN ('ok', 'partial')"
_UNPRICED = "((cost_nanos IS NULL AND cost_source <> 'none' AND stand_in_model = '') OR cost_omits <> '')"
_ADDED = {
    "cost_nanos": _COST,
    # A history beyond the window would have been compacted in either group, to half the window on average.
    "avoided_nanos": """CASE WHEN window_tokens > 0 AND tokens_original > window_tokens
        THEN saved_nanos / tokens_original * window_tokens / 2 ELSE saved_nanos END""",
    "calls": when(_ANSWERED),
    "failed_calls": when(_FAILED),
    "unpriced_calls": when(_UNPRICED),
    "estimated_calls": when("usage_source = 'estimated' OR stand_in_model <> ''"),
    "subscription_calls": when("subscription <> ''"),
    "tool_calls": when(_ANSWERED, "tool_calls"),
    "tool_errors": when(_ANSWERED, "tool_errors"),
}
_HIGHEST = {
    "dearest_nanos": _COST,
    "last_answered_ms": when(_ANSWERED, "at_ms"),
    "last_failed_ms": when(_FAILED, "at_ms"),
}
_SIZE_CLASS = f"CASE {' '.join(f'WHEN tokens_original < {2**n} THEN {n}' for n in range(11, 21))} ELSE 21 END"
_GROUPED = "holdout_group <> ''"  # as in the index calls_in_holdout
SUMS = _ADDED | {"tokens_original": "tokens_original", "call_rows": "1"}
MAXIMA = tuple(_HIGHEST)
# Calls that failed or have no price are in class 0. The `|| ''` keeps SQLite from walking a whole index.
SUMS_OF_CALLS = f"""SELECT conversation || '' AS conversation, {MODEL} AS model,
    {when(f"{_ANSWERED} AND NOT {_UNPRICED}", _SIZE_CLASS)} AS size_class,
    {", ".join([*map("sum({})".format, SUMS.values()), *map("max({})".format, _HIGHEST.values())])}
    FROM calls WHERE holdout_group || '' <> '' AND {{calls}} GROUP BY 1, 2, 3"""
FIRST_CALL = (
    f"SELECT seq FROM calls WHERE conversation = {{}} AND {_GROUPED} ORDER BY holdout_due, seq LIMIT 1"
)
_IS_DUE = "holdout_due = true AND purpose = 'client'"
_FIRST_DUE_CALL = (
    f"SELECT seq FROM calls WHERE conversation = name AND {_GROUPED} AND {_IS_DUE} ORDER BY seq LIMIT 1"
)


def sample(session: Session, scope: Scope) -> Sample:
    which, values = scope.of_calls()
    chosen = session.select(
        f"name, holdout_group, holdout_ppm, {_IS_DUE}",
        f"""conversations CROSS JOIN calls WHERE last_ms >= ? AND first_ms < ? AND NOT has_lost_calls
        AND seq = coalesce(({_FIRST_DUE_CALL}), ({FIRST_CALL.format("name")})) AND {which}""",
        [scope.since_ms, scope.until_ms, *values],
    )
    groups = {name: (group, share_ppm) for name, group, share_ppm, is_due in chosen if is_due}
    short, names = among("conversation", (row[0] for row in chosen if row[0] not in groups))
    short_nanos = session.value(f"SELECT sum(cost_nanos) FROM holdout_sums WHERE {short}", names)
    return Sample(_compared(session, groups), len(chosen) - len(groups), short_nanos or 0)


def _compared(session: Session, groups: Mapping[str, tuple[HoldoutGroup, int]]) -> list[Compared]:
    which, names = among("conversation", groups)
    measures = [*map("sum({0}) AS {0}".format, _ADDED), *map("max({0}) AS {0}".format, MAXIMA)]
    wholes = (
        f"(SELECT conversation, {', '.join(measures)} FROM holdout_sums WHERE {which} GROUP BY 1) AS wholes"
    )
    rows = session.select(f"conversation, {', '.join(_ADDED | _HIGHEST)}", wholes, names)
    found = {row[0]: Compared(*groups[row[0]], *row[1:]) for row in rows}

    sizes = f"holdout_sums WHERE {which} AND size_class > 0 AND tokens_original > 0"
    for name, *size in session.select(f"conversation, {', '.join(SizeSums._fields)}", sizes, names):
        found[name].sizes.append(SizeSums(*size))

    # A verdict on the whole conversation wins over the mean of its calls'.
    verdicts = (
        f"CAST(coalesce(avg(CASE WHEN call_id = '' THEN {verdict} END), avg({verdict})) AS DOUBLE PRECISION)"
        for verdict in ("score", "CAST(success AS INTEGER)")
    )
    scored = f"SELECT conversation, {', '.join(verdicts)} FROM scores WHERE {which} GROUP BY conversation"
    for name, score, success in session.rows(scored, names):
        found[name].score, found[name].success = score, success
    return [found[name] for name in sorted(found)]
