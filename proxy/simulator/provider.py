"""The simulated provider's server."""

import asyncio
import contextlib
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Self

from aiohttp import web

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.simulator import chat, clouds, gemini, messages, responses, scripts
from proxy.simulator.backends import Backend, Limits, cache_lifetime_seconds, with_settings
from proxy.simulator.billing import Prefixes, PromptCache, SimulatedUsage, Tariff, rough_count
from proxy.simulator.exchange import (
    Api,
    Event,
    Prompt,
    PromptBlock,
    Received,
    ScriptedReply,
    ServedRoute,
    digest_of,
    input_ends,
)
from proxy.simulator.stored import Kept, NotFound, StoredResponses

Script = Callable[[Received], ScriptedReply | Awaitable[ScriptedReply]]
Intercept = Callable[[web.Request, Received], Awaitable[web.StreamResponse | None]]

_FORMATS = {"chat": chat, "responses": responses, "messages": messages, "gemini": gemini}
_ROUTES = {
    "/chat/completions": ServedRoute("chat"),
    "/responses": ServedRoute("responses"),
    "/responses/compact": ServedRoute("responses"),
    "/responses/input_tokens": ServedRoute("responses", counts_only=True),
    "/v1/messages": ServedRoute("messages"),
    "/v1/messages/count_tokens": ServedRoute("messages", counts_only=True),
}


@dataclass(frozen=True, slots=True)
class RenderedReply:
    """An answer that is ready to be written: one chunk of JSON, or a chunk for each event."""

    status: int
    content_type: str
    chunks: list[bytes]


