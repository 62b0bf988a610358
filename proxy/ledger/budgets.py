"""Caps on spend. A call in flight reserves the most that it can cost."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import structlog

from proxy import jsonio
from proxy.config import Config
from proxy.ledger.events import Events
from proxy.ledger.money import budget_period_start_ms, covers, plain_number, usd
from proxy.ledger.rows import Labels
from proxy.ledger.write_queue import WriteQueue
from proxy.settings import Budget, Settings
from proxy.settings.values import EventKind
from proxy.store import Cap
from proxy.store.gateway import StoreGateway
from proxy.store.records import SUBJECTS
from proxy.wire.reply import NANOS_PER_USD, Usage

WAIT_SECONDS = 300
"""How long a call waits for others' reservations: half of the SDKs' own timeout."""
_IDLE_SECONDS = 10  # longer than a call takes from finding a meter to reserving on it
_MOST_METERS = 100_000  # in an outage, when none is idle
_REFRESH_SECONDS = 1.0
_HOLD_MS = 15 * 60 * 1000  # how long the reservation of a process that died stands
_COUNT_MARGIN = 1.5  # a provider's tokenizer can find that many tokens for each of Pleat's
_OUTAGE_SECONDS = 10  # processes that start together on a busy machine lock each other out for less
# With room for this many calls like it, a call is not worth a reservation that other processes can see.
_AMPLE_CALLS = 2000
log = structlog.get_logger()


class BudgetRefusal(Exception):
    """A budget does not admit a call. The text names the budget, and is meant for the client."""


class NoRoomYet(BudgetRefusal):
    """The cap is not spent, but calls in flight have reserved the rest of it."""


class Demand(NamedTuple):
    """The most that a call can use."""

    input_tokens: int
    reply_limit: int = 0
    """0 where the call sets none."""
    choices: int = 1
    service_tier: str = ""
    long_lived_cache: bool = False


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
    settled_at: float = 0
    used_at: float = 0

    @property
    def is_spent(self) -> bool:
        return self.spent_nanos >= self.limit_nanos

    @property
    def cap(self) -> Cap:
        return Cap(self.budget.per, self.subject, self.since_ms, self.limit_nanos)


@dataclass(frozen=True, slots=True)
class Reservation:
    """Money set aside for one call in flight."""

    labels: Labels
    meters: Sequence[_Meter] = ()
    nanos: int = 0
    shared: bool = False
    """It is in the database too, until the call's row takes its place."""
    stand_in: str = ""
    """The model whose prices count, where the call's own has none."""


