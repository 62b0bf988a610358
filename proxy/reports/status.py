"""The figures of `pleat status`: today's spend and savings, and the nearest budget or quota."""

import math
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal

from msgspec import Struct

from proxy.ledger.money import BudgetLevel, budget_period_start_ms, covers, dollars, marked_cost, usd
from proxy.reports.figures import fields_of, to_json
from proxy.reports.periods import MINUTE_MS, local, midnight_ms
from proxy.reports.status_file import StatusOutput
from proxy.settings import Budget
from proxy.store import DAY_MS, Reader, Scope, Store

_LATEST_CONVERSATIONS = 3
_FIRST_SPENDERS = 200


class QuotaState(Struct):
    """How much of one window of a caller's subscription is used."""

    plan: str
    window: str
    window_minutes: int
    used_share: float
    resets_at_ms: int | None
    caller: str
    at_ms: int


class BudgetUse(Struct):
    """A budget, for the subject that has used most of it."""

    budget: str
    used_share: float
    spent_usd: Decimal
    limit_usd: Decimal


class QuotaUse(Struct):
    """A plan's window, whoever used it."""

    plan: str
    window: str
    used_share: float
    resets_at_ms: int | None


class DayStatus(Struct):
    """Today's figures. They name no conversation, tag or caller."""

    day: str
    cost_nanos: int
    saved_nanos: int
    shadow_saved_nanos: int
    calls: int
    estimated_calls: int
    unpriced_calls: int
    subscription_calls: int
    nearest: BudgetUse | QuotaUse | None
    stops: int


def status_output(store: Store, budgets: Mapping[str, Budget], now_ms: int) -> StatusOutput:
    today = local(now_ms).date()
    scope = Scope(midnight_ms(today), midnight_ms(today + timedelta(days=1)))
    with store.read() as reader:
        sums = reader.totals(scope)
        limits: list[BudgetUse | QuotaUse] = [
            *_budgets(reader, budgets, scope, now_ms),
            *_quotas(reader, now_ms),
        ]
    status = DayStatus(
        day=today.isoformat(),
        cost_nanos=sums.cost_nanos,
        saved_nanos=sums.saved_nanos,
        shadow_saved_nanos=sums.shadow_saved_nanos,
        calls=sums.calls,
        estimated_calls=sums.estimated_calls,
        unpriced_calls=sums.unpriced_calls,
        subscription_calls=sums.subscription_calls,
        nearest=max(limits, key=lambda limit: limit.used_share, default=None),
        stops=len(store.stops()),
    )
    return StatusOutput(_line(status, now_ms), to_json(status).decode(), now_ms, time.localtime().tm_gmtoff)


def quota_states(reader: Reader, now_ms: int) -> list[QuotaState]:
    """The last reading of each caller's windows, latest first, without those that have been reset since."""
    return [
        QuotaState(
            plan=quota.plan,
            window=_window_name(quota.window_minutes),
            window_minutes=quota.window_minutes,
            used_share=quota.used_ppm / 10**6,
            resets_at_ms=quota.resets_at_ms,
            caller=quota.caller,
            at_ms=quota.at_ms,
        )
        for quota in reader.quotas()
        if now_ms < (quota.resets_at_ms or quota.at_ms + quota.window_minutes * MINUTE_MS)
    ]


def _window_name(minutes: int) -> str:
    for unit, size in (("d", 24 * 60), ("h", 60)):
        if minutes % size == 0:
            return f"{minutes // size}{unit}"
    return f"{minutes}m"


def _budgets(reader: Reader, budgets: Mapping[str, Budget], today: Scope, now_ms: int) -> Iterator[BudgetUse]:
    """Each budget, among the subjects that have called lately."""
    for name, budget in budgets.items():
        if spent := _spent(reader, budget, today, now_ms):
            spent_usd = usd(max(spent.values()))
            share = round(float(spent_usd / budget.usd), 6) if budget.usd else 1.0
            yield BudgetUse(name, share, spent_usd, budget.usd)


def budget_levels(store: Store, budgets: Mapping[str, Budget], now_ms: int) -> list[BudgetLevel]:
    """Each budget's spend in its period. Conversations and end users are many, so only the highest shows."""
    levels = []
    with store.read() as reader:
        for name, budget in budgets.items():
            is_named = budget.per in ("tag", "caller")
            calling = Scope(budget_period_start_ms(budget.period if is_named else "day", now_ms))
            spent = _spent(reader, budget, calling, now_ms)
            spent = spent if is_named and spent else {"": max(spent.values(), default=0)}
            levels += [
                BudgetLevel(name, budget.per, who, usd(nanos), budget.usd) for who, nanos in spent.items()
            ]
    return levels


def _spent(reader: Reader, budget: Budget, calling: Scope, now_ms: int) -> dict[str, int]:
    """What the main subjects that have called in a period have taken from a budget."""
    if budget.per == "total":
        subjects = [""]
    elif budget.per == "conversation":  # one that met its cap hours ago is no longer news
        subjects = reader.recent(calling, _LATEST_CONVERSATIONS)
    else:
        subjects = [who for who, _ in reader.spenders(budget.per, calling.since_ms, _FIRST_SPENDERS)]
    covered = [subject for subject in subjects if covers(budget, subject)]
    since_ms = budget_period_start_ms(budget.period, now_ms)
    return dict.fromkeys(covered, 0) | reader.spent_by(budget.per, since_ms, covered)


def _quotas(reader: Reader, now_ms: int) -> list[QuotaUse]:
    """The latest reading of each plan's windows, whoever called: a login's token changes now and then."""
    latest = {(state.plan, state.window): state for state in reversed(quota_states(reader, now_ms))}
    return [QuotaUse(*window, state.used_share, state.resets_at_ms) for window, state in latest.items()]


def _line(status: DayStatus, now_ms: int) -> str:
    """Such as `$4.12 today | saved $1.30 | budget daily 41% of $10.00`."""
    parts = [f"{marked_cost(fields_of(status))} today", f"saved {dollars(usd(status.saved_nanos))}"]
    if status.shadow_saved_nanos:
        parts[1] = f"would save {dollars(usd(status.shadow_saved_nanos))}"
    if limit := status.nearest:
        share = f"{math.floor(round(limit.used_share * 100, 6))}%"  # 100% only once it is used up
        if isinstance(limit, BudgetUse):
            name = "".join(char if char.isprintable() else "?" for char in limit.budget)
            parts.append(f"budget {name} {share} of {dollars(limit.limit_usd)}")
        else:
            parts.append(f"{limit.plan} {limit.window} {share}{_reset(limit.resets_at_ms, now_ms)}")
    if status.stops:
        parts.append(f"{status.stops} stopped")
    return " | ".join(parts)


def _reset(at_ms: int | None, now_ms: int) -> str:
    if at_ms is None:
        return ""
    return f", resets {local(at_ms):{'%H:%M' if at_ms - now_ms < DAY_MS else '%a %H:%M'}}"
