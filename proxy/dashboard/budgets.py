"""How much of each budget is spent, and by whom."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from proxy.jsonio import JsonObject
from proxy.ledger.money import budget_period_start_ms, covers, usd
from proxy.reports.figures import Inline
from proxy.reports.periods import MINUTE_MS
from proxy.settings import Budget
from proxy.store import ALL, FOREVER_MS, Description, Reader, Scope

_LIVE_MS = 10 * MINUTE_MS
_SPARE_SPENDERS = 200  # a conversation can move up once its erased calls are added
_MOST_BLOCKED = 5


class Spender(Struct):
    """What one subject has taken from a budget."""

    subject: str
    spent_usd: Decimal
    state: Literal["ok", "warning", "reached"]
    live: bool
    title: str


class BudgetState(Struct):
    """A budget with its subjects, the live ones first."""

    name: str
    settings: Inline[JsonObject]
    since_ms: int
    subjects: list[Spender]
    more: bool
    blocked: list[Spender]


def budget_states(
    reader: Reader, budgets: Mapping[str, Budget], now_ms: int, filters: Scope, limit: int
) -> list[BudgetState]:
    """Each budget with up to `limit` subjects. Calls in flight are not counted.

    Filters choose the subjects, if any matches. Each has all its spend, and each budget its own period.
    """
    states = []
    for name, budget in budgets.items():
        since_ms = budget_period_start_ms(budget.period, now_ms)
        scope = filters._replace(since_ms=since_ms, until_ms=FOREVER_MS)
        most_idle = max(limit + 1, _MOST_BLOCKED)
        spenders = everyone = _spenders(reader, budget, Scope(since_ms), now_ms, most_idle)
        if scope.is_filtered:
            spenders = _spenders(reader, budget, scope, now_ms, most_idle) or everyone
        # A conversation stays over its cap for ever, which matters only while it goes on calling.
        blocked = [
            who for who in everyone if who.state == "reached" and (who.live or budget.per != "conversation")
        ]
        more = len(spenders) > limit
        states.append(
            BudgetState(name, dict(budget), since_ms, spenders[:limit], more, blocked[:_MOST_BLOCKED])
        )
    return states


def _spenders(reader: Reader, budget: Budget, scope: Scope, now_ms: int, most_idle: int) -> list[Spender]:
    """All the live subjects, and then the idle ones that have spent most."""
    lately = scope._replace(since_ms=now_ms - _LIVE_MS)
    if budget.per == "total":
        spent_usd = usd(reader.spent_by("total", scope.since_ms, [""]).get("", 0))
        is_live = reader.extent(Scope(lately.since_ms)) is not None
        return [Spender("", spent_usd, _state(budget, spent_usd), is_live, "")]
    calling = [subject for subject, _ in reader.costliest(budget.per, lately) if covers(budget, subject)]
    live = {
        subject: usd(nanos) for subject, nanos in reader.spent_by(budget.per, scope.since_ms, calling).items()
    }
    most = ALL if budget.only else len(live) + most_idle + _SPARE_SPENDERS
    highest = reader.spenders(
        budget.per, scope.since_ms, most, calling_in=scope if scope.is_filtered else None
    )
    idle = [(who, usd(nanos)) for who, nanos in highest if who not in live and covers(budget, who)]
    listed = (
        sorted(live.items(), key=lambda row: (_urgency(budget, row[1]), -row[1], row[0])) + idle[:most_idle]
    )
    described = reader.descriptions([who for who, _ in listed if budget.per == "conversation"])
    return [
        Spender(
            who, spent_usd, _state(budget, spent_usd), who in live, described.get(who, Description()).title
        )
        for who, spent_usd in listed
    ]


def _urgency(budget: Budget, spent_usd: Decimal) -> int:
    """First those that are on their way to the cap and can still be helped, then those that have met it."""
    if spent_usd >= budget.usd:
        return 1
    return 0 if 2 * spent_usd >= budget.usd else 2


def _state(budget: Budget, spent_usd: Decimal) -> Literal["ok", "warning", "reached"]:
    warned = spent_usd >= budget.usd * Decimal(str(budget.warn_at))
    return "reached" if spent_usd >= budget.usd else "warning" if warned else "ok"
