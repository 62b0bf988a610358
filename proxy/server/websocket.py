"""Responses over a WebSocket: each frame that asks for a response takes the path of any other call.

A client's socket has one to the provider behind it, and neither outlives the other.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any

import structlog
from aiohttp import WSCloseCode, WSMsgType, web
from msgspec.structs import replace

from proxy.faults import contained, whereabouts
from proxy.ledger.accounting import note_quotas
from proxy.ledger.budgets import Demand
from proxy.ledger.rows import Labels
from proxy.server.account import CallAccount
from proxy.server.admission import admit_demand, check_held_key
from proxy.server.attempt import Attempt
from proxy.server.calls import handle_call
from proxy.server.inbound import Body, Inbound, route_upstream
from proxy.server.lanes import Lane
from proxy.server.receiving import receive
from proxy.server.refusal import ProxyError, body_too_large, unreachable
from proxy.server.relay import passed_headers, relay
from proxy.server.services import Services
from proxy.upstream.client import TransportError
from proxy.upstream.target import HANDSHAKE, Target
from proxy.upstream.websocket import FramedResponse, HandshakeRefused, UpstreamSocket
from proxy.wire.frames import ClientFrame, ServerFrame, error_frame
from proxy.wire.other_routes import end_users_in_body
from proxy.wire.request import model_named_in

_ABOUT_THE_CALLER = (401, 403)
_SENDABLE_CODES = {*range(1000, 1004), *range(1007, 1015), *range(3000, 5000)}
_CLOSING_SECONDS = 1
log = structlog.get_logger()


async def serve_socket(services: Services, arrive: Callable[[], Inbound]) -> web.StreamResponse:
    """`arrive` gives the upgrade's caller and settings as they are now. Raises ProxyError."""
    inbound = arrive()
    target, _ = route_upstream(inbound, "", services.instance)
    async with contextlib.AsyncExitStack() as stack:
        bridge = _Bridge(services, arrive, stack)
        try:
            upstream = await bridge.connect(target)
        except HandshakeRefused as refused:
            return _refusal(refused)
        except TransportError as fault:
            raise unreachable(target, fault, {}) from None
        # Codex reads its routing token and the model's name from the handshake.
        headers = passed_headers(upstream.handshake, decoded=True).items()
        bridge.client.headers.extend([pair for pair in headers if pair[0].lower() not in HANDSHAKE])
        await bridge.run(inbound.http)
    return bridge.client


def _refusal(refused: HandshakeRefused) -> web.Response:
    """The provider's answer if it is about the credential. Otherwise 426, on which a client uses HTTP."""
    status = refused.response.status
    if status not in _ABOUT_THE_CALLER:
        message = f"Pleat's upstream answered the WebSocket with {status}. Use the same route over HTTP."
        raise ProxyError(426, "websocket", message)
    return web.Response(
        status=status, body=refused.body, headers=passed_headers(refused.response, decoded=True)
    )


class _ClientSocket(web.WebSocketResponse):
    """A client's socket, which says why before it closes on a frame that is too large."""

    def __init__(self, inbound: Inbound) -> None:
        limit_bytes = inbound.config.settings.max_body_bytes
        # aiohttp refuses a frame of exactly its limit.
        super().__init__(max_msg_size=limit_bytes + 1, compress=False, timeout=_CLOSING_SECONDS)
        self._too_large = _as_frame(body_too_large(limit_bytes), inbound, "")

    async def write_frame(self, frame: bytes) -> None:
        await self.send_frame(frame, WSMsgType.TEXT)

    async def close(self, *, code: int = WSCloseCode.OK, message: bytes = b"", drain: bool = True) -> bool:
        if code == WSCloseCode.MESSAGE_TOO_BIG and not self.closed:
            with contextlib.suppress(ConnectionError):
                await self.write_frame(self._too_large)
        return await super().close(code=code, message=message, drain=drain)


