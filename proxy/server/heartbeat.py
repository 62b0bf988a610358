"""Keep a streamed call's client hearing something while Pleat holds the call up.

The first beat sends status 200, so from then on an error can reach the client only as an event.
A call that is slow through no doing of Pleat's gets no beat, and its reply comes as it was sent.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping
from typing import Self

from aiohttp import web

from proxy.faults import contained
from proxy.server.inbound import Inbound

BEAT_SECONDS = 10.0
_NEGLIGIBLE_SHARE, _LEAST_HOLD_SHARE = 0.1, 0.2  # of a beat


class Heartbeat:
    """The client's side of one call, until the relay takes it over. A context manager."""

    def __init__(self, inbound: Inbound, call_id: str, *, streamed: bool) -> None:
        self._outgoing: web.StreamResponse | None = None
        self._inbound, self._call_id, self._streamed = inbound, call_id, streamed
        self._heard_at = inbound.started
        self._timer: asyncio.TimerHandle | None = None
        self._writing: asyncio.Task[None] | None = None
        # A browser takes no response without the provider's CORS headers, which Pleat does not have yet.
        self._beat = _keep_alive(inbound) if streamed and "origin" not in inbound.http.headers else b""

    def __enter__(self) -> Self:
        self._schedule()
        return self

    def __exit__(self, *fault: object) -> None:
        self._stop()

    @property
    def begun(self) -> bool:
        """Whether the client has had status 200."""
        return self._outgoing is not None

    @property
    def wait_until(self) -> float:
        """Until when the call may wait for a summary, by `time.perf_counter`."""
        return self._heard_at + BEAT_SECONDS if self._streamed and not self._beat else math.inf

    def hold_seconds(self, wanted_seconds: float) -> float:
        """How much of this time a stream may be held before the client must hear something."""
        return min(wanted_seconds, max(self._seconds_left(), _LEAST_HOLD_SHARE * BEAT_SECONDS))

    def forwarding(self) -> None:
        """Note that the call goes upstream now. If it has lost no time so far, the wait is the provider's."""
        self._stop()
        if time.perf_counter() - self._inbound.started > _NEGLIGIBLE_SHARE * BEAT_SECONDS:
            self._schedule()

    def resume(self) -> None:
        """Note that the wait is Pleat's again. A refusal that is only relayed leaves before any beat."""
        self._stop()
        self._schedule(_NEGLIGIBLE_SHARE * BEAT_SECONDS)

    def hand_over(self) -> web.StreamResponse | None:
        """Stop beating. Returns the response, if it has begun."""
        self._stop()
        return self._outgoing

    def says_nothing(self, held: bytes) -> bool:
        """Whether these bytes of a stream are only pings, so that another stream could still follow them."""
        framing = self._inbound.wire.framing
        if not self._beat or (held and not held.endswith(framing.event_endings)):
            return False
        return all(payload == framing.payload(self._beat) for payload in framing.payloads(held))

    async def write(self, data: bytes, headers: Mapping[str, str] | None = None) -> web.StreamResponse:
        """Write whole events to the client, after `headers` if they are the first."""
        self._heard_at = time.perf_counter()
        with contextlib.suppress(ConnectionError):  # the handler is cancelled when its client leaves
            if self._outgoing is None:
                own = {"content-type": "text/event-stream", "x-pleat-call-id": self._call_id}
                self._outgoing = web.StreamResponse(headers=headers or own | {"cache-control": "no-cache"})
                await self._outgoing.prepare(self._inbound.http)
            await self._outgoing.write(data)
        assert self._outgoing is not None
        return self._outgoing

    async def end_with(self, status: int, body: bytes, *, is_error: bool) -> web.StreamResponse:
        """End a response that has begun with one that was to be sent whole."""
        self._stop()
        return await self.write(self._inbound.wire.error_event(status, body) if is_error else body)

    def _stop(self) -> None:
        for pending in (self._timer, self._writing):
            if pending:
                pending.cancel()

    def _seconds_left(self) -> float:
        return self._heard_at + BEAT_SECONDS - time.perf_counter()

    def _schedule(self, least_seconds: float = 0) -> None:
        if self._beat:
            self._timer = asyncio.get_running_loop().call_later(
                max(least_seconds, self._seconds_left()), self._begin
            )

    def _begin(self) -> None:
        self._writing = asyncio.create_task(self._keep_beating())

    async def _keep_beating(self) -> None:
        while True:
            await self.write(self._beat)
            await asyncio.sleep(BEAT_SECONDS)


def _keep_alive(inbound: Inbound) -> bytes:
    """What a beat writes. Fallback: nothing, so that the call waits only briefly."""
    with contained("keeping a stream alive"):
        return inbound.wire.keep_alive(inbound.http.headers)
    return b""
