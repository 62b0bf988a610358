"""Read a provider's response as far as it takes to tell a reply from a refusal."""

import asyncio
import contextlib

from msgspec import Struct

from proxy import jsonio
from proxy.faults import contained
from proxy.upstream.client import TransportError
from proxy.upstream.failures import classify
from proxy.upstream.websocket import UpstreamResponse
from proxy.wire import Wire
from proxy.wire.errors import ProviderError, read_error
from proxy.wire.reply import Reply
from proxy.wire.stream_tap import LargeReplyTap, StreamTap

_OPENING_BYTES = 2**22
_WHOLE_BYTES = 2**20


class Response(Struct, frozen=True):
    """A provider's response, of which the client has seen nothing yet."""

    http: UpstreamResponse
    head: bytes
    """What has been read: all of it, unless it is a stream or very large."""
    error: ProviderError | None = None
    reply: Reply | None = None
    tap: StreamTap | None = None
    """Reads the rest of a stream as it passes."""
    undecided: bool = False
    """The time to peek ran out before the stream had said anything."""

    @property
    def error_class(self) -> str:
        return str(classify(self.http.status, self.error)) if self.error else ""


async def receive(
    wire: Wire,
    http: UpstreamResponse,
    *,
    streamed: bool = False,
    hide_usage: bool = False,
    peek_seconds: float = 0,
    whole_bytes: int = _WHOLE_BYTES,
    whole_stream: bool = False,
) -> Response:
    """Read a plain response up to `whole_bytes`, and a stream for `peek_seconds` up to its first event."""
    framing = None
    with contained("telling a stream from a plain reply"):  # read whole, a stream still arrives
        framing = wire.framing.of_reply(http.headers.get("content-type", ""), asked=streamed)
    try:
        if http.status == 200 and framing:
            tap = StreamTap(wire, framing, hide_usage=hide_usage, whole=whole_stream)
            return await peek(wire, http, tap, peek_seconds) if peek_seconds else Response(http, b"", tap=tap)
        body = await _read_start(http, whole_bytes) if http.status == 200 else await http.read()
        if http.status == 200 and len(body) > whole_bytes:
            tap = LargeReplyTap(wire)
            return Response(http, tapped(tap, body), tap=tap)
    except BaseException:
        http.close()
        raise
    reply, error = _read_whole(wire, http.status, body)
    return Response(http, body, error, reply)


def tapped(tap: StreamTap, chunk: bytes) -> bytes:
    """The bytes to pass on for a chunk. Fallback: the chunk."""
    with contained("reading the stream"):
        return tap.feed(chunk)
    return chunk


def read_stream(tap: StreamTap, *, whole: bool) -> tuple[Reply, ProviderError | None]:
    """What a stream has said so far. Fallback: nothing."""
    with contained("reading the stream"):
        reply = tap.reply(whole=whole)
        return reply, read_error(reply.error) if reply.error else None
    return Reply(), None


def _read_whole(wire: Wire, status: int, body: bytes) -> tuple[Reply, ProviderError | None]:
    with contained("reading the reply"), contextlib.suppress(ValueError):
        if status >= 300:
            return Reply(), read_error(body or b"{}")
        reply = wire.read_reply(jsonio.as_object(jsonio.loads(body)))
        return reply, read_error(reply.error) if reply.error else None
    return Reply(closed=False), ProviderError() if status >= 300 else None


async def _read_start(http: UpstreamResponse, most_bytes: int) -> bytes:
    """The whole body, or else more than `most_bytes` of it."""
    chunks, size_bytes = [], 0
    while size_bytes <= most_bytes and (chunk := await http.content.readany()):
        chunks.append(chunk)
        size_bytes += len(chunk)
    return b"".join(chunks)


async def peek(wire: Wire, http: UpstreamResponse, tap: StreamTap, seconds: float) -> Response:
    """Read on in a stream, up to its first real event."""
    deadline = asyncio.timeout(seconds)
    opening, error, chunks, size_bytes = None, None, [], 0
    # A break in the stream is met again when it is relayed.
    with contained("reading the stream"), contextlib.suppress(*TransportError):
        async with deadline:
            while opening is None and size_bytes < _OPENING_BYTES and (chunk := await http.content.readany()):
                chunks.append(tapped(tap, chunk))
                size_bytes += len(chunk)
                opening = tap.opening()
        if payload := opening and (wire.error_in(opening) or wire.read_events([opening]).error):
            error = read_error(payload)
    return Response(http, b"".join(chunks), error, tap=tap, undecided=deadline.expired())
