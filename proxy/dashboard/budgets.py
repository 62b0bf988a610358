"""How much of each budget is spent, and by whom."""

from collections.abc import Mapping
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from proxy.jsonio import JsonObject
from proxy.reports.periods import MINUTE_MS
from proxy.settings import Budget
from proxy.spend.budget_scope import budget_period_start_ms, covers
from proxy.spend.money import usd
from proxy.store import ALL, FOREVER_MS, Reader, Scope

_LIVE_MS = 10 * MINUTE_MS
_SPARE_SPENDERS = 200  # a conversation can move up once its erased calls are added
_MOST_BLOCKED = 5


class _Spender(NamedTuple):
    subject: str
    spent_usd: Decimal
    live: bool


def budget_states(
    reader: Reader, budgets: Mapping[str, Budget], now_ms: int, filters: Scope, limit: int
) -> list[JsonObject]:
    """Each budget with up to `limit` subjects, the live ones first. Calls in flight are not counted.

    Filters choose the subjects, but each has all its spend, and each budget its own period.
    """
    states = []
    for name, budget in budgets.items():
        since_ms = budget_period_start_ms(budget.period, now_ms)
        scope = filters._replace(since_ms=since_ms, until_ms=FOREVER_MS)
        spenders = _spenders(reader, budget, scope, now_ms, max(limit + 1, _MOST_BLOCKED))
        # A conversation stays over its cap for ever, which matters only while it goes on calling.
        blocked = [
            one
            for one in spenders
            if one.spent_usd >= budget.usd and (one.live or budget.per != "conversation")
        ]
        states.append(
            {
                "name": name,
                **dict(budget),
                "since_ms": since_ms,
                "subjects": _states(reader, budget, spenders[:limit]),
                "more": len(spenders) > limit,
                "blocked": _states(reader, budget, blocked[:_MOST_BLOCKED]),
            }
        )
    return states


def _spenders(reader: Reader, budget: Budget, scope: Scope, now_ms: int, most_idle: int) -> list[_Spender]:
    """All the live subjects, and then the idle ones that have spent most."""
    lately = scope._replace(since_ms=now_ms - _LIVE_MS)
    if budget.per == "total":
        nanos = sum(nanos for _, nanos in reader.spenders("total", scope.since_ms))
        return [_Spender("", usd(nanos), reader.extent(Scope(lately.since_ms)) is not None)]
    calling = [subject for subject, _ in reader.costliest(budget.per, lately) if covers(budget, subject)]
    spent = reader.spent_by(budget.per, scope.since_ms, calling)
    live = [_Spender(subject, usd(nanos), True) for subject, nanos in spent.items()]
    live.sort(key=lambda one: (_urgency(budget, one), -one.spent_usd, one.subject))
    most = ALL if budget.only else len(live) + most_idle + _SPARE_SPENDERS
    highest = reader.spenders(
        budget.per, scope.since_ms, most, calling_in=scope if scope.is_filtered else None
    )
    idle = (
        _Spender(subject, usd(nanos), False)
        for subject, nanos in highest
        if subject not in spent and covers(budget, subject)
    )
    return [*live, *islice(idle, most_idle)]


def _urgency(budget: Budget, spender: _Spender) -> int:
    """First those that are on their way to the cap and can still be helped, then those that have met it."""
    if spender.spent_usd >= budget.usd:
        return 1
    return 0 if 2 * spender.spent_usd >= budget.usd else 2


def _states(reader: Reader, budget: Budget, spenders: list[_Spender]) -> list[JsonObject]:
    described = reader.descriptions([one.subject for one in spenders if budget.per == "conversation"])
    return [
        {
            "subject": subject,
            "spent_usd": spent_usd,
            "state": _state(budget, spent_usd),
            "live": live,
            "title": described[subject].title if described else "",
        }
        for subject, spent_usd, live in spenders
    ]


def _state(budget: Budget, spent_usd: Decimal) -> str:
    warned = spent_usd >= budget.usd * Decimal(str(budget.warn_at))
    return "reached" if spent_usd >= budget.usd else "warning" if warned else "ok"
