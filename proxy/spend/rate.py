"""The event for spending fast."""

import asyncio
from decimal import Decimal
from typing import NamedTuple

from proxy.settings import Settings
from proxy.spend.events import Events
from proxy.spend.labels import Labels
from proxy.spend.money import plain_number, usd
from proxy.store import Scope, Store


class _Excess(NamedTuple):
    spent_usd: Decimal
    costliest: Labels


async def raise_if_spending_fast(store: Store, events: Events, settings: Settings, now_ms: int) -> None:
    """Raise `spend_rate` if all replicas together have spent too much lately. Raises StoreUnavailable."""
    limit_usd, window_ms = settings.spend_rate_usd, round(settings.spend_rate_seconds * 1000)
    if limit_usd is None:
        return
    window = Scope(max(0, now_ms - window_ms))
    if excess := await asyncio.to_thread(_untold_excess, store, window, limit_usd, now_ms):
        events.raise_once(
            "spend_rate",
            now_ms // window_ms,  # replicas that notice together raise the same event
            excess.costliest,
            spent_usd=plain_number(excess.spent_usd),
            limit_usd=plain_number(limit_usd),
            seconds=settings.spend_rate_seconds,
        )


def _untold_excess(store: Store, window: Scope, limit_usd: Decimal, now_ms: int) -> _Excess | None:
    """The window's spend, as budgets count it, if that reaches the limit and no event in it has said so."""
    with store.read() as reader:
        sums = reader.totals(window)
        spent_usd = usd(sums.cost_nanos + sums.stand_in_nanos)
        if not spent_usd or spent_usd < limit_usd or reader.has_event("spend_rate", window.since_ms):
            return None
        name = next((name for name, _ in reader.costliest("conversation", window, 1)), "")
        found = reader.conversation(name)
    tag, caller = (found.tag, found.caller) if found else ("", "")
    return _Excess(spent_usd, Labels(id="", at_ms=now_ms, conversation=name, tag=tag, caller=caller))
