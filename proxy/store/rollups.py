"""Sums of the ledger by quarter of an hour and by UTC day, which keep reports and budgets quick.

They change in the same transaction as the rows. A period is read as whole days, then whole quarters at its
ends, then the rows that remain, so every sum is exact. Local midnight is on a quarter in every time zone.

The table `rollups` has the sums for one label at a time. Filters combine labels, so they read `slices`: a
quarter's sums for each combination of labels. Where most slices pass the filters, it is quicker to take the
others away from the rollups.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

import msgspec

from proxy.store.aliases import alias
from proxy.store.database import Session, Values, marks
from proxy.store.scope import DAY_MS, MODEL, QUARTER_MS, Condition, Scope, Sifted

Per = Literal["total", "model", "tag", "caller", "conversation", "miss_cause", "tool_set"]
Grouping = Per | Literal["project"]


class Sums(msgspec.Struct, gc=False):
    """What a set of ledger rows adds up to."""

    cost_nanos: int = 0
    saved_nanos: int = 0
    shadow_saved_nanos: int = 0
    summary_nanos: int = 0
    uncached_nanos: int = 0
    cache_read_nanos: int = 0
    cache_write_nanos: int = 0
    output_nanos: int = 0
    calls: int = 0
    summary_calls: int = 0
    analysis_calls: int = 0
    attempts: int = 0
    errors: int = 0
    refused: int = 0
    estimated_calls: int = 0
    unpriced_calls: int = 0
    uncached_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    tokens_original: int = 0
    tokens_forwarded: int = 0
    stand_in_nanos: int = 0
    extras: int = 0
    subscription_calls: int = 0
    files_reread: int = 0
    edits_failed: int = 0
    unfoldings: int = 0
    cache_miss_nanos: int = 0
    tool_schema_nanos: int = 0
    loop_calls: int = 0
    loop_nanos: int = 0
    forgetting_calls: int = 0
    forgetting_nanos: int = 0

    @property
    def input_tokens(self) -> int:
        return self.uncached_tokens + self.cache_read_tokens + self.cache_write_tokens

    @classmethod
    def together(cls, parts: Iterable["Sums"]) -> "Sums":
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


def _when(condition: str, value: str = "1") -> str:
    return f"CASE WHEN {condition} THEN {value} ELSE 0 END"


NAMES: tuple[str, ...] = Sums.__struct_fields__
# The retry of a failed call shows the same signs again, unless that call has unfolded something.
_SHOWS_SIGNS = "purpose = 'client' AND (outcome NOT IN ('error', 'incomplete', 'refused') OR unfoldings > 0)"
FORGETS = "files_reread + edits_failed > 0"  # as in the index calls_forgetting
# What one row adds to each sum.
MEASURES = {name: name for name in NAMES} | {
    "cost_nanos": "coalesce(cost_nanos, 0)",
    "summary_nanos": _when("purpose = 'summary'", "coalesce(cost_nanos, 0)"),
    "calls": _when("purpose = 'client'"),
    "summary_calls": _when("purpose = 'summary'"),
    "analysis_calls": _when("purpose = 'analysis'"),
    "attempts": _when("purpose = 'attempt'"),
    "extras": _when("purpose = 'extra'"),
    "errors": _when("purpose = 'client' AND outcome IN ('error', 'incomplete')"),
    "refused": _when("purpose = 'client' AND outcome = 'refused'"),
    "estimated_calls": _when("usage_source = 'estimated'"),
    "unpriced_calls": _when("(cost_nanos IS NULL AND cost_source <> 'none') OR cost_omits <> ''"),
    "subscription_calls": _when("subscription <> ''"),
    "tokens_original": _when("purpose = 'client' AND outcome <> 'refused'", "tokens_original"),
    "tokens_forwarded": _when("purpose = 'client' AND outcome <> 'refused'", "tokens_forwarded"),
    **{sign: _when(_SHOWS_SIGNS, sign) for sign in ("files_reread", "edits_failed", "unfoldings")},
    "loop_calls": _when("in_loop"),
    "loop_nanos": _when("in_loop", "coalesce(cost_nanos, 0)"),
    "forgetting_calls": _when(f"{FORGETS} AND {_SHOWS_SIGNS}"),
    "forgetting_nanos": _when(f"{FORGETS} AND {_SHOWS_SIGNS}", "coalesce(cost_nanos, 0)"),
}
_SUBJECTS = {"total": "''", "model": MODEL, "tag": "tag", "caller": "caller", "conversation": "conversation"}
# Only some rows have one of these subjects, and the others are in none of their sums.
_OPTIONAL_SUBJECTS = {"miss_cause": "cache_miss_cause", "tool_set": "tool_set"}
_SUBJECTS |= _OPTIONAL_SUBJECTS
# Conversations are many and the other subjects few, so summing those apart spreads far fewer rows.
_SUMMED_TOGETHER: tuple[tuple[Per, ...], ...] = (
    ("total", "model", "tag", "caller"),
    ("conversation",),
    ("miss_cause",),
    ("tool_set",),
)
_SLICE_KEY = "start_ms, conversation, model, tag, caller, miss_cause, tool_set"
_SLICE_OF_CALL = (
    f"at_ms / {QUARTER_MS} * {QUARTER_MS}, conversation, {MODEL}, tag, caller, cache_miss_cause, tool_set"
)
_ROWS = "calls + summary_calls + analysis_calls + attempts + extras"
_NO_ROWS = f"{_ROWS} = 0"
HAS_ROWS = "sum(weight) > 0"
"""Holds for a group of a source's rows unless they cancel out."""