class Budgets:
    """Admits calls against the budgets, and keeps a meter for each budget, subject and period."""

    def __init__(
        self, gateway: StoreGateway, queue: WriteQueue, events: Events, now_ms: Callable[[], int]
    ) -> None:
        self._gateway, self._queue, self._events, self._now_ms = gateway, queue, events, now_ms
        self._meters: OrderedDict[tuple[str, Budget, str, int], _Meter] = OrderedDict()
        """Least recently used first. It is no cache, since a meter holds reservations and unwritten spend."""
        self._freed = asyncio.Event()
        self._unshared_since: float | None = None
        """Since when the database has taken no reservation."""

    async def reserve(
        self, config: Config, labels: Labels, demand: Demand, wait_seconds: float = WAIT_SECONDS
    ) -> Reservation:
        """Set aside the most that a call can cost, until it is settled or released. Raises BudgetRefusal.

        A call that only reservations keep out waits for them, since a few reply limits can fill a cap.
        """
        deadline = time.monotonic() + wait_seconds
        while True:
            self._freed.clear()
            try:
                return await self._reserve_now(config, labels, demand)
            except NoRoomYet:
                if (seconds_left := deadline - time.monotonic()) <= 0:
                    raise
            with contextlib.suppress(TimeoutError):  # the reservations may be another process's
                async with asyncio.timeout(min(seconds_left, _REFRESH_SECONDS)):
                    await self._freed.wait()

    async def _reserve_now(self, config: Config, labels: Labels, demand: Demand) -> Reservation:
        settings, prices = config.settings, config.prices
        meters = self._meters_for(settings, labels)
        if not meters:
            return Reservation(labels)
        if not prices.catalogue.loaded:
            await asyncio.to_thread(prices.catalogue.load)
        for meter in meters:
            await self._refresh(meter)
        price = prices.likely(labels.upstream, labels.request_model, labels.at_ms, tier=demand.service_tier)
        if price and price.is_free:
            return Reservation(labels, meters)
        refusing = [meter for meter in meters if meter.budget.action == "refuse"]
        if price is None and refusing and settings.budget_unpriced == "refuse":
            raise BudgetRefusal(_why_unpriced(refusing[0], labels.request_model))
        input_tokens = round(_COUNT_MARGIN * demand.input_tokens)
        most = Usage(
            cache_write_tokens=input_tokens,
            long_cache_write_tokens=input_tokens if demand.long_lived_cache else 0,
            output_tokens=demand.choices * (demand.reply_limit or settings.budget_reply_tokens),
        )
        nanos = price.cost(most).total_nanos if price else 0
        stand_in = price.stand_in if price else ""
        self._refuse_if_full(labels, stand_in, [(m, m.spent_nanos + m.held_nanos) for m in refusing])
        tight = [m for m in refusing if m.limit_nanos - m.spent_nanos < _AMPLE_CALLS * nanos]
        reservation = Reservation(labels, meters, nanos, bool(tight), stand_in)
        for meter in meters:
            meter.held_nanos += reservation.nanos
        try:
            if tight:
                await self._share(reservation, tight)
        except BaseException:
            self._give_back(reservation)  # waking the calls that wait would have them try in a circle
            raise
        return reservation

    async def watching(self, settings: Settings, labels: Labels) -> Reservation:
        """An empty reservation, with which to settle the cost of work that is already done."""
        meters = self._meters_for(settings, labels)
        for meter in meters:
            await self._refresh(meter)
        return Reservation(labels, meters)

    def settle(self, reservation: Reservation, cost_nanos: int) -> None:
        """Replace a reservation with the call's cost."""
        labels, stand_in = reservation.labels, reservation.stand_in
        self._freed.set()
        for meter in reservation.meters:
            meter.held_nanos -= reservation.nanos
            meter.spent_nanos += cost_nanos
            meter.settled_at = time.monotonic()
            if meter.spent_nanos >= meter.limit_nanos * meter.budget.warn_at:
                self._raise_event("budget_warning", meter, labels, stand_in)
            if meter.is_spent:
                self._raise_event("budget_reached", meter, labels, stand_in)

    def release(self, reservation: Reservation) -> None:
        """Give back the reservation of a call that gets no row."""
        self._give_back(reservation)
        self._freed.set()

    def _give_back(self, reservation: Reservation) -> None:
        for meter in reservation.meters:
            meter.held_nanos -= reservation.nanos
        if reservation.shared:
            self._gateway.write_later(lambda store: store.release_hold(reservation.labels.id))

    def _meters_for(self, settings: Settings, labels: Labels) -> list[_Meter]:
        meters = []
        for name, budget in settings.budgets.items():
            subject = "" if budget.per == "total" else getattr(labels, budget.per)
            if not covers(budget, subject):
                continue
            key = (name, budget, subject, budget_period_start_ms(budget.period, labels.at_ms))
            if (meter := self._meters.pop(key, None)) is None:
                self._drop_idle_meters()
                meter = _Meter(name, budget, subject, key[-1], int(budget.usd * NANOS_PER_USD))
            self._meters[key], meter.used_at = meter, time.monotonic()
            meters.append(meter)
        return meters

    def _drop_idle_meters(self) -> None:
        """Drop the oldest meters, where the ledger knows all that they do."""
        for key, meter in list(islice(self._meters.items(), 2)):
            if time.monotonic() - meter.used_at < _IDLE_SECONDS:
                return
            is_written = meter.settled_at < self._queue.written_at and not self._queue.outage
            if not meter.held_nanos and (is_written or len(self._meters) > _MOST_METERS):
                del self._meters[key]
            else:
                self._meters.move_to_end(key)

    async def _refresh(self, meter: _Meter) -> None:
        """Take in what other processes, and earlier runs of this one, have spent."""
        if meter.read_at is not None:
            if time.monotonic() - meter.read_at < _REFRESH_SECONDS:
                return
            meter.read_at = time.monotonic()
        per, subject, since_ms = meter.budget.per, meter.subject, meter.since_ms
        written_at = self._queue.written_at
        # A product's end users are so many that nearly each call has a meter to read.
        read = self._gateway.look_up if per == "end_user" else self._gateway.read
        stored = await read(lambda store: store.spent_nanos(per, subject, since_ms))
        if stored is not None:
            # Spend can fall: when a job's cost replaces its reservation, or by `pleat forget --spend`.
            is_whole = meter.settled_at < written_at
            meter.spent_nanos = stored if is_whole else max(meter.spent_nanos, stored)
            meter.read_at = time.monotonic()

    async def _share(self, reservation: Reservation, meters: list[_Meter]) -> None:
        """Reserve in the database too, so that processes near one cap do not each spend what is left."""
        figures = await self._hold(reservation, meters)
        if any(figure >= meter.limit_nanos for meter, figure in figures):
            # A finished call's reservation stands until its row is written.
            await self._queue.flush()
            figures = await self._hold(reservation, meters)
            for meter in meters:
                meter.read_at = None  # to tell what is spent from what others have reserved
                await self._refresh(meter)
        if not figures:
            self._go_on_unshared(meters[0])
            return
        self._unshared_since = None
        self._refuse_if_full(reservation.labels, reservation.stand_in, figures)

    async def _hold(self, reservation: Reservation, meters: list[_Meter]) -> list[tuple[_Meter, int]]:
        """Place the reservation if there is room. Returns what is spent or reserved against each cap.

        That is empty if the database is away.
        """
        labels, nanos, caps = reservation.labels, reservation.nanos, [meter.cap for meter in meters]
        scope = {per: getattr(labels, per) for per in SUBJECTS}
        now_ms = self._now_ms()
        figures = await self._gateway.write(
            lambda store: store.hold(
                labels.id, nanos=nanos, now_ms=now_ms, expires_at_ms=now_ms + _HOLD_MS, caps=caps, **scope
            )
        )
        return list(zip(meters, figures, strict=True)) if figures else []

    def _go_on_unshared(self, meter: _Meter) -> None:
        """Raise NoRoomYet while the database may only be busy. In an outage, this process's meters serve."""
        self._unshared_since = self._unshared_since or time.monotonic()
        if time.monotonic() - self._unshared_since < _OUTAGE_SECONDS:
            raise NoRoomYet(f"Pleat's budget '{meter.name}' cannot be read just now. Try again.")
        log.warning("a call passes a budget that other processes may have spent, since the database is away")

    def _refuse_if_full(self, labels: Labels, stand_in: str, figures: list[tuple[_Meter, int]]) -> None:
        """Raise BudgetRefusal if spend and reservations together fill a cap. Only spend is an event."""
        full = [(meter, taken_nanos) for meter, taken_nanos in figures if taken_nanos >= meter.limit_nanos]
        if not full:
            return
        meter, taken_nanos = max(full, key=lambda found: found[0].is_spent)
        if meter.is_spent:
            self._raise_event("budget_reached", meter, labels, stand_in)
        why = _why_full(meter, taken_nanos)
        if stand_in:
            why += f" {labels.request_model} has no price, so it counts at the prices of {stand_in}."
        raise BudgetRefusal(why) if meter.is_spent else NoRoomYet(why)

    def _raise_event(self, kind: EventKind, meter: _Meter, labels: Labels, stand_in: str) -> None:
        self._events.raise_once(
            kind,
            (meter.name, meter.subject, meter.since_ms, meter.limit_nanos),
            labels,
            budget=meter.name,
            per=meter.budget.per,
            subject=meter.subject,
            spent_usd=_usd(meter.spent_nanos),
            limit_usd=_usd(meter.limit_nanos),
            **({"stand_in_model": stand_in} if stand_in else {}),
        )


