"""Every other route: relayed untouched and streamed, and booked if its reply reports usage."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from proxy.server.exchange import Exchange
from proxy.server.relay import break_off, passed_headers, receive, relay
from proxy.upstream.client import TransportError
from proxy.wire.spans import model_named_in

_SNIFFED_BYTES = 2**22


async def pass_through(exchange: Exchange) -> web.StreamResponse:
    http = exchange.http
    start = await _start_of_json(exchange)
    exchange.aim(model_named_in(start))
    if http.content_length is not None:
        exchange.target.headers["content-length"] = str(http.content_length)
    try:
        if exchange.row.request_model:
            await exchange.reserve(reply_limit=1, unread_tokens=(http.content_length or len(start)) // 4)
        return await pass_bytes(exchange, _upload(exchange, start) if http.body_exists else None)
    finally:
        exchange.abandon()


async def pass_bytes(exchange: Exchange, data: object) -> web.StreamResponse:
    http = exchange.http
    # Only a POST can cost anything; a GET that shows usage shows an earlier call's.
    may_cost = http.method == "POST" and not exchange.route.counts_tokens
    try:
        upstream = await exchange.services.client.send(
            exchange.target, data, method=http.method, decode=may_cost
        )
        kind = upstream.headers.get("content-type", "")
        if may_cost and ("json" in kind or "event-stream" in kind):
            incoming = await receive(exchange, upstream, streamed=False, hide_usage=False, peek_seconds=0)
            return await relay(exchange, incoming)
    except TransportError as fault:
        raise exchange.unreachable(fault) from None
    exchange.row.status = upstream.status
    if may_cost and exchange.is_billed:
        exchange.book("ok" if upstream.ok else "error")
    return await _download(http, upstream, decoded=may_cost and "content-encoding" in upstream.headers)


async def _download(
    http: web.Request, upstream: aiohttp.ClientResponse, *, decoded: bool
) -> web.StreamResponse:
    response = web.StreamResponse(
        status=upstream.status, reason=upstream.reason, headers=passed_headers(upstream, decoded=decoded)
    )
    async with upstream:
        try:
            await response.prepare(http)
            async for chunk in upstream.content.iter_any():
                await response.write(chunk)
        except TransportError:
            break_off(http)
    return response


async def _start_of_json(exchange: Exchange) -> bytes:
    """Enough of a JSON body to find its model, which decides the upstream and the price."""
    http, start = exchange.http, bytearray()
    if http.method == "POST" and "json" in http.headers.get("content-type", ""):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(exchange.services.settings.client_timeout_seconds or None):
                while len(start) < _SNIFFED_BYTES and (chunk := await http.content.readany()):
                    start += chunk
                    if model_named_in(bytes(start[-len(chunk) - 300 :])):
                        break
    return bytes(start)


async def _upload(exchange: Exchange, start: bytes) -> AsyncIterator[bytes]:
    """An upload may take any time, as long as it keeps coming."""
    if start:
        yield start
    while True:
        async with asyncio.timeout(exchange.services.settings.client_timeout_seconds or None):
            chunk = await exchange.http.content.readany()
        if not chunk:
            return
        yield chunk
