"""Every other route: relayed untouched and streamed, and capped and booked if it may cost money."""

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial

import aiohttp
from aiohttp import web
from msgspec.structs import replace

from proxy.faults import contained
from proxy.ledger.budgets import Demand
from proxy.ledger.rows import Result
from proxy.server.account import CallAccount
from proxy.server.admission import admit_demand, check_held_key
from proxy.server.attempt import Attempt, unanswered
from proxy.server.inbound import Inbound, is_preflight, route_upstream
from proxy.server.receiving import receive
from proxy.server.refusal import unreachable
from proxy.server.relay import break_off, passed_headers, relay
from proxy.server.services import Services
from proxy.upstream.client import TransportError
from proxy.upstream.target import Target
from proxy.wire.other_routes import (
    JobTap,
    end_users_in_body,
    makes_objects,
    may_cost,
    model_in_body,
    objects_in_reply,
    reply_size_in_body,
    shows_jobs,
)

_SNIFFED_BYTES = 2**22
_READABLE = re.compile(r"[/+]json\b|event-?stream")  # but not JSON Lines, which must not be held back


async def pass_through(services: Services, inbound: Inbound) -> web.StreamResponse:
    http = inbound.http
    start, model = await _start_of_body(inbound)
    if may_cost(http.method, inbound.route.path, start):
        inbound = replace(inbound, route=dataclasses.replace(inbound.route, may_cost=True))
    target, labels = route_upstream(inbound, model, services.instance, end_users_in_body(start))
    labels = replace(labels, project=labels.project or services.folder)
    labels = await services.conversations.names.resolved(labels, http.headers)
    if target.upstream.key and not is_preflight(http):
        await check_held_key(services, inbound, start)
    if http.content_length is not None:
        target.headers["content-length"] = str(http.content_length)
    with CallAccount(services, inbound.config, labels, inbound.started) as account:
        if inbound.route.may_cost:
            # The size of a form says little, since it holds sound or pictures.
            text_bytes = (http.content_length or len(start)) if "json" in http.content_type else 0
            await admit_demand(account, Attempt(), Demand(text_bytes // 4, *reply_size_in_body(start)))
        data = _upload(inbound, start) if http.body_exists else None
        return await pass_bytes(services, inbound, account, target, data)


async def pass_bytes(
    services: Services, inbound: Inbound, account: CallAccount, target: Target, data: object
) -> web.StreamResponse:
    """Send a body as it is, and relay the response."""
    http, route, status = inbound.http, inbound.route, 0
    fetches_jobs = not route.may_cost and shows_jobs(route.path)
    # Usage in the reply to any other GET is an earlier call's.
    reads_usage = route.may_cost or (http.method == "POST" and not route.counts_tokens and not fetches_jobs)
    try:
        upstream = await services.client.send(
            target, data, method=http.method, decode=reads_usage or fetches_jobs
        )
        account.note_reply(upstream.headers)
        status, kind = upstream.status, upstream.headers.get("content-type", "")
        if reads_usage and _READABLE.search(kind):
            response = await receive(inbound.wire, upstream)
            if upstream.ok:
                await _note_objects(services, inbound, account, target, response.head)
            return await relay(inbound, account, Attempt(), response)
    except TransportError as fault:
        if route.may_cost:
            account.close(Attempt(), unanswered(status, fault))
        raise unreachable(target, fault, account.reply_headers(Attempt())) from None
    except asyncio.CancelledError:  # the client has left, and the provider may bill the work all the same
        if route.may_cost:
            account.close(Attempt(), Result("partial", status))
        raise
    if route.may_cost:
        account.close(Attempt(), Result("ok" if upstream.ok else "error", status))
    chunks: AsyncIterable[bytes] = upstream.content.iter_any()
    async with upstream, contextlib.AsyncExitStack() as stack:
        if fetches_jobs and upstream.ok:
            note = partial(_note_objects, services, inbound, account, target)
            watched = _booking_jobs(services, account, JobTap(route.path, kind), upstream, note)
            chunks = await stack.enter_async_context(contextlib.aclosing(watched))
        decoded = (reads_usage or fetches_jobs) and "content-encoding" in upstream.headers
        return await _download(http, upstream, chunks, decoded=decoded)


async def _note_objects(
    services: Services, inbound: Inbound, account: CallAccount, target: Target, reply: bytes
) -> None:
    """Make the caller the owner of what it has made with a key that Pleat holds."""
    with contained("noting the provider's objects"):
        if target.upstream.key and makes_objects(inbound.http.method, inbound.route.path):
            services.objects.remember(objects_in_reply(reply), account.labels)
            await services.objects.publish(inbound.config.settings)


async def _download(
    http: web.Request, upstream: aiohttp.ClientResponse, chunks: AsyncIterable[bytes], *, decoded: bool
) -> web.StreamResponse:
    response = web.StreamResponse(
        status=upstream.status, reason=upstream.reason, headers=passed_headers(upstream, decoded=decoded)
    )
    try:
        await response.prepare(http)
        async for chunk in chunks:
            await response.write(chunk)
    except TransportError:
        break_off(http)
    return response


async def _booking_jobs(
    services: Services,
    account: CallAccount,
    tap: JobTap,
    upstream: aiohttp.ClientResponse,
    note_objects: Callable[[bytes], Awaitable[None]],
) -> AsyncGenerator[bytes, None]:
    """The reply's chunks. The usage that they show is booked before the last, or when the download breaks."""
    last = b""
    try:
        async for chunk in upstream.content.iter_any():
            with contained("reading a job's usage"):
                tap.feed(chunk)
            if upstream.content.at_eof():
                last = chunk
            else:
                yield chunk
        await note_objects(tap.whole_body)
    finally:
        with contained("the books"):
            if jobs := await asyncio.to_thread(tap.jobs):
                await asyncio.shield(services.job_books.book(account.config, account.labels, jobs))
    if last:
        yield last


async def _start_of_body(inbound: Inbound) -> tuple[bytes, str]:
    """A JSON body up to a few megabytes, or a form up to its model, which decides the upstream and price."""
    http, start, model = inbound.http, bytearray(), ""
    is_form = "multipart" in http.content_type
    is_json = http.method == "POST" and "json" in http.content_type
    if is_json or (is_form and may_cost(http.method, inbound.route.path)):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(inbound.config.settings.client_timeout_seconds or None):
                while len(start) < _SNIFFED_BYTES and (chunk := await http.content.readany()):
                    start += chunk
                    model = model or model_in_body(bytes(start[-len(chunk) - 500 :]), http.content_type)
                    if model and is_form:
                        break
    return bytes(start), model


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
