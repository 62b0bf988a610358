"""Bring a provider's reply to the client as it comes, and book it before its last byte."""

import asyncio
import contextlib
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from proxy import jsonio
from proxy.faults import contained
from proxy.server.exchange import Exchange
from proxy.store.records import Outcome
from proxy.upstream.client import TransportError
from proxy.upstream.failures import classify, classify_exception
from proxy.upstream.target import HOP_BY_HOP
from proxy.wire.errors import ProviderError, read_error
from proxy.wire.reply import Reply
from proxy.wire.stream import StreamTap

_DECODED = ("gzip", "deflate", "br", "zstd")
_OPENING_BYTES = 2**22


@dataclass(slots=True)
class Incoming:
    """A reply of which the client has seen nothing yet."""

    response: aiohttp.ClientResponse
    head: bytes = b""
    """What has been read: all of it, unless it is a stream."""
    tap: StreamTap | None = None
    reply: Reply | None = None
    error: ProviderError | None = None


async def receive(
    exchange: Exchange,
    response: aiohttp.ClientResponse,
    *,
    streamed: bool,
    hide_usage: bool,
    peek_seconds: float,
) -> Incoming:
    """For `peek_seconds`, a stream is read up to its first real event, which may be an error to mend."""
    incoming, kind = Incoming(response), response.headers.get("content-type", "")
    exchange.row.status = response.status
    try:
        if response.status == 200 and ("event-stream" in kind or (streamed and "json" not in kind)):
            incoming.tap = StreamTap(exchange.wire, hide_usage=hide_usage)
            error = await _peek(exchange, incoming, incoming.tap, peek_seconds) if peek_seconds else None
        else:
            incoming.head = await response.read()
            incoming.reply = _read_whole(exchange, incoming.head) if response.status < 300 else Reply()
            error = incoming.reply.error if response.status < 300 else incoming.head or b"{}"
    except BaseException:
        response.close()
        raise
    incoming.error = _enter_error(exchange, error)
    return incoming


async def relay(exchange: Exchange, incoming: Incoming) -> web.StreamResponse:
    upstream = incoming.response
    headers = passed_headers(upstream, decoded=True)
    if exchange.route.wire:
        headers.update(exchange.reply_headers())
    if incoming.tap is None:
        await _finish_shadow(exchange)
        if exchange.is_billed or (incoming.reply and incoming.reply.usage):
            whole = incoming.reply and incoming.reply.closed
            exchange.book("error" if incoming.error else "ok" if whole else "incomplete", incoming.reply)
        return web.Response(
            body=incoming.head, status=upstream.status, reason=upstream.reason, headers=headers
        )
    response = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=headers)
    try:
        await _stream(exchange, incoming, incoming.tap, response)
    except ConnectionError:
        pass  # the client has gone
    finally:
        upstream.release()  # closes the connection unless the reply was read to its end
        _book_stream(exchange, incoming.tap, "partial")
    return response


async def _stream(
    exchange: Exchange, incoming: Incoming, tap: StreamTap, response: web.StreamResponse
) -> None:
    await response.prepare(exchange.http)
    read, write = incoming.response.content.readany, response.write
    passed = incoming.head
    while True:
        if tap.ended and not exchange.booked:
            await _finish_shadow(exchange)
            _book_stream(exchange, tap)
        if passed:
            await write(passed)
        try:
            chunk = await read()
        except TransportError as fault:
            exchange.row.error_class = exchange.row.error_class or str(classify_exception(fault))
            _book_stream(exchange, tap, "incomplete")
            await write(tap.rest())
            break_off(exchange.http)
            return
        if not chunk:
            break
        passed = _tapped(tap, chunk)
    await _finish_shadow(exchange)
    _book_stream(exchange, tap)
    await response.write_eof(tap.rest())


def passed_headers(upstream: aiohttp.ClientResponse, *, decoded: bool) -> CIMultiDict[str]:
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


async def _peek(exchange: Exchange, incoming: Incoming, tap: StreamTap, seconds: float) -> object:
    opening, error, chunks, size_bytes = None, None, [], 0
    # A break in the stream is met again when it is relayed.
    with contained("reading the stream"), contextlib.suppress(*TransportError):
        async with asyncio.timeout(seconds):
            while (
                opening is None
                and size_bytes < _OPENING_BYTES
                and (chunk := await incoming.response.content.readany())
            ):
                chunks.append(_tapped(tap, chunk))
                size_bytes += len(chunk)
                opening = tap.opening()
        error = opening and exchange.wire.error_in(opening)
    incoming.head = b"".join(chunks)
    return error


def _tapped(tap: StreamTap, chunk: bytes) -> bytes:
    with contained("reading the stream"):
        return tap.feed(chunk)
    return chunk


def _read_whole(exchange: Exchange, body: bytes) -> Reply:
    with contained("reading the reply"), contextlib.suppress(ValueError):
        return exchange.wire.read_reply(jsonio.as_object(jsonio.loads(body)))
    return Reply(closed=False)


def _enter_error(exchange: Exchange, payload: object) -> ProviderError | None:
    if not payload:
        return None
    error = ProviderError()
    with contained("reading the error"):
        error = read_error(payload)
    exchange.row.error_class = str(classify(exchange.row.status, error))
    return error


def _book_stream(exchange: Exchange, tap: StreamTap, outcome: Outcome | None = None) -> None:
    if exchange.booked:
        return
    reply = Reply()
    with contained("reading the stream"):
        reply = tap.reply(whole=exchange.services.settings.transcripts)
    failed = _enter_error(exchange, reply.error)
    if failed and failed.overflow and exchange.call and exchange.plan:
        with contained("learning the window"):  # too late for this call, but not for the client's next
            measuring = exchange.services.engine.measuring
            if not exchange.call.lesson and measuring.heed(exchange.call, exchange.plan, failed.overflow):
                measuring.keep_lesson(exchange.call)
    if exchange.is_billed or reply.usage:
        exchange.book("error" if failed else outcome or ("ok" if reply.closed else "incomplete"), reply)


async def _finish_shadow(exchange: Exchange) -> None:
    """In shadow mode the plan is made beside the call, and is needed only for its row."""
    if exchange.shadow_plan:
        exchange.change_plan(await exchange.shadow_plan)
        exchange.shadow_plan = None
        exchange.enter_sizes()
        exchange.row.compaction = f"shadow: {exchange.row.compaction}"
