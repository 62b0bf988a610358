"""The figures of `pleat status`: today's spend and savings, and the limit that is nearest."""

from collections.abc import Iterator, Mapping
from datetime import timedelta

from proxy.jsonio import JsonObject
from proxy.reports.figures import sums_fields, to_json
from proxy.reports.periods import local, midnight_ms
from proxy.reports.quotas import quota_states
from proxy.reports.status_file import SUMS
from proxy.settings import Budget
from proxy.spend.budget_scope import budget_period_start_ms, covers
from proxy.spend.money import usd
from proxy.store import Reader, Scope, Store

_LATEST_CONVERSATIONS = 3
_FIRST_SPENDERS = 200


def status_json(store: Store, budgets: Mapping[str, Budget], now_ms: int) -> bytes:
    """The status as a public document. It names no conversation, tag or caller."""
    today = local(now_ms).date()
    scope = Scope(midnight_ms(today), midnight_ms(today + timedelta(days=1)))
    with store.read() as reader:
        sums = sums_fields(reader.totals(scope))
        limits = [*_budgets(reader, budgets, scope, now_ms), *_quotas(reader, now_ms)]
    ends_ms = [scope.until_ms, *filter(None, (limit.get("resets_at_ms") for limit in limits))]
    return to_json(
        {
            "day": today.isoformat(),
            **{name: sums[name] for name in SUMS},
            "nearest": max(limits, key=lambda limit: limit["used_share"], default=None),
            "stops": len(store.stops()),
            "since_ms": scope.since_ms,
            "valid_until_ms": min(ends_ms),
        }
    )


def _budgets(
    reader: Reader, budgets: Mapping[str, Budget], today: Scope, now_ms: int
) -> Iterator[JsonObject]:
    """Each budget, for the subject that has used most of it among those that have called lately."""
    for name, budget in budgets.items():
        since_ms = budget_period_start_ms(budget.period, now_ms)
        if budget.per == "total":
            subjects = [""]
        elif budget.per == "conversation":  # one that met its cap hours ago is no longer news
            subjects = reader.recent(today, _LATEST_CONVERSATIONS)
        else:
            subjects = [
                subject for subject, _ in reader.spenders(budget.per, today.since_ms, _FIRST_SPENDERS)
            ]
        spent = [
            reader.spent_by(budget.per, since_ms, [who]).get(who, 0)
            for who in subjects
            if covers(budget, who)
        ]
        spent_usd = usd(max(spent, default=0))
        share = round(float(spent_usd / budget.usd), 6) if budget.usd else 1.0
        if spent:
            yield {"budget": name, "used_share": share, "spent_usd": spent_usd, "limit_usd": budget.usd}


def _quotas(reader: Reader, now_ms: int) -> Iterator[JsonObject]:
    """The latest reading of each plan's windows, whoever called: a login's token changes now and then."""
    latest = {(state["plan"], state["window"]): state for state in reversed(quota_states(reader, now_ms))}
    for state in latest.values():
        yield {name: state[name] for name in ("plan", "window", "used_share", "resets_at_ms")}
