"""The HTTP client that every upstream call goes through."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
import truststore
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.upstream.routing import is_loopback
from proxy.upstream.target import Target
from proxy.upstream.websocket import HandshakeRefused, UpstreamSocket

TransportError = (aiohttp.ClientError, OSError, TimeoutError)
_HANDSHAKE: ContextVar[aiohttp.ClientResponse] = ContextVar("handshake")
_REPLY_HEADER_BYTES = 2**16
_IDLE_SECONDS = 15
"""Middleboxes drop idle connections without a word, some after 30 seconds. No older one is used again."""


class SocksProxy(aiohttp.ClientError):
    """The environment names a kind of proxy that the client cannot use."""

    ADVICE = (
        "the environment names a SOCKS proxy, and Pleat speaks only to HTTP proxies; "
        "set HTTPS_PROXY to one, or put the host in NO_PROXY"
    )


class NotifyingBody(aiohttp.Payload):
    """A body that says when it has been written, so that Pleat can work while the provider does."""

    def __init__(self, data: bytes, on_written: Callable[[], object]) -> None:
        super().__init__(data, content_type="application/octet-stream")
        self.data, self.on_written = data, on_written

    @property
    def size(self) -> int:
        return len(self.data)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.data.decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        await writer.write(self.data)
        # Not at once: calls that are ready together are written together, which wakes the kernel less.
        asyncio.get_running_loop().call_soon(self.on_written)


class UpstreamClient:
    """An HTTP client that adds no header, keeps no cookie, follows no redirect and never queues."""

    def __init__(self, settings: Settings) -> None:
        self._proxies, self._idle_seconds = getproxies_environment(), settings.idle_timeout_seconds or None
        self._locate = lru_cache(maxsize=256)(self._url_and_proxy)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=_trust(settings), socket_factory=_probing_socket
            ),
            timeout=aiohttp.ClientTimeout(
                connect=settings.connect_timeout_seconds or None,
                sock_read=self._idle_seconds,
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            max_field_size=_REPLY_HEADER_BYTES,
            max_line_size=_REPLY_HEADER_BYTES,
            middlewares=[_only_switching],
        )

    async def send(
        self, target: Target, body: Any, *, method: str = "POST", decode: bool = True
    ) -> aiohttp.ClientResponse:
        """Send a request, and return at its headers. With `decode`, the content encoding is undone."""
        url, proxy = self._locate(target.url)
        return await self.session.request(
            method,
            url,
            data=body,
            headers=target.headers,
            proxy=proxy,
            allow_redirects=False,
            auto_decompress=decode,
            middlewares=(),
        )

    async def open_socket(self, target: Target) -> UpstreamSocket:
        """Open a WebSocket. Raises HandshakeRefused for any other answer, a redirect included."""
        url, proxy = self._locate(target.url)
        socket = await self.session.ws_connect(url, headers=target.headers, proxy=proxy, max_msg_size=0)
        return UpstreamSocket(socket, _HANDSHAKE.get(), self._idle_seconds)

    def proxy_for(self, url: URL) -> str | None:
        """The proxy that the environment names. aiohttp's `trust_env` costs a thread, and reads ~/.netrc.

        Raises SocksProxy, since going round a proxy unasked could send the call where the user forbade it.
        """
        proxy: str | None = self._proxies.get(url.scheme) or self._proxies.get("all")
        if url.scheme == "http" and is_loopback(url.host):
            return None  # a proxy cannot reach this machine's loopback, and would see the key in the clear
        if not proxy or proxy_bypass_environment(f"{url.host}:{url.port}", self._proxies):
            return None
        if proxy.lower().startswith("socks") and "://" in proxy:
            raise SocksProxy
        return proxy if "://" in proxy else f"http://{proxy}"

    def _url_and_proxy(self, address: str) -> tuple[URL, str | None]:
        url = URL(address, encoded=True)
        return url, self.proxy_for(url)

    async def close(self) -> None:
        await self.session.close()


async def _only_switching(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Keep the answer to an upgrade. By itself aiohttp shows neither its headers nor a refusal's body."""
    response = await handler(request)
    if "upgrade" in request.headers:
        if response.status != 101:
            raise HandshakeRefused(response, await response.read())
        _HANDSHAKE.set(response)
    return response


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A socket with TCP keepalive, which keeps it open while a model thinks, and shows if it is dead."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # macOS has the second for the first
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _IDLE_SECONDS)
    return sock


def _trust(settings: Settings) -> ssl.SSLContext:
    """The system's trust store, which on macOS is the Keychain, and any `ca_bundle`."""
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if settings.ca_bundle:
        try:
            context.load_verify_locations(settings.ca_bundle)
        except OSError:
            raise UserError(
                f"ca_bundle: {settings.ca_bundle} is not a readable PEM file; check the path."
            ) from None
    return context
