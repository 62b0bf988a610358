"""Stops: orders to refuse the calls of a conversation, an end user, a tag, a caller or everyone."""

import asyncio
import shlex
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from proxy.ledger.events import Events
from proxy.ledger.money import described
from proxy.ledger.rows import Labels
from proxy.settings.values import EventKind
from proxy.store import Store
from proxy.store.gateway import StoreGateway
from proxy.store.records import SUBJECTS, EventRecord, Per, Stop, alias

_READ_EVERY_SECONDS = 0.5
_WIDEST_FIRST: tuple[Per, ...] = ("total", *reversed(SUBJECTS))


class Stops:
    """The stops in force, as this process last read them. While the database is away, those stay."""

    def __init__(self, gateway: StoreGateway, events: Events, now_ms: Callable[[], int]) -> None:
        self._gateway, self._events, self._now_ms = gateway, events, now_ms
        self._stopped: dict[tuple[Per, str], Stop] = {}
        """By the subject's alias."""
        self._watching = False

    async def keep_watching(self) -> None:
        while True:
            await self._read()
            self._watching = True
            await asyncio.sleep(_READ_EVERY_SECONDS)

    async def refusal(self, labels: Labels) -> str:
        """Why a call is stopped, in words for its client. Empty if it is not."""
        if not self._watching:
            await self._read()
        for per in _WIDEST_FIRST if self._stopped else ():
            subject = "" if per == "total" else getattr(labels, per)
            if (per, alias(subject)) in self._stopped:
                command = resume_command(per, subject)
                return f"Pleat was told to stop {described(per, subject)}. To go on, run `{command}`."
        return ""

    async def _read(self) -> None:
        if (stops := await self._gateway.read(Store.stops)) is None:
            return
        before, self._stopped = self._stopped, {(stop.per, alias(stop.subject)): stop for stop in stops}
        for key in before.keys() - self._stopped.keys():
            await self._note_resumed(before[key])
        for key, stop in self._stopped.items():
            if before.get(key) != stop:
                self._raise_event("stopped", stop, stop.at_ms)

    async def _note_resumed(self, stop: Stop) -> None:
        """Its subject may have been forgotten since, and the event must not bring the name back."""
        now_ms = self._now_ms()
        as_stopped = replace(EventRecord(id="", at_ms=stop.at_ms, kind="stopped"), **_label(stop))
        if await self._gateway.read(lambda store: store.is_forgotten(as_stopped)):
            stop = replace(stop, subject=alias(stop.subject))
        self._raise_event("resumed", stop, now_ms)

    def _raise_event(self, kind: EventKind, stop: Stop, at_ms: int) -> None:
        labels = replace(Labels(id="", at_ms=at_ms), **_label(stop))
        identity = (stop.per, alias(stop.subject), stop.at_ms)
        self._events.raise_once(kind, identity, labels, per=stop.per, subject=stop.subject)


def _label(stop: Stop) -> dict[str, str]:
    return {stop.per: stop.subject} if stop.subject else {}


def lifted_by(per: Per, subject: str, stops: Sequence[Stop]) -> list[Stop]:
    """The stops that a resume ends. Resuming everything ends them all."""
    return [
        stop for stop in stops if per == "total" or (stop.per, alias(stop.subject)) == (per, alias(subject))
    ]


def resume_command(per: Per, subject: str) -> str:
    name = shlex.quote(subject)
    if per == "conversation":
        return f"pleat resume {'-- ' if subject.startswith('-') else ''}{name}"
    return "pleat resume --all" if per == "total" else f"pleat resume --{per.replace('_', '-')} {name}"
