"""Caps on spend. A call in flight reserves the most that it can cost."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from datetime import datetime

from proxy.bounded import BoundedCache
from proxy.settings import Budget, Settings
from proxy.settings.model import matches
from proxy.spend.events import Events
from proxy.spend.money import plain_number, usd
from proxy.spend.prices import Prices
from proxy.spend.write_queue import WriteQueue
from proxy.store import Cap, StoreUnavailable
from proxy.store.gateway import StoreGateway
from proxy.store.records import CallRecord, EventKind
from proxy.wire.reply import NANOS_PER_USD, Usage

_REFRESH_SECONDS = 1.0
_HOLD_MS = 15 * 60 * 1000  # how long the reservation of a process that died stands
# With room for this many calls like it, a call is not worth a reservation that other processes can see.
_AMPLE_CALLS = 2000


class BudgetRefusal(Exception):
    """Its text names the budget, and is meant for the client."""


def budget_period_start_ms(period: str, now_ms: int) -> int:
    if period == "lifetime":
        return 0
    midnight = datetime.fromtimestamp(now_ms / 1000).replace(hour=0, minute=0, second=0, microsecond=0)
    return int((midnight.replace(day=1) if period == "month" else midnight).timestamp() * 1000)


def covers(budget: Budget, subject: str) -> bool:
    if budget.per == "total":
        return True
    return bool(subject) and (budget.only is None or matches(subject, budget.only))


@dataclass(slots=True)
class _Meter:
    """One budget's account for one subject and period, as this process knows it."""

    name: str
    budget: Budget
    subject: str
    since_ms: int
    limit_nanos: int
    spent_nanos: int = 0
    held_nanos: int = 0
    read_at: float | None = None

    @property
    def cap(self) -> Cap:
        return Cap(self.budget.per, self.subject, self.since_ms, self.limit_nanos)


@dataclass(slots=True)
class Reservation:
    meters: list[_Meter] = field(default_factory=list)
    nanos: int = 0
    shared: bool = False
    """It is in the database too, until the call's row takes its place."""