def add(session: Session, which_calls: str, values: Values) -> None:
    """Add these calls to the sums."""
    for kinds in _SUMMED_TOGETHER:
        session.run(_change(kinds, which_calls, ""), values)
    session.run(_change_slices(which_calls, ""), values)


def subtract(session: Session, which_calls: str, values: Values) -> None:
    """Take these calls out of the sums. Call it before their rows are deleted or changed."""
    for kinds in _SUMMED_TOGETHER:
        session.run(_change(kinds, which_calls, "-"), values)
        session.run(
            f"""DELETE FROM rollups WHERE {_NO_ROWS}
            AND (per, span_ms, start_ms, subject) IN (
                SELECT {_key(kinds)} FROM {_spread(kinds, which_calls)})""",
            values,
        )
    session.run(_change_slices(which_calls, "-"), values)
    session.run(
        f"""DELETE FROM slices WHERE {_NO_ROWS}
        AND ({_SLICE_KEY}) IN (SELECT {_SLICE_OF_CALL} FROM calls WHERE {which_calls})""",
        values,
    )


@cache
def _change_slices(which_calls: str, sign: str) -> str:
    return f"""INSERT INTO slices ({_SLICE_KEY}, {", ".join(NAMES)})
        SELECT {_SLICE_OF_CALL}, {", ".join(f"{sign}sum({MEASURES[name]})" for name in NAMES)}
        FROM calls WHERE {which_calls} GROUP BY 1, 2, 3, 4, 5, 6, 7
        ON CONFLICT ({_SLICE_KEY})
        DO UPDATE SET {", ".join(f"{name} = slices.{name} + excluded.{name}" for name in NAMES)}"""


@cache
def _change(kinds: tuple[Per, ...], which_calls: str, sign: str) -> str:
    return f"""INSERT INTO rollups (per, span_ms, start_ms, subject, {", ".join(NAMES)})
        SELECT {_key(kinds)}, {", ".join(f"{sign}sum({name})" for name in NAMES)}
        FROM {_spread(kinds, which_calls)} WHERE true GROUP BY 1, 2, 3, 4
        ON CONFLICT (per, span_ms, start_ms, subject)
        DO UPDATE SET {", ".join(f"{name} = rollups.{name} + excluded.{name}" for name in NAMES)}"""


def _key(kinds: Sequence[Per]) -> str:
    subject = " ".join(f"WHEN '{per}' THEN of_{per}" for per in kinds)
    return f"per, span_ms, quarter_ms / span_ms * span_ms, CASE per {subject} END"


