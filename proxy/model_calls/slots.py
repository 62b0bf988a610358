"""Keep Pleat's background calls out of the agent's way, on a server that answers one call at a time.

No server says so reliably. It shows when a client's call gets no answer for unusually long while a call of
Pleat's is open. Pleat then hangs up on its own, which frees the slot.
"""

import asyncio
import contextlib
import ipaddress
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import urlsplit

import aiohttp
import structlog

from proxy.upstream.routing import Upstream

_LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 1.5, 10.0
_USUAL_FACTOR = 1.5
_FADING = 0.8  # of the slowest recent answer, with each later one
_KNOWN_SECONDS = 3600  # a server may come back with more slots
_PRIVATE_ENDINGS = (".local", ".localhost", ".lan", ".internal", ".home.arpa", ".ts.net")
log = structlog.get_logger()


@dataclass(slots=True, eq=False)
class OwnCall:
    """An open call of Pleat's own."""

    deadline: asyncio.Timeout
    is_awaited: Callable[[], bool]
    gave_way: bool = False

    def give_way(self) -> None:
        if not self.deadline.expired():
            self.gave_way = True
            self.deadline.reschedule(0)


@dataclass(slots=True)
class _Server:
    own_calls: set[OwnCall] = field(default_factory=set)
    usual_seconds: float = 0
    single_until: float = 0
    parallel_until: float = 0

    @property
    def is_single(self) -> bool:
        return time.monotonic() < self.single_until


class Slots:
    """What is known of how many calls each self-hosted server takes at once."""

    def __init__(self) -> None:
        self._servers: dict[str, _Server] = {}

    def has_one(self, upstream: Upstream) -> bool:
        """Whether this server has lately kept a client's call waiting behind one of Pleat's."""
        return bool((server := self._server(upstream)) and server.is_single)

    @contextlib.contextmanager
    def occupied(self, upstream: Upstream, own: OwnCall) -> Iterator[None]:
        """For as long as a call of Pleat's is open."""
        calls = server.own_calls if (server := self._server(upstream)) else set()
        calls.add(own)
        try:
            yield
        finally:
            calls.remove(own)

    async def ahead(
        self, upstream: Upstream, sending: Awaitable[aiohttp.ClientResponse]
    ) -> aiohttp.ClientResponse:
        """Send a client's call, and end the calls in its way that nobody is waiting for."""
        server = self._server(upstream)
        if server is None:
            return await sending
        started = time.monotonic()
        if started < server.parallel_until or not server.own_calls:
            response = await sending
            server.usual_seconds = max(time.monotonic() - started, _FADING * server.usual_seconds)
            return response
        answered: list[aiohttp.ClientResponse] = []
        patience = min(_MOST_PATIENCE_SECONDS, _LEAST_PATIENCE_SECONDS + _USUAL_FACTOR * server.usual_seconds)
        timer = asyncio.get_running_loop().call_later(
            0 if server.is_single else patience, _judge, server, set(server.own_calls), answered
        )
        try:
            answered.append(await sending)
        except BaseException:
            timer.cancel()
            raise
        return answered[0]

    def _server(self, upstream: Upstream) -> _Server | None:
        origin = _private_origin(upstream.base_url)
        if origin and origin not in self._servers:
            self._servers[origin] = _Server()
        return self._servers.get(origin)


def _judge(server: _Server, earlier: set[OwnCall], answered: list[aiohttp.ClientResponse]) -> None:
    still_open, until = earlier & server.own_calls, time.monotonic() + _KNOWN_SECONDS
    # Some servers send a stream's headers while the call is still in their queue.
    if answered and answered[0].content.total_bytes:
        if still_open and answered[0].ok:
            server.parallel_until = until
    elif idle := [own for own in still_open if not own.is_awaited()]:
        if not server.is_single:
            log.warning("the server takes one call at a time, so summaries are written only at a hard limit")
            server.single_until = until
        for own in idle:
            own.give_way()


@lru_cache(maxsize=256)
def _private_origin(base_url: str) -> str:
    """The host and port of a server on this machine or a private network. Hosted APIs have slots to spare."""
    parts = urlsplit(base_url)
    host = parts.hostname or ""
    try:
        private = not ipaddress.ip_address(host).is_global
    except ValueError:
        private = "." not in host or host.endswith(_PRIVATE_ENDINGS)
    return parts.netloc if private else ""
