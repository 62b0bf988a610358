"""Dollars as they are shown, and the periods and subjects that a budget counts them for."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal
from typing import Any, NamedTuple

from proxy.settings import Budget
from proxy.settings.model import matches


class BudgetLevel(NamedTuple):
    """What one subject has taken from a budget."""

    budget: str
    per: str
    subject: str
    spent_usd: Decimal
    limit_usd: Decimal


def usd(nanos: int) -> Decimal:
    return Decimal(nanos).scaleb(-9)


def plain_number(amount: Decimal) -> str:
    """The amount as text, without an exponent or trailing zeros."""
    return format(amount.normalize(), "f")


def dollars(amount: Decimal | None, part_of: Decimal = Decimal(0)) -> str:
    """An amount as text.

    In cents if it is, or is part of, a dollar or more. Else finer, so that no cost shows as none.
    """
    if amount is None:
        return "unknown"
    size = abs(amount)
    in_cents = size >= 1 or not size or (part_of >= 1 and size >= Decimal("0.005"))
    unit = Decimal(1).scaleb(-2 if in_cents else min(-4, size.adjusted()))
    return f"{'-' if amount < 0 else ''}${size.quantize(unit, ROUND_HALF_UP):,f}"


def marked_cost(sums: Mapping[str, Any], part_of: Decimal = Decimal(0)) -> str:
    """A total cost as text.

    `~` marks a cost that holds estimates, `+` one that leaves out charges with no price, and `*` one that
    holds list prices for calls on a subscription.
    """
    if sums["unpriced_calls"] and not sums["cost_usd"]:
        return "unknown"
    amount = dollars(sums["cost_usd"], part_of)
    before = "~" if sums["estimated_calls"] else ""
    after = ("+" if sums["unpriced_calls"] else "") + ("*" if sums["subscription_calls"] else "")
    return before + amount + after


def budget_period_start_ms(period: str, now_ms: int) -> int:
    if period == "lifetime":
        return 0
    midnight = datetime.fromtimestamp(now_ms / 1000).replace(hour=0, minute=0, second=0, microsecond=0)
    days_back = {"day": 0, "week": midnight.weekday(), "month": midnight.day - 1}[period]
    return int((midnight - timedelta(days_back)).timestamp() * 1000)


def covers(budget: Budget, subject: str) -> bool:
    if budget.per == "total":
        return True
    return bool(subject) and (budget.only is None or matches(subject, budget.only))


def described(per: str, subject: str) -> str:
    return "all calls" if per == "total" else f"the {per.replace('_', ' ')} {subject!r}"
