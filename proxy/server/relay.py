"""Bring a provider's reply to the client as it comes, and book it before its last byte."""

import asyncio
import contextlib

from aiohttp import web
from multidict import CIMultiDict

from proxy.ledger.rows import Result
from proxy.server.account import CallAccount
from proxy.server.attempt import Attempt, refused_by_provider, unanswered
from proxy.server.heartbeat import Heartbeat
from proxy.server.inbound import Inbound
from proxy.server.lanes import FrameWriter
from proxy.server.receiving import Response, read_stream, tapped
from proxy.store.records import Outcome
from proxy.upstream.client import TransportError
from proxy.upstream.routing import Route
from proxy.upstream.target import HOP_BY_HOP
from proxy.upstream.websocket import UpstreamResponse
from proxy.wire.errors import Overflow
from proxy.wire.reply import Reply
from proxy.wire.stream_tap import StreamTap

_DECODED = ("gzip", "deflate", "br", "zstd")
_USAGE_WAIT_SECONDS = 5


async def relay(
    inbound: Inbound,
    account: CallAccount,
    attempt: Attempt,
    response: Response,
    heartbeat: Heartbeat | None = None,
) -> web.StreamResponse:
    upstream, reply = response.http, response.reply
    headers = passed_headers(upstream, decoded=True)
    if inbound.route.wire:
        headers.update(account.reply_headers(attempt))
    begun = heartbeat.hand_over() if heartbeat else None
    if response.tap:
        if inbound.lane:
            outgoing: web.StreamResponse = FrameWriter(inbound.lane.write)
        elif begun is None:
            outgoing = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=headers)
        else:
            outgoing = begun
        await _StreamRelay(inbound, account, attempt, response, response.tap).run(outgoing)
        return outgoing
    if gets_row(inbound.route, reply):
        if response.error:
            result = refused_by_provider(attempt, upstream, response.error, reply)
        else:
            result = Result("ok" if reply and reply.closed else "incomplete", upstream.status, reply=reply)
        await account.finish(attempt, result)
    if heartbeat and heartbeat.begun:
        return await heartbeat.end_with(upstream.status, response.head, is_error=bool(response.error))
    return web.Response(body=response.head, status=upstream.status, reason=upstream.reason, headers=headers)


def gets_row(route: Route, reply: Reply | None = None) -> bool:
    """Whether a response is booked: on a route that may cost money, or wherever it reports usage."""
    return bool(route.wire or route.may_cost or (reply and reply.usage))


def passed_headers(upstream: UpstreamResponse, *, decoded: bool) -> CIMultiDict[str]:
    headers = upstream.headers.copy()
    for name in HOP_BY_HOP:
        headers.popall(name, None)
    if decoded:
        headers.popall("content-length", None)
        if headers.get("content-encoding", "").lower() in _DECODED:
            del headers["content-encoding"]
    return headers


def break_off(http: web.Request) -> None:
    """End the reply without its proper end, so that the client sees the break that Pleat saw."""
    if http.transport:
        http.transport.close()


class _StreamRelay:
    """Copies one stream to the client."""

    def __init__(
        self, inbound: Inbound, account: CallAccount, attempt: Attempt, response: Response, tap: StreamTap
    ) -> None:
        self._inbound, self._account, self._attempt = inbound, account, attempt
        self._response, self._tap = response, tap

    async def run(self, outgoing: web.StreamResponse) -> None:
        try:
            await self._copy(outgoing)
        except ConnectionError:  # the client has gone
            await self._wait_for_usage()
        except asyncio.CancelledError:  # the same, or Pleat is stopping
            await self._wait_for_usage()
            raise
        finally:
            self._response.http.release()  # closes the connection unless the reply was read to its end
            if ending := self._ending("partial"):
                self._account.close(self._attempt, *ending)

    async def _copy(self, outgoing: web.StreamResponse) -> None:
        await outgoing.prepare(self._inbound.http)
        read, write, tap = self._response.http.content.readany, outgoing.write, self._tap
        passed = self._response.head
        while True:
            if tap.ended:
                await self._book()
            if passed:
                await write(passed)
            try:
                chunk = await read()
            except TransportError as fault:
                await self._book(fault)
                await write(tap.rest())
                break_off(self._inbound.http)
                return
            if not chunk:
                break
            passed = tapped(tap, chunk)
        await self._book()
        await outgoing.write_eof(tap.rest())

    async def _wait_for_usage(self) -> None:
        """Read on where the model seems to have finished. One still writing is cut off, to stop it."""
        with contextlib.suppress(*TransportError):
            async with asyncio.timeout(_USAGE_WAIT_SECONDS):
                while not (self._account.closed or self._tap.ended):
                    reply, _ = read_stream(self._tap, whole=False)
                    chunk = (
                        reply.closed or reply.winding_down
                    ) and await self._response.http.content.readany()
                    if not chunk:
                        return
                    tapped(self._tap, chunk)

    async def _book(self, fault: BaseException | None = None) -> None:
        if ending := self._ending(None, fault):
            await self._account.finish(self._attempt, *ending)

    def _ending(
        self, outcome: Outcome | None, fault: BaseException | None = None
    ) -> tuple[Result, Overflow | None] | None:
        """The stream's result, and any overflow that came too late for a resend. None if no row is due."""
        if self._account.closed:
            return None
        reply, error = read_stream(self._tap, whole=self._inbound.keeps_whole_stream)
        if not gets_row(self._inbound.route, reply):
            return None
        if error:
            late = None if self._response.error else error.overflow
            return refused_by_provider(self._attempt, self._response.http, error, reply), late
        if fault:
            return unanswered(200, fault, reply), None
        return Result(outcome or ("ok" if reply.closed else "incomplete"), 200, reply=reply), None
