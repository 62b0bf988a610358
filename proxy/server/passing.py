"""Every other route: relayed untouched and streamed, and booked if its reply reports usage."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from proxy.server.account import CallAccount
from proxy.server.admission import admit_tokens
from proxy.server.attempt import Attempt
from proxy.server.inbound import Inbound, route_upstream
from proxy.server.receiving import receive
from proxy.server.refusal import unreachable
from proxy.server.relay import break_off, gets_row, passed_headers, relay
from proxy.server.services import Services
from proxy.spend.rows import Result
from proxy.upstream.client import TransportError
from proxy.upstream.failures import classify_exception
from proxy.upstream.target import Target
from proxy.wire.spans import model_named_in

_SNIFFED_BYTES = 2**22


async def pass_through(services: Services, inbound: Inbound) -> web.StreamResponse:
    http = inbound.http
    start = await _start_of_json(inbound)
    target, labels = route_upstream(inbound, model_named_in(start), services.instance)
    if http.content_length is not None:
        target.headers["content-length"] = str(http.content_length)
    with CallAccount(services, inbound.config, labels, inbound.started) as account:
        if labels.request_model:
            await admit_tokens(account, Attempt(), (http.content_length or len(start)) // 4, reply_limit=1)
        data = _upload(inbound, start) if http.body_exists else None
        return await pass_bytes(services, inbound, account, target, data)


async def pass_bytes(
    services: Services, inbound: Inbound, account: CallAccount, target: Target, data: object
) -> web.StreamResponse:
    """Send a body as it is, and relay the response."""
    http, route, status = inbound.http, inbound.route, 0
    # Only a POST can cost anything; a GET that shows usage shows an earlier call's.
    may_cost = http.method == "POST" and not route.counts_tokens
    try:
        upstream = await services.client.send(target, data, method=http.method, decode=may_cost)
        status, kind = upstream.status, upstream.headers.get("content-type", "")
        if may_cost and ("json" in kind or "event-stream" in kind):
            return await relay(inbound, account, Attempt(), await receive(inbound.wire, upstream))
    except TransportError as fault:
        if account.labels.request_model and not route.counts_tokens:
            failure = str(classify_exception(fault))
            account.close(Attempt(), Result("incomplete" if status == 200 else "error", status, failure))
        raise unreachable(target, fault, account.reply_headers(Attempt())) from None
    if may_cost and gets_row(route, status):
        account.close(Attempt(), Result("ok" if upstream.ok else "error", status))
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


async def _start_of_json(inbound: Inbound) -> bytes:
    """Enough of a JSON body to find its model, which decides the upstream and the price."""
    http, start = inbound.http, bytearray()
    if http.method == "POST" and "json" in http.headers.get("content-type", ""):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(inbound.config.settings.client_timeout_seconds or None):
                while len(start) < _SNIFFED_BYTES and (chunk := await http.content.readany()):
                    start += chunk
                    if model_named_in(bytes(start[-len(chunk) - 300 :])):
                        break
    return bytes(start)


async def _upload(inbound: Inbound, start: bytes) -> AsyncIterator[bytes]:
    """The client's body, chunk by chunk. It may take any time, as long as it keeps coming."""
    if start:
        yield start
    while True:
        async with asyncio.timeout(inbound.config.settings.client_timeout_seconds or None):
            chunk = await inbound.http.content.readany()
        if not chunk:
            return
        yield chunk
