"""Mount the page and the API. Who may reach them is decided by the server; `public.py` says what is open."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import msgspec
from aiohttp import web

from proxy import jsonio
from proxy.dashboard import answers, public
from proxy.dashboard.answers import ApiPage, NotFound, Query
from proxy.errors import UserError
from proxy.jsonio import TypedDecoder
from proxy.ledger.retention import forget, wait_for_journal
from proxy.ledger.stops import lifted_by
from proxy.reports.figures import fields_of, to_json
from proxy.reports.periods import now_ms
from proxy.settings import Settings
from proxy.store import Erasure, Store, StoreUnavailable
from proxy.store.records import SUBJECTS, Per, ScoreRecord, Stop
from proxy.text import end_user_label, label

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
_EXAMPLE = '{"conversation": "NAME", "score": 0.8, "success": true} or {"call_id": "ID", "score": 0.8}'


def add_routes(
    app: web.Application,
    store: Store,
    settings: Callable[[], Settings],
    has_token: HasToken,
    is_behind: Callable[[], bool] = bool,
) -> None:
    """Mount the routes. `settings` gives those in force, which a reload replaces."""
    api = _Api(store, settings, has_token, is_behind)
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
    app.router.add_post("/pleat/api/stop", _with_json_errors(api.switch(_stop)))
    app.router.add_post("/pleat/api/resume", _with_json_errors(api.switch(_resume)))
    app.router.add_post("/pleat/api/forget", _with_json_errors(api.switch(api.forget, "spend")))
    app.router.add_route("*", "/pleat/{rest:.*}", _with_json_errors(_no_such_route))


class _Api:
    """The API's handlers, and the threads in which they read the store."""

    def __init__(
        self,
        store: Store,
        settings: Callable[[], Settings],
        has_token: HasToken,
        is_behind: Callable[[], bool],
    ) -> None:
        self._store, self._settings, self._has_token, self._is_behind = store, settings, has_token, is_behind
        # Threads of its own, so that no call ever queues behind a report.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="dashboard")

    async def close(self, app: web.Application) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def getter(self, answer: answers.Answer, shape: public.Shape | None) -> Handler:
        async def get(request: web.Request) -> web.Response:
            query, has_token = Query(request.query, self._settings()), self._has_token(request)

            def body() -> bytes:
                found = answer(self._store, query)
                return to_json(found if has_token else public.open_part(fields_of(found), shape))

            response = _json(await self._run(body))
            if not has_token:
                response.headers[WITHHELD_HEADER] = "text"
            if self._is_behind():
                response.headers["x-pleat-ledger"] = "behind"
            return response

        return get

    def forget(self, store: Store, per: Per, subject: str, *, spend: bool = False) -> dict[str, object]:
        if per == "total":
            raise UserError("Name whom to forget. Only `pleat forget --before` erases everything.")
        try:
            gone = forget(store, self._settings().data_dir, Erasure(per, subject, spend=spend))
        except OSError as fault:
            raise UserError(f"Cannot delete {fault.filename}: {fault.strerror}.") from None
        wait_for_journal(self._settings())
        return asdict(gone)

    def switch(self, change: Callable[..., object], *options: str) -> Handler:
        """A route that changes something for one subject. `options` are the flags that its body may have."""

        async def post(request: web.Request) -> web.Response:
            if _is_from_another_site(request.headers):
                return _error(403, "Another site's page may not stop, resume or forget calls.")
            # A browser sends this type to another origin only after a preflight, which Pleat never grants.
            if request.content_type != "application/json":
                return _error(415, "Send the body with 'Content-Type: application/json'.")
            if (body := await _small_body(request)) is None:
                return _error(413, f"The body is at most {_MAX_BODY_BYTES} bytes; name one subject.")
            per, subject, flags = _parse_subject(body, options)
            return _json(to_json(await self._run(lambda: change(self._store, per, subject, **flags))))

        return post

    async def post_score(self, request: web.Request) -> web.Response:
        if (body := await _small_body(request)) is None:
            return _error(413, f"A score is at most {_MAX_BODY_BYTES} bytes; send one at a time.")
        score = _parse_score(body)
        waits = list(_ROW_WAITS_SECONDS)
        while True:
            try:
                return _json(to_json(await self._run(lambda: _attach_score(self._store, score))))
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
        f"and /pleat/api/ has GET {known} and POST scores, stop, resume, forget."
    )


def _is_from_another_site(headers: Mapping[str, str]) -> bool:
    """Whether a browser says that another origin's page made the request. No page can forge this header."""
    return headers.get("sec-fetch-site", "same-origin") != "same-origin"


def _parse_subject(body: bytes, options: Sequence[str]) -> tuple[Per, str, dict[str, bool]]:
    """The subject that a request's body names, and its flags. Raises UserError."""
    try:
        fields = jsonio.as_object(jsonio.loads(body))
    except ValueError:
        fields = {}
    flags = {name: fields.pop(name) for name in options if isinstance(fields.get(name), bool)}
    if len(fields) == 1:
        if fields.get("all") is True:
            return "total", "", flags
        for per in SUBJECTS:
            if isinstance(subject := fields.get(per), str) and subject.strip():
                return per, end_user_label(subject) if per == "end_user" else label(subject), flags
    raise UserError(f'Send {{KIND: NAME}}, where KIND is one of {", ".join(SUBJECTS)}; or {{"all": true}}.')


def _stop(store: Store, per: Per, subject: str) -> ApiPage[Stop]:
    store.add_stop(Stop(per, subject, now_ms()))
    return ApiPage(store.stops())


def _resume(store: Store, per: Per, subject: str) -> ApiPage[Stop]:
    store.lift_stops(lifted_by(per, subject, store.stops()))
    return ApiPage(store.stops())


class Score(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a posted score."""

    conversation: str | None = None
    call_id: str | None = None
    score: float | None = None
    success: bool | None = None


def _parse_score(body: bytes) -> Score:
    try:
        score = TypedDecoder(Score).decode(body.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeError) as fault:
        raise UserError(f"{fault}; send {_EXAMPLE}.") from None
    if not (score.conversation or score.call_id):
        raise UserError(f"Name a conversation or a call_id; send {_EXAMPLE}.")
    if score.score is None and score.success is None:
        raise UserError(f"Give a score or a success flag; send {_EXAMPLE}.")
    return score


def _attach_score(store: Store, score: Score) -> ScoreRecord:
    """Store a score, or raise UserError. Names must be whole, so that it never lands on the wrong run."""
    with store.read() as reader:
        if score.call_id:
            call = reader.call(score.call_id)
            if call is None:
                raise NotFound("There is no such call; send the x-pleat-call-id header of its reply.")
            if score.conversation and score.conversation != call.conversation:
                raise UserError(f"That call belongs to {call.conversation!r}; leave the conversation out.")
            conversation, call_id = call.conversation, call.id
        elif found := reader.conversation(score.conversation or ""):
            conversation, call_id = found.name, ""
        else:
            raise NotFound("There is no such conversation; send the x-pleat-conversation header of a reply.")
    record = ScoreRecord(
        at_ms=now_ms(), conversation=conversation, call_id=call_id, score=score.score, success=score.success
    )
    store.write([record])
    return record
