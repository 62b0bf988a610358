"""Stored sums of the calls, which keep reports and budgets quick.

- `slices` has a quarter of an hour's sums for each combination of `LABELS`. It serves any filter.
- `rollups` has a quarter's and a UTC day's sums for one label at a time. It stays small however many
  conversations there are, and serves budgets and unfiltered reports.
- `holdout_sums` has a conversation's sums by model and size of request, if it has a group in the hold-out.
- All change in the same transaction as the calls, and hold nothing that the calls do not. Every migration
  ends by building them anew, so a further label or measure needs no migration of its own.
- A period is read as whole days, then whole quarters at its ends, then the calls that remain, so every sum is
  exact. Local midnight is on a quarter in every time zone.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from proxy.store import holdouts
from proxy.store.database import Session, Sql, all_of, among, joined, when
from proxy.store.records import Per, alias
from proxy.store.scope import DAY_MS, LABELS, QUARTER_MS, Scope, project_in

Grouping = Per | Literal["model", "billed_model", "project", "miss_cause", "tool_set", "turn", "thread"]
_CALLS_PER_REBUILD_STEP = 20_000  # PostgreSQL gives each statement only seconds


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
    compactions: int = 0

    @property
    def input_tokens(self) -> int:
        return self.uncached_tokens + self.cache_read_tokens + self.cache_write_tokens

    @property
    def cache_hit_rate(self) -> float | None:
        return round(self.cache_read_tokens / self.input_tokens, 4) if self.input_tokens else None

    @classmethod
    def together(cls, parts: Iterable["Sums"]) -> "Sums":
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


NAMES: tuple[str, ...] = Sums.__struct_fields__
# The retry of a failed call shows the same signs again, unless that call has unfolded something.
_SHOWS_SIGNS = "purpose = 'client' AND (outcome NOT IN ('error', 'incomplete', 'refused') OR unfoldings > 0)"
FORGETS = "files_reread + edits_failed > 0"  # as in the index calls_forgetting
# What one row adds to each sum.
_MEASURES = {name: name for name in NAMES} | {
    "cost_nanos": "coalesce(cost_nanos, 0)",
    "summary_nanos": when("purpose = 'summary'", "coalesce(cost_nanos, 0)"),
    "calls": when("purpose = 'client'"),
    "summary_calls": when("purpose = 'summary'"),
    "analysis_calls": when("purpose = 'analysis'"),
    "attempts": when("purpose = 'attempt'"),
    "extras": when("purpose = 'extra'"),
    "errors": when("purpose = 'client' AND outcome IN ('error', 'incomplete')"),
    "refused": when("purpose = 'client' AND outcome = 'refused'"),
    "estimated_calls": when("usage_source = 'estimated'"),
    "unpriced_calls": when("(cost_nanos IS NULL AND cost_source <> 'none') OR cost_omits <> ''"),
    "subscription_calls": when("subscription <> ''"),
    "tokens_original": when("purpose = 'client' AND outcome <> 'refused'", "tokens_original"),
    "tokens_forwarded": when("purpose = 'client' AND outcome <> 'refused'", "tokens_forwarded"),
    **{sign: when(_SHOWS_SIGNS, sign) for sign in ("files_reread", "edits_failed", "unfoldings")},
    "compactions": when("purpose = 'client'", "compactions"),
    "loop_calls": when("in_loop"),
    "loop_nanos": when("in_loop", "coalesce(cost_nanos, 0)"),
    "forgetting_calls": when(f"{FORGETS} AND {_SHOWS_SIGNS}"),
    "forgetting_nanos": when(f"{FORGETS} AND {_SHOWS_SIGNS}", "coalesce(cost_nanos, 0)"),
}
_ROLLED_UP: tuple[Grouping, ...] = ("total", "model", "tag", "caller", "miss_cause", "tool_set", "end_user")
_ONLY_IN_CALLS = ("turn", "thread")
# The groupings that are no column of a slice.
_DERIVED = {"total": "''", "project": project_in("summed")}
# Each call in the form of a slice.
_CALLS = f"""(SELECT seq, id, at_ms AS start_ms, {", ".join(_ONLY_IN_CALLS)},
    {", ".join(f"{sql} AS {name}" for name, sql in (LABELS | _MEASURES).items())} FROM calls) AS summed"""


def summed(names: Sequence[str] = NAMES) -> str:
    """The columns that add these measures up."""
    return ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in names)


def _by_quarter(labels: Iterable[str]) -> str:
    quarter, columns = f"start_ms / {QUARTER_MS} * {QUARTER_MS}", ", ".join(labels)
    return f"""SELECT {quarter} AS start_ms, {columns}, {summed()}
        FROM {_CALLS} WHERE {{calls}} GROUP BY {quarter}, {columns}"""


def _rolled_up(kinds: Sequence[Grouping]) -> str:
    subject = " ".join(f"WHEN '{per}' THEN {_DERIVED.get(per, per)}" for per in kinds)
    return f"""SELECT per, span_ms, CASE per {subject} END AS subject,
            start_ms / span_ms * span_ms AS start_ms, {summed()}
        FROM ({_by_quarter(per for per in kinds if per in LABELS)}) AS quarters
        CROSS JOIN ({" UNION ALL ".join(f"SELECT '{per}' AS per" for per in kinds)}) AS kinds
        CROSS JOIN (SELECT {QUARTER_MS} AS span_ms UNION ALL SELECT {DAY_MS}) AS spans
        WHERE true GROUP BY 1, 2, 3, 4"""


class _SumTable(NamedTuple):
    """A table whose columns are its key, its sums and its maxima."""

    name: str
    key: Sequence[str]
    query: str
    """The rows that some calls make in it. `{calls}` stands for the condition that chooses them."""
    sums: Sequence[str] = NAMES
    maxima: Sequence[str] = ()
    call_rows: str = "calls + summary_calls + analysis_calls + attempts + extras"

    def change(self, session: Session, calls: Sql, sign: Literal["+", "-"]) -> None:
        changes = [f"{name} = {self.name}.{name} {sign} excluded.{name}" for name in self.sums]
        for name in self.maxima:
            old, new = f"{self.name}.{name}", f"excluded.{name}"
            changes.append(f"{name} = CASE WHEN {new} > {old} THEN {new} ELSE {old} END")
        upsert = f"ON CONFLICT ({', '.join(self.key)}) DO UPDATE SET {', '.join(changes)}"
        session.run(f"INSERT INTO {self.name} {self.query.format(calls=calls[0])} {upsert}", calls[1])


_TABLES = (
    _SumTable("slices", ["start_ms", *LABELS], _by_quarter(LABELS)),
    # End users are many, so a batch is grouped by them apart from the other labels.
    *(
        _SumTable("rollups", ["per", "span_ms", "subject", "start_ms"], _rolled_up(kinds))
        for kinds in (_ROLLED_UP[:-1], _ROLLED_UP[-1:])
    ),
    _SumTable(
        "holdout_sums",
        ["conversation", "model", "size_class"],
        holdouts.SUMS_OF_CALLS,
        list(holdouts.SUMS),
        holdouts.MAXIMA,
        "call_rows",
    ),
)


def add(session: Session, calls: Sql) -> None:
    """Add the calls that a condition on `seq` or `id` chooses."""
    for table in _TABLES:
        table.change(session, calls, "+")


def subtract(session: Session, calls: Sql) -> None:
    """Take calls out of the sums, before their rows are deleted or changed."""
    for table in _TABLES:
        table.change(session, calls, "-")
        key = ", ".join(table.key)
        touched = f"({key}) IN (SELECT {key} FROM ({table.query.format(calls=calls[0])}) AS touched)"
        session.run(f"DELETE FROM {table.name} WHERE {table.call_rows} = 0 AND {touched}", calls[1])


def rebuild(session: Session) -> None:
    for table in _TABLES:
        columns = ", ".join(
            f"{name} {'TEXT' if name in (*LABELS, 'per', 'subject') else 'INTEGER'} NOT NULL"
            for name in (*table.key, *table.sums, *table.maxima)
        )
        session.run(f"DROP TABLE IF EXISTS {table.name}")
        session.define(
            f"CREATE TABLE {table.name} ({columns}, PRIMARY KEY ({', '.join(table.key)})) WITHOUT ROWID"
        )
    end = 0
    while (start := session.value("SELECT min(seq) FROM calls WHERE seq >= ?", [end])) is not None:
        end = start + _CALLS_PER_REBUILD_STEP
        add(session, ("seq >= ? AND seq < ?", [start, end]))


def _split(since_ms: int, until_ms: int, spans_ms: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cover a period with (span, since, until), widest spans first. A span of 0 stands for single rows."""
    if since_ms >= until_ms:
        return
    if not spans_ms:
        yield 0, since_ms, until_ms
        return
    span_ms, narrower = spans_ms[0], spans_ms[1:]
    first_ms, last_ms = -(-since_ms // span_ms) * span_ms, until_ms // span_ms * span_ms
    if first_ms >= last_ms:
        yield from _split(since_ms, until_ms, narrower)
        return
    yield from _split(since_ms, first_ms, narrower)
    yield span_ms, first_ms, last_ms
    yield from _split(last_ms, until_ms, narrower)


def source(
    scope: Scope,
    by: Sequence[Grouping],
    names: Sequence[str] = NAMES,
    *,
    subjects: Sequence[str] | None = None,
    spans_ms: Sequence[int] = (DAY_MS, QUARTER_MS),
) -> Sql:
    """A table of `start_ms`, the groupings and the named measures, whose rows add up to the scope.

    `subjects` are the values of the first grouping to keep. Each row lies within one of the spans.
    """
    per, measures = by[0], ", ".join(names)
    is_rolled_up = len(by) == 1 and per in _ROLLED_UP and not scope.is_filtered
    has_few_calls = scope.conversation is not None or (per == "conversation" and subjects is not None)
    if has_few_calls or any(name in _ONLY_IN_CALLS for name in by):
        spans_ms = ()
    elif not is_rolled_up:
        spans_ms = [span_ms for span_ms in spans_ms if span_ms == QUARTER_MS]
    if per == "total":
        subjects = [""]  # it leads to the period's rows in the key of `rollups`
    parts: list[Sql] = []
    for span_ms, *period in list(_split(scope.since_ms, scope.until_ms, spans_ms)) or [(0, 0, 0)]:
        if span_ms and is_rolled_up:
            table, columns = "rollups", ["subject"]
            chosen: Sql = (f"per = '{per}' AND span_ms = {span_ms}", [])
        else:
            table, columns = "slices AS summed" if span_ms else _CALLS, [_DERIVED.get(key, key) for key in by]
            chosen = scope.of_sums()
        wanted = [] if subjects is None else [among(columns[0], subjects)]
        which, values = all_of([("start_ms >= ? AND start_ms < ?", [*period]), *wanted, chosen])
        keys = ", ".join(f"{column} AS {name}" for column, name in zip(columns, by, strict=True))
        parts.append((f"SELECT start_ms, {keys}, {measures} FROM {table} WHERE {which}", values))
    union, values = joined(" UNION ALL ", parts)
    return f"({union}) AS parts", values


def spending(per: Grouping, since_ms: int, subjects: Sequence[str] | None = None) -> Sql:
    """A table of `subject` and `nanos` as budgets count: costs, stand-ins, and `carried_spend`.

    That table has the sums of the rows that retention deleted before format 12. A subject that is asked for
    comes with its alias.
    """
    if subjects:
        subjects = [*subjects, *map(alias, subjects)]
    table, values = source(Scope(since_ms), [per], ["cost_nanos", "stand_in_nanos"], subjects=subjects)
    wanted = [] if subjects is None or per == "total" else [among("subject", subjects)]
    carried, chosen = all_of([("per = ? AND month_ms >= ?", [per, since_ms]), *wanted])
    return (
        f"""(SELECT {per} AS subject, cost_nanos + stand_in_nanos AS nanos FROM {table}
        UNION ALL SELECT subject, nanos FROM carried_spend WHERE {carried}) AS spending""",
        [*values, *chosen],
    )
