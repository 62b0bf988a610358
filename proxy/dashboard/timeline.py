"""Spend over time, in steps that suit the period."""

from collections.abc import Sequence
from datetime import tzinfo
from decimal import Decimal

from msgspec import Struct

from proxy.reports.periods import HOUR_MS, MINUTE_MS, step_edges
from proxy.spend.money import usd
from proxy.store import DAY_MS, QUARTER_MS, Reader, Scope, Sums

_MOST_STEPS = 100
_FINE_STEPS_MS = (1000, 5000, 15_000, MINUTE_MS, 5 * MINUTE_MS)
_STEPS_MS = (QUARTER_MS, HOUR_MS, 3 * HOUR_MS, DAY_MS, 7 * DAY_MS, 28 * DAY_MS)
_MOST_CALLS_FOR_FINE_STEPS = 20_000  # these are read row by row


class ModelSeries(Struct):
    """One model's cost in each step."""

    model: str
    cost_usd: list[Decimal]


class Timeline(Struct):
    """The bounds of some steps, and the figures of each."""

    step_ms: int
    edges_ms: list[int]
    cost_usd: list[Decimal]
    saved_usd: list[Decimal]
    calls: list[int]
    errors: list[int]
    models: list[ModelSeries]


def timeline(
    reader: Reader, scope: Scope, calls: int, models: Sequence[str], now_ms: int, zone: tzinfo | None
) -> Timeline | None:
    """Spend in each step of a period that has so many calls.

    None for a period without calls. It leaves out the time before the ledger began.
    """
    ledger, extent = reader.extent(Scope()), reader.extent(scope)
    if not ledger or not extent:
        return None
    first_ms = max(scope.since_ms, ledger[0])
    # An idle present is shown, as long as it does not squeeze all that happened into a corner.
    last_ms = max(extent[1], min(scope.until_ms - 1, now_ms, 2 * extent[1] - first_ms))
    fine = _FINE_STEPS_MS if calls <= _MOST_CALLS_FOR_FINE_STEPS else ()
    fitting = (step_ms for step_ms in (*fine, *_STEPS_MS) if last_ms - first_ms <= step_ms * _MOST_STEPS)
    step_ms = next(fitting, _STEPS_MS[-1])
    edges = step_edges(first_ms, last_ms, step_ms, zone)
    by_model = reader.series("model", scope, edges, names=("cost_nanos", "saved_nanos", "calls", "errors"))
    steps, nothing = range(len(edges) - 1), Sums()
    by_step: list[list[Sums]] = [[] for _ in steps]
    for (_, step), sums in by_model.items():
        by_step[step].append(sums)
    totals = list(map(Sums.together, by_step))
    return Timeline(
        step_ms=step_ms,
        edges_ms=edges,
        cost_usd=[usd(sums.cost_nanos) for sums in totals],
        saved_usd=[usd(sums.saved_nanos) for sums in totals],
        calls=[sums.calls for sums in totals],
        errors=[sums.errors for sums in totals],
        models=[
            ModelSeries(model, [usd(by_model.get((model, step), nothing).cost_nanos) for step in steps])
            for model in models
        ],
    )