def _spread(kinds: Sequence[Per], which_calls: str) -> str:
    """The calls' sums by quarter and subjects, once for each kind of subject and each span."""
    labels = [
        f"at_ms / {QUARTER_MS} * {QUARTER_MS} AS quarter_ms",
        *(f"{_SUBJECTS[per]} AS of_{per}" for per in kinds),
    ]
    sums = [f"sum({MEASURES[name]}) AS {name}" for name in NAMES]
    groups = ", ".join(str(at + 1) for at in range(len(labels)))
    return f"""(SELECT {", ".join(labels + sums)}
        FROM calls WHERE ({which_calls}){_having(kinds[0])} GROUP BY {groups}) AS quarters
        CROSS JOIN ({" UNION ALL ".join(f"SELECT '{per}' AS per" for per in kinds)}) AS kinds
        CROSS JOIN (SELECT {QUARTER_MS} AS span_ms UNION ALL SELECT {DAY_MS}) AS spans"""


def _having(per: Per) -> str:
    # The `|| ''` keeps SQLite from walking the index of all misses.
    return f" AND {_OPTIONAL_SUBJECTS[per]} || '' <> ''" if per in _OPTIONAL_SUBJECTS else ""


def split(since_ms: int, until_ms: int, spans_ms: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cover a period with (span, since, until), widest spans first. A span of 0 stands for single rows."""
    if since_ms >= until_ms:
        return
    if not spans_ms:
        yield 0, since_ms, until_ms
        return
    span_ms, narrower = spans_ms[0], spans_ms[1:]
    first_ms, last_ms = -(-since_ms // span_ms) * span_ms, until_ms // span_ms * span_ms
    if first_ms >= last_ms:
        yield from split(since_ms, until_ms, narrower)
        return
    yield from split(since_ms, first_ms, narrower)
    yield span_ms, first_ms, last_ms
    yield from split(last_ms, until_ms, narrower)


def source(
    per: Grouping,
    scope: Scope,
    *,
    names: Sequence[str] = NAMES,
    subjects: Sequence[str] | None = None,
    spans_ms: Sequence[int] = (DAY_MS, QUARTER_MS),
) -> tuple[str, list[object]]:
    """A table of `subject`, `start_ms` and the named measures, whose rows add up to the scope.

    Some rows may be negative, so a subject is in the scope only if its group `HAS_ROWS`.
    """
    if per == "project":
        table, values = source("conversation", scope, names=names, spans_ms=spans_ms)
        return _by_project(table, names, subjects), [*values, *(subjects or ())]
    wanted, sifted = _Wanted(per, names, subjects or ()), _sifted_for(per, scope)
    # A project or a search takes whole conversations, so their rollups will do.
    by_matches = per == "conversation" and not (sifted or scope.has_labels or scope.has_few_matches)
    matches = scope.matches if by_matches else None
    from_rollups = not scope.is_filtered or matches or (sifted and not sifted.passing)
    if scope.conversation is not None:
        spans_ms = ()  # one conversation has few rows
    elif not from_rollups:
        spans_ms = [span_ms for span_ms in spans_ms if span_ms == QUARTER_MS]
    parts: list[Condition] = []
    for span_ms, *period in list(split(scope.since_ms, scope.until_ms, spans_ms)) or [(0, 0, 0)]:
        if not span_ms:
            parts.append(_passing(wanted.of_calls(period), scope.filters()))
        elif matches:
            chosen = matches.condition("CAST(subject AS TEXT)")
            parts.append(_passing(wanted.of_rollups(span_ms, period), chosen))
        elif sifted and sifted.passing:
            parts.append(wanted.of_slices((sifted.table, sifted.values), period))
        elif sifted:
            parts.append(wanted.of_rollups(span_ms, period, weight=_ROWS))
            parts.append(wanted.of_slices((sifted.table, sifted.values), period, negated=True))
        elif scope.is_filtered:
            parts.append(_passing(wanted.of_slices(("slices", []), period), scope.slice_filters()))
        else:
            parts.append(wanted.of_rollups(span_ms, period))
    union = " UNION ALL ".join(sql for sql, _ in parts)
    return f"({union}) AS parts", [value for _, values in parts for value in values]


def _sifted_for(per: Per, scope: Scope) -> Sifted | None:
    """The scope's sifted slices, if they cover its period and save work."""
    sifted = scope.sifted
    if not sifted or scope.since_ms < sifted.since_ms or scope.until_ms > sifted.until_ms:
        return None
    # Conversations have nearly as many rollups as slices.
    return sifted if sifted.passing or per != "conversation" else None


def _passing(part: Condition, condition: Condition) -> Condition:
    return f"{part[0]} AND {condition[0]}", [*part[1], *condition[1]]


def _among(subject: str, subjects: Sequence[str] | None) -> str:
    return f" AND {subject} IN ({marks(len(subjects))})" if subjects else ""


def _by_project(by_conversation: str, names: Sequence[str], subjects: Sequence[str] | None) -> str:
    project = "coalesce(project, '')"
    return f"""(SELECT {project} AS subject, start_ms, weight, {", ".join(names)}
        FROM {by_conversation} LEFT JOIN starts ON starts.conversation = parts.subject
        WHERE true{_among(project, subjects)}) AS projects"""


class _Wanted(NamedTuple):
    """The subjects and measures of a source. Each method reads them from one table, for a period."""

    per: Per
    names: Sequence[str]
    subjects: Sequence[str]

    def of_slices(self, table: Condition, period: Sequence[int], *, negated: bool = False) -> Condition:
        subject = "''" if self.per == "total" else self.per
        which = "start_ms >= ? AND start_ms < ?" + _among(subject, self.subjects)
        if self.per in _OPTIONAL_SUBJECTS:
            which += f" AND {subject} <> ''"
        sign, weight = ("-", f"-({_ROWS})") if negated else ("", "1")
        measures = ", ".join(f"{sign}{name} AS {name}" for name in self.names)
        sql = f"SELECT {subject} AS subject, start_ms, {weight} AS weight, {measures} FROM {table[0]}"
        return f"{sql} WHERE {which}", [*table[1], *period, *self.subjects]

    def of_rollups(self, span_ms: int, period: Sequence[int], weight: str = "1") -> Condition:
        which = f"per = '{self.per}' AND span_ms = {span_ms} AND start_ms >= ? AND start_ms < ?"
        which += _among("subject", self.subjects)
        if self.subjects and self.per in ("conversation", "tag", "caller"):
            # Asked directly, SQLite would pass over the rows of every other subject in the period.
            key = "per, span_ms, start_ms, subject"
            which = f"({key}) IN (SELECT {key} FROM rollups WHERE {which})"
        sql = f"SELECT subject, start_ms, {weight} AS weight, {', '.join(self.names)} FROM rollups"
        return f"{sql} WHERE {which}", [*period, *self.subjects]

    def of_calls(self, period: Sequence[int]) -> Condition:
        subject = _SUBJECTS[self.per]
        which = "at_ms >= ? AND at_ms < ?" + _having(self.per) + _among(subject, self.subjects)
        measures = ", ".join(f"{MEASURES[name]} AS {name}" for name in self.names)
        sql = f"SELECT {subject} AS subject, at_ms AS start_ms, 1 AS weight, {measures} FROM calls"
        return f"{sql} WHERE {which}", [*period, *self.subjects]


def spent(per: Per, subject: str, since_ms: int) -> tuple[str, list[object]]:
    """A query for what one subject has taken from its budgets since a time."""
    table, values = spending(per, since_ms, ["" if per == "total" else subject])
    return f"SELECT coalesce(sum(nanos), 0) FROM {table}", values


def spending(per: Per, since_ms: int, subjects: Sequence[str] = ()) -> tuple[str, list[object]]:
    """A table of `subject` and `nanos` as budgets count: costs, stand-ins, and `carried_spend`.

    That table has the sums of the rows that retention deleted before format 13. A conversation that is asked
    for comes with its alias.
    """
    if per == "conversation":
        subjects = list({*subjects, *map(alias, subjects)})
    names = ["cost_nanos", "stand_in_nanos"]
    table, values = source(per, Scope(since_ms), names=names, subjects=subjects)
    carried = f"carried_spend WHERE per = '{per}' AND month_ms >= ?"
    if subjects:
        carried += f" AND subject IN ({marks(len(subjects))})"
    return (
        f"""(SELECT subject, cost_nanos + stand_in_nanos AS nanos FROM {table}
        UNION ALL SELECT subject, nanos FROM {carried}) AS spending""",
        [*values, since_ms, *subjects],
    )
