"""The listening sockets."""

import errno
import socket
from urllib.parse import urlsplit

from proxy.errors import UserError
from proxy.settings import Settings

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(settings: Settings, count: int = 1) -> list[socket.socket]:
    """Open `count` sockets on the configured port. The kernel shares the connections out among them."""
    host = settings.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        first = socket.create_server((host, settings.port), family=family, backlog=socket.SOMAXCONN)
    except OSError as fault:
        if fault.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {settings.port} is in use; stop what holds it, or choose another with --port."
            ) from None
        raise UserError(
            f"Cannot listen on {host}:{settings.port}: {fault.strerror}; check --host and --port."
        ) from None
    address = first.getsockname()[:2]
    try:
        check_upstreams_are_elsewhere(settings, address)
    except UserError:
        first.close()
        raise
    if count == 1:
        return [first]
    first.close()
    return [
        socket.create_server(address, family=family, backlog=socket.SOMAXCONN, reuse_port=True)
        for _ in range(count)
    ]


def check_upstreams_are_elsewhere(settings: Settings, address: tuple[str, int]) -> None:
    """Raise UserError if an upstream is the address that Pleat listens on."""
    for url in (
        settings.upstream,
        settings.anthropic_upstream,
        settings.gemini_upstream,
        settings.bedrock_upstream,
        settings.vertex_upstream,
        *(u.url for u in settings.upstreams.values()),
    ):
        parts = urlsplit(url or "")
        hosts = {
            _ANY_ADDRESS.get(address[0], address[0]),
            settings.host,
            *(["localhost"] if address[0] in ("127.0.0.1", *_ANY_ADDRESS) else []),
        }
        if parts.port == address[1] and parts.hostname in hosts:
            shown = f"{parts.scheme}://{parts.hostname}:{parts.port}{parts.path}"  # its query may hold a key
            raise UserError(f"The upstream {shown} is Pleat's own address; set it to the provider's URL.")


def origin_of(sock: socket.socket) -> str:
    """The URL at which a client on this machine reaches the socket."""
    return origin_at(*sock.getsockname()[:2])


def origin_at(host: str, port: int) -> str:
    host = _ANY_ADDRESS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
