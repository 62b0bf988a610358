"""Read a request's body, within the limits."""

import asyncio
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import brotli
from aiohttp import web

from proxy.server.refusal import ProxyError, body_too_large, over_limit
from proxy.settings import Settings
from proxy.wire.headers import RETRY_SOON

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_STEP_BYTES = 2**23
_MOST_MEMBERS = 64  # a compressed body can be several streams in a row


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
