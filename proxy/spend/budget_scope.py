"""Which calls a budget counts: since when, and whose."""

from datetime import datetime

from proxy.settings import Budget
from proxy.settings.model import matches


def budget_period_start_ms(period: str, now_ms: int) -> int:
    if period == "lifetime":
        return 0
    midnight = datetime.fromtimestamp(now_ms / 1000).replace(hour=0, minute=0, second=0, microsecond=0)
    return int((midnight.replace(day=1) if period == "month" else midnight).timestamp() * 1000)


def covers(budget: Budget, subject: str) -> bool:
    if budget.per == "total":
        return True
    return bool(subject) and (budget.only is None or matches(subject, budget.only))
