"""The application: Pleat's own routes, and everything else to the upstream."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Awaitable
from functools import partial
from itertools import chain

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace

from proxy import __version__, dashboard
from proxy.ledger.accounting import Clock
from proxy.reports.status import budget_levels
from proxy.server.access import ANONYMOUS
from proxy.server.calls import handle_call
from proxy.server.connections import accepting
from proxy.server.inbound import Body, Inbound, is_preflight
from proxy.server.passing import pass_through
from proxy.server.refusal import ProxyError, over_limit
from proxy.server.services import Services, running_services
from proxy.server.sockets import announcing, listen, origin_of
from proxy.server.websocket import serve_socket
from proxy.settings import Settings
from proxy.store import StoreUnavailable
from proxy.upstream.routing import BadRoute, parse_route
from proxy.wire import UNKNOWN_ROUTE_WIRE, error_wire
from proxy.wire.base import PathInfo
from proxy.wire.headers import NO_RETRY
from proxy.wire.logins import subscription_of
from proxy.wire.stored import has_chains

_PROBES = ("/healthz", "/readyz")
_NO_PATH = (
    "This request names no route, so Pleat cannot tell which provider it is for. "
    "Google's SDK does that on Vertex, unless its constructor gets the project and the location."
)


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, clock: Clock = time.time, sock: socket.socket | None = None
) -> AsyncIterator[str]:
    """Run the proxy, and yield its origin. On the way out, open calls get their grace period."""
    sock = sock or listen(settings)[0]
    async with serving_on(sock, settings, clock):
        yield origin_of(sock)


@contextlib.asynccontextmanager
async def serving_on(
    sock: socket.socket, settings: Settings, clock: Clock = time.time, *, is_lasting: bool = True
) -> AsyncIterator[Services]:
    """Like `serving`, for a process that will give the services newer settings."""
    with sock:
        async with running_services(settings, clock) as services:
            proxy = _Proxy(services)
            async with accepting(sock, proxy.application(), proxy.shortcut, settings):
                try:
                    with announcing(settings.data_dir, origin_of(sock), is_lasting=is_lasting):
                        yield services
                finally:
                    services.draining.set()
                services.summaries_until = time.monotonic() + settings.shutdown_grace_seconds


class _Proxy:
    """The request handlers."""

    def __init__(self, services: Services) -> None:
        self._services, self._max_header_bytes = services, services.config.settings.max_header_bytes

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/readyz", self._readiness)
        app.router.add_get("/metrics", self._metrics)
        services = self._services
        dashboard.add_routes(
            app,
            services.store,
            lambda: services.config.settings,
            lambda http: services.admin.has_token(http),
            services.accounting.queue.is_behind,
        )
        app.router.add_route("*", "/{path:(?s:.*)}", self._upstream)
        return app

    def shortcut(self, request: web.Request) -> Awaitable[web.StreamResponse] | None:
        """Forward a request without the router, unless it is for Pleat or waits for `100 Continue`."""
        if _is_pleat_route(request.path) or "expect" in request.headers:
            return None
        return self._guard(request, self._upstream)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if sum(map(len, chain.from_iterable(request.raw_headers))) > self._max_header_bytes:
                raise over_limit(431, "max_header_bytes", self._max_header_bytes)
            if _is_pleat_route(request.path) and request.path not in _PROBES:
                self._services.admin.check(request)
            return await handler(request)
        except ProxyError as refusal:
            refusal.log()
            return refusal.response(error_wire(request.path, request.headers))

    async def _upstream(self, http: web.Request) -> web.StreamResponse:
        services = self._services
        if _is_pleat_route(http.path):
            raise ProxyError(
                404, "not_found", "Pleat has no such route of its own; the dashboard is at /pleat/."
            )
        if "via" in http.headers and services.instance in ",".join(http.headers.getall("via")):
            raise ProxyError(
                508,
                "loop",
                "Pleat's upstream is Pleat itself. Set --upstream to the provider's URL.",
                NO_RETRY,
            )
        inbound = self._arrive(http)
        if http.headers.get("upgrade", "").lower() == "websocket":
            if not (has_chains(inbound.route.wire) and inbound.route.info == PathInfo()):
                message = "Pleat relays a WebSocket only on /responses. Use the same route over HTTP."
                raise ProxyError(426, "websocket", message)
            return await serve_socket(services, partial(self._arrive, http))
        if inbound.route.wire and http.method == "POST":
            with Body(services.inflight, inbound.config.settings) as body:
                await body.read(http)
                return await handle_call(services, inbound, body)
        return await pass_through(
            services, replace(inbound, route=inbound.route.unread(), wire=UNKNOWN_ROUTE_WIRE)
        )

    def _arrive(self, http: web.Request) -> Inbound:
        """A request with its caller, its route and today's settings. Raises ProxyError."""
        services, started = self._services, time.perf_counter()
        caller = ANONYMOUS if is_preflight(http) else services.access.identify(http)
        if http.method == "CONNECT":
            raise ProxyError(
                400,
                "bad_method",
                "Pleat opens no tunnels. Give its address as OPENAI_BASE_URL, not HTTPS_PROXY.",
            )
        try:
            route = parse_route(http.rel_url.raw_path)
        except BadRoute as fault:
            raise ProxyError(400, "bad_path", str(fault)) from None
        if http.method == "POST" and not (route.path.strip("/") or route.upstream_name):
            raise ProxyError(404, "no_path", _NO_PATH, NO_RETRY)
        config, at_ms = services.config, services.accounting.now_ms()
        if (login := subscription_of(http.headers)) and not login.allows_own_calls:
            config = config.without_own_calls
        return Inbound(http, route, caller, route.wire or UNKNOWN_ROUTE_WIRE, config, at_ms, started)

    async def _health(self, http: web.Request) -> web.Response:
        """Answer 200 even when degraded: calls still go through, so a restart would only do harm."""
        services, queue = self._services, self._services.accounting.queue
        return web.json_response(
            {
                "service": "pleat",
                "status": "degraded" if queue.outage or queue.disk_failing else "ok",
                "version": __version__,
                "database": "unavailable; rows are waiting" if queue.outage else "ok",
                "journal": "unwritable; rows are waiting in memory" if queue.disk_failing else "ok",
                "tokenizer": services.tokenizer.name,
                "loaded": services.loaded.is_set(),
            }
        )

    async def _readiness(self, http: web.Request) -> web.Response:
        services = self._services
        status = (
            "draining" if services.draining.is_set() else "ready" if services.loaded.is_set() else "starting"
        )
        return web.json_response(
            {"service": "pleat", "status": status}, status=200 if status == "ready" else 503
        )

    async def _metrics(self, http: web.Request) -> web.Response:
        services, accounting, levels = self._services, self._services.accounting, []
        accounting.publish()
        if budgets := services.config.settings.budgets:
            with contextlib.suppress(StoreUnavailable):  # a gauge that is absent is truer than an old one
                levels = await asyncio.to_thread(budget_levels, services.store, budgets, accounting.now_ms())
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=accounting.metrics.render(levels), headers={"content-type": content_type})


def _is_pleat_route(path: str) -> bool:
    return path in (*_PROBES, "/metrics", "/pleat") or path.startswith("/pleat/")
