"""A request as it arrives: its body within the limits, its caller, its upstream and its labels."""

import asyncio
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import brotli
from aiohttp import web
from msgspec import Struct

from proxy.compaction import CompactMode
from proxy.config import Config
from proxy.ledger.rows import Labels, new_call_id
from proxy.server.access import Caller
from proxy.server.history_keys import end_user_of, project_label
from proxy.server.lanes import Lane
from proxy.server.refusal import ProxyError, body_too_large, over_limit
from proxy.settings import Settings
from proxy.text import label
from proxy.upstream.routing import OPENAI_URL, BadRoute, Route
from proxy.upstream.target import Target, client_target
from proxy.wire import Wire
from proxy.wire import headers as names
from proxy.wire.headers import RETRY_SOON
from proxy.wire.logins import subscription_of
from proxy.wire.vendor import region_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_STEP_BYTES = 2**23
_MOST_MEMBERS = 64  # a compressed body can be several streams in a row

_MODES: dict[str, CompactMode] = {"": "auto", "auto": "auto", "off": "off", "force": "force"}
_SIGNED = (
    "A SigV4 signature cannot pass through Pleat, since it covers the host and the body; "
    "use a Bedrock API key (AWS_BEARER_TOKEN_BEDROCK), or a signing proxy as Pleat's upstream."
)


class Inflight:
    """The request bytes that this process holds."""

    def __init__(self) -> None:
        self.held_bytes = 0


class Body:
    """A request's body. Inside its `with` block, it counts against the bytes in flight."""

    __slots__ = ("_held_bytes", "_inflight", "_settings", "plain", "sent")

    def __init__(self, inflight: Inflight, settings: Settings) -> None:
        self._inflight, self._settings, self._held_bytes = inflight, settings, 0
        self.sent = b""
        self.plain = b""
        """Without its content encoding. Empty where that could not be undone."""

    async def read(self, http: web.Request) -> None:
        limit, content = self._settings.max_body_bytes, http.content
        if (http.content_length or 0) > limit:
            raise body_too_large(limit)
        if content.is_eof():
            self.sent = self._hold(content.read_nowait())
        else:
            self.sent = await self._wait_for(http)
        self.plain = self.sent
        if (encoding := http.headers.get("content-encoding", "identity").lower()) != "identity":
            self.plain = await self._decode(encoding)

    def take(self, frame: bytes, body: bytes) -> None:
        """Hold a WebSocket's frame, which stands for this body."""
        self._hold(frame)
        self.sent = self.plain = body

    def __enter__(self) -> "Body":
        return self

    def __exit__(self, *fault: object) -> None:
        self._inflight.held_bytes -= self._held_bytes
        self._held_bytes = 0

    async def _wait_for(self, http: web.Request) -> bytes:
        chunks, seconds = [], self._settings.client_timeout_seconds
        try:
            async with asyncio.timeout(seconds or None):
                while chunk := await http.content.readany():
                    chunks.append(self._hold(chunk))
        except TimeoutError:
            raise over_limit(408, "client_timeout_seconds", seconds) from None
        return b"".join(chunks)

    async def _decode(self, encoding: str) -> bytes:
        """Decompress in steps that each count at once, so that many bombs together stay within the limits."""
        steps, chunks = _decoded(self.sent, encoding), []
        try:
            while (chunk := await asyncio.to_thread(next, steps, None)) is not None:
                chunks.append(self._hold(chunk, -len(self.sent)))
        except (zlib.error, zstd.ZstdError, brotli.error):
            return b""
        return b"".join(chunks)

    def _hold(self, data: bytes, discount_bytes: int = 0) -> bytes:
        self._held_bytes += len(data)
        self._inflight.held_bytes += len(data)
        if self._held_bytes + discount_bytes > self._settings.max_body_bytes:
            raise body_too_large(self._settings.max_body_bytes)
        if self._inflight.held_bytes > (limit := self._settings.max_inflight_bytes):
            message = f"Pleat is holding its max_inflight_bytes = {limit}. Try again, or raise that setting."
            raise ProxyError(503, "max_inflight_bytes", message, RETRY_SOON)
        return data


def _decoded(data: bytes, encoding: str) -> Iterator[bytes]:
    """The data decompressed, about _STEP_BYTES at a time, however well the data is compressed."""
    if encoding == "br":
        decoder: Any = brotli.Decompressor()
        while chunk := decoder.process(data, output_buffer_limit=_STEP_BYTES):
            yield chunk
            data = b""
    elif encoding in ("gzip", "x-gzip", "deflate", "zstd"):
        for _ in range(_MOST_MEMBERS):
            decoder = (
                zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(zlib.MAX_WBITS | 32)
            )
            while not decoder.eof and (chunk := decoder.decompress(data, _STEP_BYTES)):
                yield chunk
                data = b"" if encoding == "zstd" else decoder.unconsumed_tail
            if not (data := decoder.unused_data):
                return