def _why_unpriced(meter: _Meter, model: str) -> str:
    allow = 'budget_unpriced = "allow"'
    if not model:
        return (
            f"Pleat's budget '{meter.name}' cannot tell what this request may cost, since it names no model. "
            f"To let such work start, and count it once its usage is seen, set {allow}."
        )
    return (
        f"Pleat's budget '{meter.name}' cannot count {model}, which has no price. Under "
        f"[models.{jsonio.dumps(model).decode()}] in Pleat's settings, set price_as to the model that it "
        f"stands for, or set input_usd_per_mtok and output_usd_per_mtok (0 if it is free). Or set {allow}."
    )


def _why_full(meter: _Meter, taken_nanos: int) -> str:
    budget, spent = meter.budget, f"${_usd(meter.spent_nanos)} is spent"
    scope = "in total" if budget.per == "total" else f"for each {budget.per.replace('_', ' ')}"
    when = "" if budget.period == "lifetime" else f" a {budget.period}"
    name = f"Pleat's budget '{meter.name}' (${budget.usd}{when} {scope})"
    if meter.is_spent:
        wait = "" if budget.period == "lifetime" else f", or wait for the next {budget.period}"
        return f"{name} is used up: {spent}. Raise it in Pleat's settings{wait}."
    return (
        f"{name} has no room just now: {spent}, and ${_usd(taken_nanos - meter.spent_nanos)} is reserved by "
        "calls in flight. Try again when they have ended, lower their reply limits, or raise it."
    )


def _usd(nanos: int) -> str:
    return plain_number(usd(nanos))
