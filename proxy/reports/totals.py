"""What was spent in a period, in total and by any labels and times."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from itertools import islice
from typing import cast

from msgspec import Struct

from proxy.errors import UserError
from proxy.reports.avoidable import AvoidableCost, avoidable_costs
from proxy.reports.figures import Inline
from proxy.reports.periods import filter_fields, iso, local, step_edges
from proxy.store import ALL, DAY_MS, FOREVER_MS, Description, Grouping, Reader, Scope, Sums

GROUPINGS = (
    "day",
    "week",
    "month",
    "model",
    "billed_model",
    "project",
    "end_user",
    "tag",
    "caller",
    "conversation",
    "turn",
)
By = tuple[str, ...]
"""The groupings of one table."""
_TIMES = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}


class ReportRow(Struct):
    """The sums of the calls that have some labels in common, such as `{"model": "gpt-5"}`."""

    labels: Inline[dict[str, str | int]]
    sums: Inline[Sums]
    description: Inline[Description | None] = None
    """Of a conversation."""


class Report(Struct):
    """A period's report."""

    since: str | None
    until: str | None
    filters: dict[str, str]
    totals: Sums
    avoidable: list[AvoidableCost]
    groups: Inline[dict[str, list[ReportRow]]]
    truncated: list[str]
    """The groupings that have more rows than were asked for."""

    def rows(self, by: By) -> list[ReportRow]:
        return self.groups[_key(by)]


def parse_groupings(typed: str) -> By:
    """Such as `day,model`. Raises UserError."""
    by = tuple(dict.fromkeys(typed.lower().replace("-", "_").replace(",", " ").split()))
    if not by or not set(by) <= set(GROUPINGS):
        raise UserError(f"Cannot group by {typed!r}; name one or more of {', '.join(GROUPINGS)}.")
    return by


def _key(by: By) -> str:
    return "_".join(["by", *by])


def report(
    reader: Reader, scope: Scope, groupings: Sequence[By], limit: int = ALL, zone: tzinfo | None = None
) -> Report:
    # Models are few, so one reading gives both their rows and the totals.
    models = [ReportRow({"model": model}, sums) for model, sums in reader.sums("model", scope).items()]
    models.sort(key=lambda row: -row.sums.cost_nanos)
    sums = Sums.together(row.sums for row in models)
    found = {
        by: models if by == ("model",) else rows_by(reader, by, scope, limit + 1, zone=zone)
        for by in groupings
    }
    return Report(
        since=iso(scope.since_ms, zone) if scope.since_ms else None,
        until=iso(scope.until_ms, zone) if scope.until_ms < FOREVER_MS else None,
        filters=filter_fields(scope),
        totals=sums,
        avoidable=avoidable_costs(reader, scope, sums),
        groups={_key(by): rows[:limit] for by, rows in found.items()},
        truncated=[",".join(by) for by, rows in found.items() if len(rows) > limit],
    )


def rows_by(
    reader: Reader, by: By, scope: Scope, limit: int, offset: int = 0, zone: tzinfo | None = None
) -> list[ReportRow]:
    """The rows of one table.

    Times come latest first, turns in order from the latest conversation back, the rest costliest first.
    """
    if by == ("turn",):
        return list(islice(_turns(reader, scope), offset, offset + limit))
    if len(by) > 1 or by[0] in _TIMES:
        return _crossed(reader, by, scope, zone)[offset : offset + limit]
    per = cast(Grouping, by[0])
    subjects = [subject for subject, _ in reader.costliest(per, scope, limit, offset)]
    return subject_rows(reader, per, scope, subjects)


def subject_rows(reader: Reader, per: Grouping, scope: Scope, subjects: Sequence[str]) -> list[ReportRow]:
    sums = reader.sums(per, scope, subjects)
    described = reader.descriptions(subjects) if per == "conversation" else {}
    return [ReportRow({per: name}, sums.get(name, Sums()), described.get(name)) for name in subjects]


def _crossed(reader: Reader, by: By, scope: Scope, zone: tzinfo | None) -> list[ReportRow]:
    """A row for each combination of labels and times that has a call."""
    if not (extent := reader.extent(scope)):
        return []
    labels = cast(list[Grouping], [name for name in by if name not in _TIMES]) or ["total"]
    times = [name for name in by if name in _TIMES]
    edges = step_edges(*extent, DAY_MS, zone) if times else [0, FOREVER_MS]
    parts = defaultdict(list)
    for (*subjects, step), sums in reader.series(labels, scope, edges).items():
        values = dict[str, str | int](zip(labels, subjects, strict=True))
        values |= {name: f"{local(edges[step], zone):{_TIMES[name]}}" for name in times}
        parts[tuple(values[name] for name in by)].append(sums)
    rows = [ReportRow(dict(zip(by, key, strict=True)), Sums.together(parts[key])) for key in sorted(parts)]
    return sorted(rows, key=lambda row: (*map(row.labels.get, times), row.sums.cost_nanos), reverse=True)


def _turns(reader: Reader, scope: Scope) -> Iterator[ReportRow]:
    if scope.conversation is None:
        parts = [*map(scope.within, reader.recent(scope)), scope._replace(conversation="")]
    else:
        parts = [scope]
    for part in parts:
        for turn, sums in reader.sums("turn", part).items():
            yield ReportRow({"conversation": part.conversation or "", "turn": turn}, sums)


def notices(reader: Reader, scope: Scope) -> list[str]:
    """What a reader of any report should be told about how Pleat is set up, with the remedy."""
    return [
        f"In {event.conversation}, {event.detail['reason']}. "
        "Pleat compacts as far as it can; raise the threshold."
        for event in reader.events(scope, limit=1, kind="threshold_unmet")
    ]