class Inbound(Struct, frozen=True):
    """What is known of a request before its body is read."""

    http: web.Request
    route: Route
    caller: Caller
    wire: Wire
    """On a route of no known format, the one that errors and usage most likely have."""
    config: Config
    at_ms: int
    started: float
    """By `time.perf_counter`."""
    lane: Lane | None = None
    """Set if the request is a frame. `http` is then its socket's upgrade."""
    end_user: str = ""
    """That of the chain which it continues."""

    @property
    def keeps_whole_stream(self) -> bool:
        # On Codex's socket, only the middle of a stream has the items that the next call goes on from.
        return bool(self.lane) or self.config.settings.transcripts

    @property
    def tag(self) -> str:
        return label(self.http.headers.get("x-pleat-tag") or self.route.tag)


def route_upstream(
    inbound: Inbound, model: str, instance: str, end_users: Iterable[str] = ()
) -> tuple[Target, Labels]:
    """Where a request for this model goes, and its labels as far as its headers and end users go."""
    http, route, model = inbound.http, inbound.route, model or inbound.route.info.model
    target = _target(inbound, model)
    if target.is_signed:
        raise ProxyError(400, "sigv4", _SIGNED, names.NO_RETRY)
    if target.upstream.base_url.startswith("http:"):  # Pleat speaks no TLS, so only this can be a loop
        target.headers["via"] = ", ".join([*target.headers.popall("via", []), f"1.1 {instance}"])
    login = None if target.upstream.key else subscription_of(target.headers)
    traceparent = http.headers.get("traceparent", "")
    return target, Labels(
        id=new_call_id(inbound.at_ms),
        at_ms=inbound.at_ms,
        conversation=label(names.session_name(http.headers)),
        caller=inbound.caller.name,
        tag=inbound.tag,
        upstream=target.upstream.name,
        api=route.wire.name if route.wire else "other",
        request_model=label(model),
        region=region_of(target.url),
        shadow=inbound.config.settings.shadow,
        subscription=login.name if login else "",
        end_user=end_user_of(end_users, http.headers),
        project=project_label(http.headers.get("x-pleat-project", "")),
        trace_id=names.trace_id(traceparent),
        traceparent=traceparent,
    )


def is_preflight(http: web.Request) -> bool:
    """Whether a browser is asking if it may make a call. It sends no key with that question."""
    return (
        http.method == "OPTIONS" and "access-control-request-method" in http.headers and not http.body_exists
    )


def compact_mode(inbound: Inbound) -> CompactMode:
    mode = _MODES.get(inbound.http.headers.get("x-pleat-compact", "").strip().lower())
    if mode is None:
        message = "The header x-pleat-compact must be off or force, or be left out."
        raise ProxyError(400, "x-pleat-compact", message)
    return mode


def _target(inbound: Inbound, model: str) -> Target:
    http, caller = inbound.http, inbound.caller
    try:
        upstream, credential = inbound.config.router.choose(inbound.route, model, http.headers)
    except BadRoute as fault:
        raise ProxyError(404, "unknown_upstream", str(fault)) from None
    if upstream.base_url == OPENAI_URL and not upstream.key and (login := subscription_of(http.headers)):
        upstream = replace(upstream, base_url=login.base_url or upstream.base_url)
    query = http.rel_url.raw_query_string
    if key := caller.client_key:
        query = "&".join(pair for pair in query.split("&") if quote(key, "") not in pair and key not in pair)
    target = client_target(
        upstream, inbound.route, query, http.headers, with_credential=credential, withheld=caller.withheld
    )
    if is_preflight(http):  # anyone may send one, so it must not be lent a key that Pleat holds
        return target.without_credential()
    if not upstream.key:
        _check_credential(inbound, target)
    return target


def _check_credential(inbound: Inbound, target: Target) -> None:
    """Raise ProxyError if one vendor's credential would go to a server that was not set for that vendor."""
    for owner in target.key_owners():
        if not inbound.config.router.is_meant_for(target.upstream, owner):
            message = (
                f"This call has a credential of {owner.name}'s, so Pleat did not send it to "
                f"{target.upstream.base_url}. Set {' or '.join(owner.url_settings)} to the server that is to "
                "have that credential, or give the agent a key for this one. A local server takes any key."
            )
            raise ProxyError(400, "foreign_credential", message, names.NO_RETRY)