class _Bridge:
    """One client's socket, its sockets to providers, and the calls that are open on them."""

    def __init__(
        self, services: Services, arrive: Callable[[], Inbound], stack: contextlib.AsyncExitStack
    ) -> None:
        self.client = _ClientSocket(first := arrive())
        self._services, self._arrive, self._first, self._stack = services, arrive, first, stack
        self._upstreams: dict[str, UpstreamSocket] = {}
        """By URL. There are several only where models are served by different upstreams."""
        self._latest: UpstreamSocket | None = None
        self._asked: dict[str, tuple[str, list[str]]] = {}
        """By lane, the model and the end users of its latest call."""
        self._connecting = asyncio.Lock()
        self._lanes: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._steered: set[str] = set()
        self._calls: set[asyncio.Task[None]] = set()
        self._readers: set[asyncio.Task[None]] = set()
        self._accepted = asyncio.Event()
        self._closing: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        stack.push_async_callback(_cancel, self._readers)

    async def connect(self, target: Target) -> UpstreamSocket:
        async with self._connecting:
            if not (upstream := self._upstreams.get(target.url)):
                upstream = await self._services.client.open_socket(target)
                self._stack.push_async_callback(upstream.close)
                self._upstreams[target.url] = upstream
                self._start(self._readers, self._read_upstream(upstream))
        self._latest = upstream
        return upstream

    async def run(self, http: web.Request) -> None:
        await self.client.prepare(http)
        self._accepted.set()
        self._start(self._readers, self._read_client())
        self._start(self._readers, self._close_when_draining())
        try:
            code = await self._closing
        finally:
            await _cancel(self._calls)
        await self.client.close(code=code)

    async def _read_client(self) -> None:
        async for message in self.client:
            if message.type is not WSMsgType.TEXT:
                break
            self._start(self._calls, self._answer(message.data.encode()))
            await asyncio.sleep(0)  # it counts against the bytes in flight before the next is read
        self._end(WSCloseCode.UNSUPPORTED_DATA)

    async def _answer(self, raw: bytes) -> None:
        frame = ClientFrame.of(raw, self._first.config.settings.max_messages)
        try:
            inbound = self._on_lane(frame)
            with Body(self._services.inflight, inbound.config.settings) as body:
                body.take(raw, frame.body)
                if not frame.is_call:
                    return await self._pass_on(inbound, frame)
                self._asked[frame.lane] = model_named_in(frame.body), end_users_in_body(frame.body)
                async with self._lanes[frame.lane]:
                    await self._say(await handle_call(self._services, self._on_lane(frame), body), frame.lane)
        except ProxyError as refusal:
            refusal.log()
            await self.client.write_frame(_as_frame(refusal, self._first, frame.lane))
            if refusal.is_upstreams:  # what else the provider sends for this call would be taken for the next
                self._end(WSCloseCode.BAD_GATEWAY)

    async def _pass_on(self, inbound: Inbound, frame: ClientFrame) -> None:
        """Relay a frame that is no call. One that can lead to a response meets the stops and budgets."""
        if not frame.is_free:
            target, labels = await self._routed(inbound, frame.lane)
            if target.upstream.key:
                await check_held_key(self._services, inbound, frame.raw)
            with CallAccount(self._services, inbound.config, labels, inbound.started) as account:
                await admit_demand(account, Attempt(), Demand(len(frame.raw) // 4))
            self._steered.update(filter(None, [frame.steered_id]))
        assert self._latest
        await self._latest.send(frame.raw)

    async def _read_upstream(self, upstream: UpstreamSocket) -> None:
        await self._accepted.wait()
        async with contextlib.aclosing(upstream.strays()) as strays:
            async for frame in strays:
                if frame.opens:
                    await (response := upstream.expect(frame.lane)).feed(frame)
                    self._start(self._calls, self._book_unasked(response, frame.lane))
                    continue
                self._note_quotas(frame)
                await self.client.write_frame(frame.raw)
        await self._finish_calls()
        code = upstream.close_code or 0
        self._end(code if code in _SENDABLE_CODES else WSCloseCode.BAD_GATEWAY)

    async def _book_unasked(self, response: FramedResponse, lane: str) -> None:
        """Relay and book a response that the provider has begun by itself, as it does after a steer."""
        inbound = self._on_lane(ClientFrame(b""))
        _, labels = await self._routed(inbound, lane)
        with CallAccount(self._services, inbound.config, labels, inbound.started) as account:
            received = await receive(inbound.wire, await response.begin())
            await self._say(await relay(inbound, account, Attempt(), received), lane)

    async def _routed(self, inbound: Inbound, lane: str) -> tuple[Target, Labels]:
        """For work that no call has asked for. It is taken to be like its lane's latest call."""
        model, end_users = self._asked.get(lane, ("", []))
        target, labels = route_upstream(inbound, model, self._services.instance, end_users)
        return target, await self._services.conversations.names.resolved(labels, inbound.http.headers)

    def _note_quotas(self, frame: ServerFrame) -> None:
        with contained("reading the plan's quota"):
            accounting = self._services.accounting
            note_quotas(accounting.queue, self._first.caller.name, frame.headers, accounting.now_ms())

    async def _close_when_draining(self) -> None:
        await self._services.draining.wait()
        await self._finish_calls()
        self._end(WSCloseCode.SERVICE_RESTART)

    async def _finish_calls(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls)

    async def _say(self, response: web.StreamResponse, lane: str) -> None:
        """Send a call's response, unless it was a stream, which has been sent."""
        if isinstance(response, web.Response) and isinstance(response.body, bytes):
            await self.client.write_frame(error_frame(response.status, response.body, response.headers, lane))

    def _on_lane(self, frame: ClientFrame) -> Inbound:
        return replace(self._arrive(), lane=Lane(frame, self.connect, self.client.write_frame, self._steered))

    def _start(self, tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            if not task.cancelled() and (fault := task.exception()):
                if not isinstance(fault, (*TransportError, ProxyError)):
                    log.error("a WebSocket failed", **whereabouts(fault))
                self._end(WSCloseCode.INTERNAL_ERROR)

        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)

    def _end(self, code: int) -> None:
        if not self._closing.done():
            self._closing.set_result(code)


def _as_frame(refusal: ProxyError, inbound: Inbound, lane: str) -> bytes:
    return error_frame(refusal.status, refusal.body(inbound.wire), refusal.headers, lane)


async def _cancel(tasks: set[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