@dataclass(kw_only=True)
class Simulator:
    """A model provider on a loopback port.

    Use it with `async with`. Options other than `count` may be changed while it runs.
    """

    script: Script = scripts.short_text
    """Writes the reply to a client's call."""
    summary_script: Script = scripts.stand_in_summary
    """Writes the reply to a call that has an `x-pleat-purpose`."""
    intercept: Intercept | None = None
    """Sees every request first. It may wait, answer in the simulator's place, or return None."""
    revise_usage: Callable[[Received, SimulatedUsage], SimulatedUsage] | None = None
    """Has the last word on what a request used, before it is billed and reported."""
    window_tokens: int | None = None
    limits: Limits = field(default_factory=Limits)
    overflow_in_stream: bool = False
    """Report a streamed Responses call's overflow inside a 200."""
    strict: bool = True
    """Refuse what the real provider would refuse."""
    strict_template: bool = False
    """On Chat, also demand one leading system message and alternating roles."""
    backend: Backend = field(default_factory=Backend)
    hides_thinking: bool = False
    """On Messages and Gemini, send thinking only inside its signature, as current models do."""
    one_slot: bool = False
    """Write one reply at a time, as a small local server does. A client that hangs up frees the slot."""
    cuts_replies: bool = True
    """Stop a reply at the request's reply limit."""
    keys: Collection[str] | None = None
    """The credentials that are accepted. None accepts any."""
    count: Callable[[str], int] = rough_count
    count_factor: float = 1.0
    prices: Tariff | None = None
    cache_seconds: float | None = None
    """None: nothing expires. Else the lifetime of OpenAI's cache; Anthropic's markers set their own."""
    bills_cache_writes: bool = False
    """On Chat and Responses, report new input as cache writes, as GPT-5.6 and later do."""
    clock: Callable[[], float] = time.time
    keeps_responses: bool = False
    """On Responses, resolve ids as OpenAI does, and take a WebSocket. Otherwise any id stands for nothing."""
    recording: bool = True
    port: int = 0

    received: list[Received] = field(default_factory=list, init=False, repr=False)
    billed_usd: Decimal = field(default=Decimal(0), init=False)
    requests_seen: int = field(default=0, init=False)
    stored: StoredResponses = field(default_factory=StoredResponses, init=False, repr=False)
    _cache: PromptCache = field(default_factory=PromptCache, init=False, repr=False)
    _slot: asyncio.Lock = field(default_factory=asyncio.Lock, init=False, repr=False)
    _counts: dict[bytes, int] = field(default_factory=dict, init=False, repr=False)

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @property
    def origin(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def url(self) -> str:
        return f"{self.origin}/v1"

    @property
    def calls(self) -> list[Received]:
        """The clients' requests for a reply, refused ones included."""
        return [r for r in self.received if r.api and not r.counts_only and not r.purpose]

    @property
    def summaries(self) -> list[Received]:
        return [r for r in self.received if r.purpose == "summary"]

    def measure(self, api: Api, body: JsonObject) -> tuple[Prompt, int]:
        """The prompt that a body would be read as, and its tokens."""
        prompt = self._prompt(ServedRoute(api), body, {})
        return prompt, self._prompt_tokens(prompt)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if self.keeps_responses and request.path.endswith("/responses") and "upgrade" in request.headers:
            return await self._serve_socket(request)
        received = self._read(request, await request.read())
        if self.intercept and (injected := await self.intercept(request, received)) is not None:
            received.status = injected.status
            return injected
        if shown := self.stored.shown(received, request.query):
            return web.Response(body=jsonio.dumps(shown), content_type="application/json")
        async with self._slot if self.one_slot else contextlib.nullcontext():
            rendered = await self.render(received)
        headers = {"content-type": rendered.content_type, "x-request-id": f"req_{received.number}"}
        if received.api == "messages":
            headers["request-id"] = headers["x-request-id"]
        if rendered.content_type in ("application/json", "text/html") and len(rendered.chunks) == 1:
            return web.Response(status=rendered.status, headers=headers, body=rendered.chunks[0])
        response = web.StreamResponse(headers=headers)
        try:
            await response.prepare(request)
            for chunk in rendered.chunks:
                await response.write(chunk)
        except ConnectionError:
            pass  # Clients leave once they have the last event that they care about.
        return response

    async def _serve_socket(self, request: web.Request) -> web.StreamResponse:
        """Answer one frame at a time. A socket also remembers its latest response, until a call fails."""
        socket, latest = web.WebSocketResponse(max_msg_size=0), dict[str, Kept]()
        socket.headers["x-codex-turn-state"] = "turn-state"
        await socket.prepare(request)
        async for message in socket:
            received = self._read(request, message.data.encode(), latest)
            if received.body.get("type") != "response.create":
                continue
            rendered, lane = await self.render(received), received.body.get("stream_id")
            frames = [jsonio.loads(chunk.split(b"data: ", 1)[-1]) for chunk in rendered.chunks]
            latest = {}
            if rendered.status != 200:
                frames = [{"type": "error", "status": rendered.status} | frames[0]]
            elif not (response := frames[-1]["response"])["error"]:
                latest = {response["id"]: Kept(received.body["input"], response)}
            with contextlib.suppress(ConnectionError):
                for frame in frames:
                    await socket.send_str(
                        jsonio.dumps(frame | ({"stream_id": lane} if lane else {})).decode()
                    )
        return socket

    def _read(
        self, request: web.Request, raw: bytes, on_socket: Mapping[str, Kept] | None = None
    ) -> Received:
        route = _route(request.path) if request.method == "POST" or on_socket is not None else None
        try:
            body = jsonio.as_object(jsonio.loads_exact(raw))
        except ValueError:
            body = {}
        self.requests_seen += 1
        received = Received(
            number=self.requests_seen,
            method=request.method,
            path=request.path,
            query=request.query_string,
            headers=request.headers,
            raw=raw,
            body=body if on_socket is None else body | {"stream": True},
            route=route,
            prompt=Prompt(),
            tokens=0,
        )
        if self.keeps_responses and received.api == "responses":
            try:
                received.body = self.stored.whole(received.body, received.credential, on_socket or {})
                received.prompt = responses.read(received.body, request.headers, is_whole=True)
            except NotFound as missing:
                (received.not_found,) = missing.args
        elif route:
            received.prompt = self._prompt(route, body, request.headers)
        received.tokens = self._prompt_tokens(received.prompt)
        received.prompt.faults += self.backend.faults(received)
        if self.recording:
            self.received.append(received)
        return received

    def _prompt(self, route: ServedRoute, body: JsonObject, headers: Mapping[str, str]) -> Prompt:
        if route.api == "gemini":
            return gemini.read(body, route)
        prompt: Prompt = (
            clouds.read(body, headers, route) if route.cloud else _FORMATS[route.api].read(body, headers)
        )
        if route.api == "chat" and self.strict_template:
            prompt.faults += chat.template_faults(body)
        if route.api == "messages" and not route.counts_only and prompt.reply_limit_tokens is None:
            prompt.faults.append("max_tokens: Field required.")
        return prompt

    async def render(self, received: Received) -> RenderedReply:
        """Answer and bill a request. An `intercept` can call this and then mistreat the chunks."""
        if received.api is None:
            return _refusal(received, 404, chat.error(f"Unknown URL: {received.method} {received.path}."))
        wire = clouds if received.cloud == "bedrock" else _FORMATS[received.api]
        if self.keys is not None and received.credential not in self.keys:
            return _refusal(received, 401, wire.error("Incorrect API key provided.", "invalid_api_key"))
        if too_large := self.limits.refusal(received, wire.error):
            received.status, received.error = too_large.status, too_large.message
            return RenderedReply(too_large.status, too_large.content_type, [too_large.body])
        if not received.model:
            return _refusal(received, 400, wire.error("The body must be a JSON object that names a model."))
        if received.not_found:
            return _refusal(received, 400, received.not_found)
        if self.strict and received.prompt.faults:
            return _refusal(received, 400, wire.error(received.prompt.faults[0]))
        received.status = 200
        if received.counts_only:
            return _json(200, wire.token_count(received.tokens))
        window_tokens = self.limits.window_tokens(received, self.window_tokens)
        if window_tokens is not None and received.tokens > window_tokens:
            refusal = _refusal(received, 400, wire.overflow(received.tokens, window_tokens))
            if self.overflow_in_stream and received.api == "responses" and received.streamed:
                received.status = 200
                return _stream(responses.overflow_events(received))
            return refusal
        if self.keeps_responses and received.api == "responses":
            is_warm_up = received.body.get("generate") is False
            whole = (
                responses.warmed_up(received)
                if is_warm_up
                else responses.respond(received, *await self._generate(received))
            )
            whole = self.stored.keep(received, whole)
            return _stream(responses.events_of(received, whole)) if received.streamed else _json(200, whole)
        reply, usage = await self._generate(received)
        if received.streamed:
            return _stream_for(received, _FORMATS[received.api].events(received, reply, usage))
        return _json(200, _FORMATS[received.api].respond(received, reply, usage))

    async def _generate(self, received: Received) -> tuple[ScriptedReply, SimulatedUsage]:
        usage = self._input_usage(received)
        written = (self.summary_script if received.purpose else self.script)(received)
        reply = await written if inspect.isawaitable(written) else written
        hidden = received.prompt.hidden_tools.difference(reply.found_tools)
        if missing := [call.name for call in reply.calls if call.name in hidden]:
            reply = ScriptedReply(f"I have no tool named {missing[0]}.")
        if received.prompt.must_think and not reply.thinking:
            reply = replace(reply, thinking=f"Considering request {received.number}.")
        if received.asks_for_compaction:
            reply = ScriptedReply(f"By request {received.number}: {reply.text}", compacts=True)
        reply = replace(reply, hides_thinking=self.hides_thinking)
        said = [reply.thinking, reply.text, *(f"{call.name} {call.arguments}" for call in reply.calls)]
        tokens, limit = max(1, sum(map(self._tokens, said))), received.prompt.reply_limit_tokens
        if self.cuts_replies and limit is not None and tokens > limit:
            reply, tokens = (
                ScriptedReply(reply.text[: len(reply.text) * limit // tokens], cut_short=True),
                limit,
            )
        usage = replace(usage, output_tokens=tokens, reasoning_tokens=self._tokens(reply.thinking))
        usage = self.revise_usage(received, usage) if self.revise_usage else usage
        received.reply, received.usage = reply, usage
        if self.prices:
            received.cost_usd = self.prices.cost_usd(usage)
            self.billed_usd += received.cost_usd
        return reply, usage

    def _input_usage(self, received: Received) -> SimulatedUsage:
        blocks = received.prompt.blocks
        digests = [block.digest() for block in blocks]
        owner = digest_of(f"{received.credential}\0{received.model}")
        tokens = list(map(self._block_tokens, blocks, digests))
        prefixes = Prefixes.of(owner, with_settings(received, digests), tokens)
        if received.api == "messages" or (received.api == "chat" and self.backend.caches_by_markers):
            lifetimes = [block.marker_seconds for block in blocks]
            return self._cache.by_markers(prefixes, lifetimes, self.clock(), self.cache_seconds is not None)
        lifetime_seconds = math.inf if self.cache_seconds is None else self.cache_seconds
        lifetime_seconds = cache_lifetime_seconds(received, lifetime_seconds)
        marked = [at for at, block in enumerate(blocks) if block.marker_seconds]
        if jsonio.as_object(received.body.get("prompt_cache_options")).get("mode") == "explicit":
            return self._cache.by_breakpoints(prefixes, marked, self.clock(), lifetime_seconds)
        if not self.bills_cache_writes:
            return self._cache.automatic(prefixes, self.clock(), lifetime_seconds)
        return self._cache.by_entries(prefixes, input_ends(blocks), marked, self.clock(), lifetime_seconds)

    def _prompt_tokens(self, prompt: Prompt) -> int:
        return sum(self._block_tokens(block, block.digest()) for block in prompt.blocks)

    def _block_tokens(self, block: PromptBlock, digest: bytes) -> int:
        if block.expired:
            return 0
        if digest not in self._counts:
            self._counts[digest] = self.count(block.text)
        return math.ceil((self._counts[digest] + block.fixed_tokens) * self.count_factor)

    def _tokens(self, text: str) -> int:
        return math.ceil(self.count(text) * self.count_factor) if text else 0


def _route(path: str) -> ServedRoute | None:
    fixed = next((route for ending, route in _ROUTES.items() if path.endswith(ending)), None)
    return fixed or gemini.route(path) or clouds.route(path)


def _refusal(received: Received, status: int, error: JsonObject) -> RenderedReply:
    received.status, received.error = status, error.get("error", error)["message"]
    return _json(status, error)


def _json(status: int, value: JsonObject) -> RenderedReply:
    return RenderedReply(status, "application/json", [jsonio.dumps(value)])


def _stream_for(received: Received, events: Iterable[Event]) -> RenderedReply:
    if received.cloud == "bedrock":
        return RenderedReply(200, clouds.EVENT_STREAM, [clouds.chunk_frame(data) for _, data in events])
    if received.api == "gemini":
        return RenderedReply(200, *gemini.framed([data for _, data in events], received.query))
    return _stream(events)


def _stream(events: Iterable[Event]) -> RenderedReply:
    chunks = []
    for name, data in events:
        payload = data.encode() if isinstance(data, str) else jsonio.dumps(data)
        chunks.append((f"event: {name}\n".encode() if name else b"") + b"data: " + payload + b"\n\n")
    return RenderedReply(200, "text/event-stream", chunks)
