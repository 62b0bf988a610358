"""Stops: orders to refuse the calls of a conversation, a tag, a caller or everyone."""

import asyncio
import shlex
from collections.abc import Sequence

from proxy.ledger.rows import Labels
from proxy.store import Store
from proxy.store.gateway import StoreGateway
from proxy.store.records import Stop, StopKind

_READ_EVERY_SECONDS = 0.5
_KINDS: tuple[StopKind, ...] = ("total", "caller", "tag", "conversation")


class Stops:
    """The stops in force, as this process last read them. While the database is away, those stay."""

    def __init__(self, gateway: StoreGateway) -> None:
        self._gateway = gateway
        self._stopped: frozenset[tuple[StopKind, str]] = frozenset()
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
        for per in _KINDS if self._stopped else ():
            subject = "" if per == "total" else getattr(labels, per)
            if (per, subject) in self._stopped:
                command = resume_command(per, subject)
                return f"Pleat was told to stop {described(per, subject)}. To go on, run `{command}`."
        return ""

    async def _read(self) -> None:
        if (stops := await self._gateway.read(Store.stops)) is not None:
            self._stopped = frozenset((stop.per, stop.subject) for stop in stops)


def lifted_by(per: StopKind, subject: str, stops: Sequence[Stop]) -> list[Stop]:
    """The stops that a resume ends. Resuming everything ends them all."""
    return [stop for stop in stops if per == "total" or (stop.per, stop.subject) == (per, subject)]


def described(per: StopKind, subject: str) -> str:
    return "all calls" if per == "total" else f"the {per} {subject!r}"


def resume_command(per: StopKind, subject: str) -> str:
    name = shlex.quote(subject)
    if per == "conversation":
        return f"pleat resume {'-- ' if subject.startswith('-') else ''}{name}"
    return "pleat resume --all" if per == "total" else f"pleat resume --{per} {name}"
