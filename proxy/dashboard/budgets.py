"""How much of each budget is spent."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import islice

from proxy.jsonio import JsonObject
from proxy.settings import Budget
from proxy.spend.budgets import budget_period_start_ms, covers
from proxy.spend.money import usd
from proxy.store import Reader

_SUBJECTS = 3
_FIRST_PAGE = 200


def budget_states(reader: Reader, budgets: Mapping[str, Budget], now_ms: int) -> list[JsonObject]:
    """Each budget with the subjects that have spent most of it. Calls in flight are not counted."""
    states = []
    for name, budget in budgets.items():
        since_ms = budget_period_start_ms(budget.period, now_ms)
        nearest = islice(_spenders(reader, budget, since_ms), _SUBJECTS)
        subjects = [_state(budget, subject, usd(nanos)) for subject, nanos in nearest]
        states.append({"name": name, **dict(budget), "since_ms": since_ms, "subjects": subjects})
    return states


def _spenders(reader: Reader, budget: Budget, since_ms: int) -> Iterator[tuple[str, int]]:
    if budget.per == "total":
        yield "", sum(nanos for _, nanos in reader.spenders("total", since_ms))
        return
    first = reader.spenders(budget.per, since_ms, _FIRST_PAGE)
    yield from (found for found in first if covers(budget, found[0]))
    if len(first) == _FIRST_PAGE:
        rest = reader.spenders(budget.per, since_ms, offset=_FIRST_PAGE)
        yield from (found for found in rest if covers(budget, found[0]))


def _state(budget: Budget, subject: str, spent_usd: Decimal) -> JsonObject:
    warned = spent_usd >= budget.usd * Decimal(str(budget.warn_at))
    state = "reached" if spent_usd >= budget.usd else "warning" if warned else "ok"
    return {"subject": subject, "spent_usd": spent_usd, "state": state}