class Budgets:
    def __init__(
        self, settings: Settings, gateway: StoreGateway, ledger: WriteQueue, prices: Prices, events: Events
    ):
        self._settings, self._gateway, self._ledger = settings, gateway, ledger
        self._prices, self._events = prices, events
        self._meters: BoundedCache[tuple[str, str, int], _Meter] = BoundedCache(2**25)

    async def reserve(self, row: CallRecord, input_tokens: int, reply_limit: int) -> Reservation:
        """Raises BudgetRefusal. Whatever is reserved must be settled."""
        meters = self._meters_for(row)
        if not meters:
            return Reservation()
        if not self._prices.catalogue.loaded:
            await asyncio.to_thread(self._prices.catalogue.load)
        for meter in meters:
            await self._refresh(meter)
        refusing = [meter for meter in meters if meter.budget.action == "refuse"]
        price = self._prices.find(row.upstream, row.request_model, row.at_ms, tier=row.service_tier)
        if price is None and refusing and row.request_model and self._settings.budget_unpriced == "refuse":
            raise BudgetRefusal(
                f"Pleat's budget '{refusing[0].name}' refuses models without a price. "
                "Give this model a price in Pleat's settings, or set budget_unpriced to allow."
            )
        most = Usage(
            cache_write_tokens=input_tokens, output_tokens=reply_limit or self._settings.budget_reply_tokens
        )
        reservation = Reservation(meters, price.cost(most).total_nanos if price else 0)
        self._refuse_if_full(row, [(meter, meter.spent_nanos + meter.held_nanos) for meter in refusing])
        tight = [m for m in refusing if m.limit_nanos - m.spent_nanos < _AMPLE_CALLS * reservation.nanos]
        for meter in meters:
            meter.held_nanos += reservation.nanos
        try:
            if tight:
                reservation.shared = True
                await self._share(row, tight, reservation.nanos)
        except BaseException:
            self.release(reservation, row.id)
            raise
        return reservation

    def settle(self, reservation: Reservation, row: CallRecord) -> None:
        for meter in reservation.meters:
            meter.held_nanos -= reservation.nanos
            meter.spent_nanos += row.cost_nanos or 0
            if meter.spent_nanos >= meter.limit_nanos * meter.budget.warn_at:
                self._tell("budget_warning", meter, row)
            if meter.spent_nanos >= meter.limit_nanos:
                self._tell("budget_reached", meter, row)

    def release(self, reservation: Reservation, call_id: str) -> None:
        """For a call that gets no row."""
        for meter in reservation.meters:
            meter.held_nanos -= reservation.nanos
        if reservation.shared:
            self._gateway.write_later(lambda store: store.release_hold(call_id))

    def _meters_for(self, row: CallRecord) -> list[_Meter]:
        meters = []
        for name, budget in self._settings.budgets.items():
            subject = "" if budget.per == "total" else getattr(row, budget.per)
            if not covers(budget, subject):
                continue
            key = (name, subject, budget_period_start_ms(budget.period, row.at_ms))
            if (meter := self._meters.get(key)) is None:
                meter = _Meter(name, budget, subject, key[2], int(budget.usd * NANOS_PER_USD))
                self._meters.put(key, meter)
            meters.append(meter)
        return meters

    async def _refresh(self, meter: _Meter) -> None:
        """Take in what other processes, and earlier runs of this one, have spent."""
        if meter.read_at is not None:
            if time.monotonic() - meter.read_at < _REFRESH_SECONDS:
                return
            meter.read_at = time.monotonic()
        with contextlib.suppress(StoreUnavailable):
            per, subject, since_ms = meter.budget.per, meter.subject, meter.since_ms
            stored = await self._gateway.read_inline(lambda store: store.spent_nanos(per, subject, since_ms))
            meter.spent_nanos, meter.read_at = max(meter.spent_nanos, stored), time.monotonic()

    async def _share(self, row: CallRecord, meters: list[_Meter], nanos: int) -> None:
        """Reserve in the database too, so that processes near one cap do not each spend what is left."""

        async def taken() -> list[tuple[_Meter, int]]:
            scope = {"conversation": row.conversation, "tag": row.tag, "caller": row.caller}
            caps, until_ms = [meter.cap for meter in meters], row.at_ms + _HOLD_MS
            figures = await self._gateway.write(
                lambda store: store.hold(
                    row.id, nanos=nanos, now_ms=row.at_ms, expires_at_ms=until_ms, caps=caps, **scope
                )
            )
            return list(zip(meters, figures, strict=True))

        with contextlib.suppress(StoreUnavailable):
            if any(figure >= meter.limit_nanos for meter, figure in await taken()):
                # A finished call's reservation stands until its row is written.
                await self._ledger.flush()
                self._refuse_if_full(row, await taken())

    def _refuse_if_full(self, row: CallRecord, figures: list[tuple[_Meter, int]]) -> None:
        for meter, taken_nanos in figures:
            if taken_nanos < meter.limit_nanos:
                continue
            self._tell("budget_reached", meter, row)
            budget = meter.budget
            scope = "in total" if budget.per == "total" else f"for each {budget.per}"
            when = {"day": " a day", "month": " a month", "lifetime": ""}[budget.period]
            wait = "" if budget.period == "lifetime" else f", or wait for the next {budget.period}"
            raise BudgetRefusal(
                f"Pleat's budget '{meter.name}' (${budget.usd}{when} {scope}) is used up: "
                f"${_usd(taken_nanos)} is spent or reserved. Raise it in Pleat's settings{wait}."
            )

    def _tell(self, kind: EventKind, meter: _Meter, row: CallRecord) -> None:
        self._events.raise_once(
            kind,
            (meter.name, meter.subject, meter.since_ms, meter.limit_nanos),
            row,
            budget=meter.name,
            subject=meter.subject,
            spent_usd=_usd(meter.spent_nanos),
            limit_usd=_usd(meter.limit_nanos),
        )


def _usd(nanos: int) -> str:
    return plain_number(usd(nanos))
