"""Serve HTTP on a socket: the limits and timeouts of a connection, and the answer to invalid HTTP."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import cast

import structlog
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from proxy.server.refusal import ProxyError, over_limit
from proxy.settings import Settings
from proxy.wire import error_wire

Shortcut = Callable[[web.Request], Awaitable[web.StreamResponse] | None]
"""Answers a request before the application's router sees it, or returns None to leave it to the router."""

_MOST_HEADERS = 128
_SWEEP_SECONDS = 0.5
_CUT_OFF_SECONDS = 0.01  # aiohttp takes 0 for no limit
log = structlog.get_logger()


@contextlib.asynccontextmanager
async def accepting(
    sock: socket.socket, app: web.Application, shortcut: Shortcut, settings: Settings
) -> AsyncIterator[None]:
    """Accept connections until the block ends. Open requests then get their grace period."""
    async with contextlib.AsyncExitStack() as stack:
        # An AppRunner cannot be given a connection class, so it gets no socket and lends only its router.
        application = web.AppRunner(app)
        await application.setup()
        stack.push_async_callback(application.cleanup)
        assert application.server
        server = _Server(application.server, shortcut, settings)
        runner = web.ServerRunner(server, shutdown_timeout=_CUT_OFF_SECONDS)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(asyncio.create_task(server.keep_closing_silent_connections()).cancel)
        site = web.SockSite(runner, sock, backlog=socket.SOMAXCONN)
        await site.start()
        stack.push_async_callback(server.finish_requests)
        stack.push_async_callback(site.stop)
        yield


class _Server(web.Server):
    """Makes each client's connection, and hands its requests to the shortcut or else the router."""

    def __init__(self, router: web.Server, shortcut: Shortcut, settings: Settings) -> None:
        def handle(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
            connection = cast(_ClientConnection, request.protocol)
            connection.silent_since, connection.handling = None, asyncio.current_task()
            return shortcut(cast(web.Request, request)) or router.request_handler(request)

        super().__init__(handle, request_factory=router.request_factory, handler_cancellation=True)
        self.settings = settings

    def __call__(self) -> web.RequestHandler:
        return _ClientConnection(self, self.settings)

    async def finish_requests(self) -> None:
        """Give open requests the grace period. aiohttp's own shutdown stops reading their bodies."""
        await asyncio.sleep(0)  # a request that has just been read gets to its handler
        connections = cast(list[_ClientConnection], self.connections)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.shutdown_grace_seconds):
                await asyncio.gather(*(connection.close_when_idle() for connection in connections))

    async def keep_closing_silent_connections(self) -> None:
        """Time out the wait for a connection's first request. aiohttp does so only for the later ones."""
        while timeout_seconds := self.settings.client_timeout_seconds:
            now = time.monotonic()
            for connection in cast(list[_ClientConnection], self.connections):
                if connection.silent_since is not None and now - connection.silent_since > timeout_seconds:
                    log.warning("a connection sent no whole request within client_timeout_seconds")
                    connection.silent_since = None
                    connection.force_close()
            await asyncio.sleep(_SWEEP_SECONDS)


class _ClientConnection(web.RequestHandler):
    """One client's connection."""

    def __init__(self, server: web.Server, settings: Settings) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # aiohttp documents None, and its annotation lacks it
            auto_decompress=False,
            keepalive_timeout=settings.client_timeout_seconds or 3600,
            max_headers=_MOST_HEADERS,
            max_field_size=settings.max_header_bytes,
            max_line_size=settings.max_header_bytes,
        )
        self.settings = settings
        self.silent_since: float | None = time.monotonic()
        """When it was opened, until its first request arrives."""
        self.handling: asyncio.Task[object] | None = None
        """The task that answers its latest request."""

    async def close_when_idle(self) -> None:
        while self.handling and not self.handling.done():
            await asyncio.wait([self.handling])
        self.force_close()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Refuse a request that is not valid HTTP. aiohttp's answer would quote it, and perhaps a key."""
        if status != 400 or not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc)
        if isinstance(exc, LineTooLong):
            refusal = over_limit(431, "max_header_bytes", self.settings.max_header_bytes)
        elif exc.message.startswith("Too many headers"):
            refusal = ProxyError(
                431, "headers", f"The request has more than {_MOST_HEADERS} headers. Send fewer."
            )
        else:
            advice = "Use http://, and check that no key or header holds a line break."
            refusal = ProxyError(400, "bad_http", f"The request is not valid HTTP. {advice}")
        refusal.log()
        response = refusal.response(error_wire())
        response.force_close()
        return response
