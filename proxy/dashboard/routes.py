"""Mount the page and the API. Who may reach them is decided by the server; `public.py` says what is open."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from proxy.dashboard import answers, public, scores, stopping
from proxy.dashboard.query import ApiPage, NotFound, Query
from proxy.errors import UserError
from proxy.reports.figures import fields_of, to_json
from proxy.settings import Settings
from proxy.store import Store, StoreUnavailable
from proxy.store.records import Stop, StopKind

T = TypeVar("T")
Handler = Callable[[web.Request], Awaitable[web.Response]]
HasToken = Callable[[web.Request], bool]

WITHHELD_HEADER = "x-pleat-withheld"
_STATIC = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_MAX_BODY_BYTES = 16 * 1024
# A harness scores a call the moment that it ends, which is just before its row is written.
_ROW_WAITS_SECONDS = (0.05, 0.15, 0.3, 0.5, 1.0)


def add_routes(
    app: web.Application, store: Store, settings: Callable[[], Settings], has_token: HasToken
) -> None:
    """Mount the routes. `settings` gives those in force, which a reload replaces."""
    api = _Api(store, settings, has_token)
    app.on_cleanup.append(api.close)
    app.router.add_get("/pleat", _to_page)
    app.router.add_get("/pleat/", _file(_STATIC / "index.html"))
    for path in _STATIC.iterdir():
        if path.suffix in _TYPES:
            app.router.add_get(f"/pleat/static/{path.name}", _file(path))
    for name, answer in answers.ROUTES.items():
        app.router.add_get(
            f"/pleat/api/{name}", _with_json_errors(api.getter(answer, public.ANSWERS.get(name)))
        )
    app.router.add_post("/pleat/api/scores", _with_json_errors(api.post_score))
    app.router.add_post("/pleat/api/stop", _with_json_errors(api.switch(stopping.stop)))
    app.router.add_post("/pleat/api/resume", _with_json_errors(api.switch(stopping.resume)))
    app.router.add_route("*", "/pleat/{rest:.*}", _with_json_errors(_no_such_route))


class _Api:
    """The API's handlers, and the threads in which they read the store."""

    def __init__(self, store: Store, settings: Callable[[], Settings], has_token: HasToken) -> None:
        self._store = store
        self._settings = settings
        self._has_token = has_token
        # Threads of its own, so that no call ever queues behind a report.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="dashboard")

    async def close(self, app: web.Application) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def getter(self, answer: answers.Answer, shape: public.Shape | None) -> Handler:
        async def get(request: web.Request) -> web.Response:
            query = Query(request.query, self._settings())
            if self._has_token(request):
                return _json(await self._run(lambda: to_json(answer(self._store, query))))
            body = await self._run(
                lambda: to_json(public.open_part(fields_of(answer(self._store, query)), shape))
            )
            response = _json(body)
            response.headers[WITHHELD_HEADER] = "text"
            return response

        return get

    def switch(self, change: Callable[[Store, StopKind, str], ApiPage[Stop]]) -> Handler:
        async def post(request: web.Request) -> web.Response:
            if stopping.is_from_another_site(request.headers):
                return _error(403, "Another site's page may not stop or resume calls.")
            # A browser sends this type to another origin only after a preflight, which Pleat never grants.
            if request.content_type != "application/json":
                return _error(415, "Send the body with 'Content-Type: application/json'.")
            if (body := await _small_body(request)) is None:
                return _error(413, f"The body is at most {_MAX_BODY_BYTES} bytes; name one subject.")
            per, subject = stopping.parse(body)
            return _json(to_json(await self._run(lambda: change(self._store, per, subject))))

        return post

    async def post_score(self, request: web.Request) -> web.Response:
        if (body := await _small_body(request)) is None:
            return _error(413, f"A score is at most {_MAX_BODY_BYTES} bytes; send one at a time.")
        score = scores.parse(body)
        waits = list(_ROW_WAITS_SECONDS)
        while True:
            try:
                return _json(to_json(await self._run(lambda: scores.attach(self._store, score))))
            except NotFound:
                if not waits:
                    raise
                await asyncio.sleep(waits.pop(0))


async def _small_body(request: web.Request) -> bytes | None:
    """The request's body, or None if it is too large."""
    body = b""
    async for chunk in request.content.iter_chunked(_MAX_BODY_BYTES):
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            return None
    return body


def _with_json_errors(handler: Handler) -> Handler:
    async def explain(request: web.Request) -> web.Response:
        try:
            return await handler(request)
        except UserError as fault:
            return _error(404 if isinstance(fault, NotFound) else 400, str(fault))
        except StoreUnavailable as fault:
            return _error(503, f"The database is unavailable: {fault}.")

    return explain


def _json(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json", headers=_HEADERS)


def _error(status: int, message: str) -> web.Response:
    return _json(to_json({"error": {"message": message}}), status)


def _file(path: Path) -> Handler:
    body = path.read_bytes()

    async def get(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=_TYPES[path.suffix], charset="utf-8", headers=_HEADERS)

    return get


async def _to_page(request: web.Request) -> web.Response:
    return web.Response(status=308, headers={"Location": "pleat/"})


async def _no_such_route(request: web.Request) -> web.Response:
    known = ", ".join(answers.ROUTES)
    raise NotFound(
        "No such route. The dashboard is at /pleat/, "
        f"and /pleat/api/ has GET {known} and POST scores, stop, resume."
    )
