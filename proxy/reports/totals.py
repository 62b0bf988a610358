"""What was spent in a period, in total and by turn, conversation, model, day, tag, caller or project."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import tzinfo
from itertools import islice
from typing import Literal

from msgspec.structs import asdict

from proxy.errors import UserError
from proxy.jsonio import JsonObject
from proxy.reports.avoidable import avoidable_costs
from proxy.reports.figures import checkpoint_fields, conversation_fields, sums_fields
from proxy.reports.filters import filter_fields
from proxy.reports.periods import iso, local, step_edges
from proxy.store import ALL, DAY_MS, FOREVER_MS, Assignment, Grouping, Reader, Scope, Sums

By = Literal["turn", "conversation", "model", "day", "tag", "caller", "project"]


def report(
    reader: Reader, scope: Scope, groupings: Sequence[By], limit: int = ALL, zone: tzinfo | None = None
) -> JsonObject:
    """A period's report.

    `totals`, `avoidable`, and `by_NAME` for each grouping.
    `truncated` names those with more than `limit` rows.
    """
    # Models are few, so one reading gives both their rows and the totals.
    models = reader.sums("model", scope)
    sums = Sums.together(models.values())
    found = {
        by: _model_rows(models) if by == "model" else rows_by(reader, by, scope, limit + 1, zone=zone)
        for by in groupings
    }
    return {
        "since": iso(scope.since_ms, zone) if scope.since_ms else None,
        "until": iso(scope.until_ms, zone) if scope.until_ms < FOREVER_MS else None,
        "filters": filter_fields(scope),
        "totals": totals(reader, scope, sums),
        "avoidable": avoidable_costs(reader, scope, sums),
        **{f"by_{by}": rows[:limit] for by, rows in found.items()},
        "truncated": [by for by, rows in found.items() if len(rows) > limit],
    }


def _model_rows(models: Mapping[str, Sums]) -> list[JsonObject]:
    ranked = sorted(models, key=lambda model: (-models[model].cost_nanos, model))
    return [{"model": model} | sums_fields(models[model]) for model in ranked]


def totals(reader: Reader, scope: Scope, sums: Sums | None = None) -> JsonObject:
    return sums_fields(sums or reader.totals(scope)) | {"compactions": reader.compactions(scope)}


def rows_by(
    reader: Reader, by: By, scope: Scope, limit: int, offset: int = 0, zone: tzinfo | None = None
) -> list[JsonObject]:
    """The rows of one grouping.

    Days come latest first, turns in order from the latest conversation back, the rest costliest first.
    """
    if by == "day":
        return _days(reader, scope, zone)[offset : offset + limit]
    if by == "turn":
        return list(islice(_turns(reader, scope), offset, offset + limit))
    subjects = [subject for subject, _ in reader.costliest(by, scope, limit, offset)]
    return subject_rows(reader, by, scope, subjects)


def subject_rows(reader: Reader, per: Grouping, scope: Scope, subjects: Sequence[str]) -> list[JsonObject]:
    sums = reader.sums(per, scope, subjects)
    rows = [{per: subject} | sums_fields(sums.get(subject, Sums())) for subject in subjects]
    if per != "conversation":
        return rows
    described = reader.descriptions(subjects)
    return [row | described[row[per]]._asdict() for row in rows]


def _days(reader: Reader, scope: Scope, zone: tzinfo | None) -> list[JsonObject]:
    extent = reader.extent(scope)
    if not extent:
        return []
    edges = step_edges(*extent, DAY_MS, zone)
    return [
        {"day": local(edges[step], zone).date().isoformat()} | sums_fields(sums)
        for (_, step), sums in sorted(reader.series("total", scope, edges).items(), reverse=True)
    ]


def _turns(reader: Reader, scope: Scope) -> Iterator[JsonObject]:
    names = [*reader.recent(scope), ""] if scope.conversation is None else [scope.conversation]
    for name in names:
        listed = name not in ("", scope.conversation)
        for turn, sums in reader.sums(
            "turn", scope.within(name) if listed else scope._replace(conversation=name)
        ).items():
            yield {"conversation": name, "turn": turn} | sums_fields(sums)


def conversation_report(reader: Reader, name: str) -> JsonObject:
    """One conversation's labels, totals, threads, checkpoints and scores."""
    found = reader.conversation(name)
    if found is None:
        raise UserError(f"There is no conversation {name!r}; it may have been forgotten.")
    return conversation_fields(found) | {
        "holdout_group": (reader.holdout_of(name) or Assignment()).group,
        "totals": totals(reader, Scope(conversation=name)),
        "avoidable": avoidable_costs(reader, Scope(conversation=name)),
        "threads": [
            {"thread": one} | sums_fields(sums)
            for one, sums in reader.sums("thread", Scope(conversation=name)).items()
        ],
        "checkpoints": [checkpoint_fields(checkpoint) for checkpoint in reader.checkpoints(name)],
        "scores": [asdict(score) for score in reader.scores(name)],
    }
