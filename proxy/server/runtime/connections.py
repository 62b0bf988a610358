"""Answer a request that is not valid HTTP. aiohttp's own answer quotes it, and so can quote a key."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

import structlog
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from proxy.server.refusal import Refusal, over_limit
from proxy.settings import Settings
from proxy.wire import CHAT

Shortcut = Callable[[web.Request], Awaitable[web.StreamResponse] | None]
_MOST_HEADERS = 128
log = structlog.get_logger()


class Runner(web.AppRunner):
    """`shortcut` may answer a request before the application's router sees it. `options` are aiohttp's."""

    def __init__(self, app: web.Application, settings: Settings, shortcut: Shortcut, **options: Any) -> None:
        super().__init__(app, max_headers=_MOST_HEADERS, **options)
        self._settings, self._shortcut = settings, shortcut

    async def _make_server(self) -> web.Server:
        return _Server(await super()._make_server(), self._settings, self._shortcut)


class _Server(web.Server):
    def __init__(self, usual: web.Server, settings: Settings, shortcut: Shortcut) -> None:
        super().__init__(
            lambda request: shortcut(cast(web.Request, request)) or usual.request_handler(request),
            request_factory=usual.request_factory,
            handler_cancellation=usual.handler_cancellation,
            **usual._kwargs,
        )
        self._settings = settings

    def __call__(self) -> web.RequestHandler:
        connection = _Connection(self, loop=asyncio.get_running_loop(), **self._kwargs)
        connection.settings = self._settings
        return connection


class _Connection(web.RequestHandler):
    settings: Settings

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status != 400 or not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc)
        if isinstance(exc, LineTooLong):
            refusal = over_limit(431, "max_header_bytes", self.settings.max_header_bytes)
        elif exc.message.startswith("Too many headers"):
            refusal = Refusal(
                431, "headers", f"The request has more than {_MOST_HEADERS} headers. Send fewer."
            )
        else:
            advice = "Use http://, and check that no key or header holds a line break."
            refusal = Refusal(400, "bad_http", f"The request is not valid HTTP. {advice}")
        log.warning("refused", status=refusal.status, cause=refusal.message)
        response = refusal.response(CHAT)
        response.force_close()
        return response
