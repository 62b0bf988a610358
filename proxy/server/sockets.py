"""Where a server is reached: its port, and what it keeps in the data folder's `servers/` for the commands.

`pleat serve` imports this before it listens, so it must load quickly.
"""

import contextlib
import errno
import fcntl
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from proxy import jsonio
from proxy.errors import UserError
from proxy.settings import Settings

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_FOLDER = "servers"
_LASTING = ".serve.origin"
_SOCKET_PATH_BYTES = 103  # macOS's limit; Linux takes 107


def listen(settings: Settings, count: int = 1) -> list[socket.socket]:
    """Open `count` sockets on the configured port. The kernel shares the connections out among them."""
    if count > 1 and sys.platform != "linux":
        raise UserError("Only Linux shares a port out among workers; leave --workers at 1 on this system.")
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


def is_own_address(url: str, host: str, port: int) -> bool:
    """Whether a call to the URL would reach a server on this machine that listens at that host and port."""
    parts, reached_at = urlsplit(url), _ANY_ADDRESS.get(host, host)
    names = {host, reached_at}
    if reached_at in ("127.0.0.1", "::1"):
        names.add("localhost")
    elif reached_at == "localhost":
        names.add("127.0.0.1")
    return parts.hostname in names and (parts.port or {"http": 80, "https": 443}[parts.scheme]) == port


def check_upstreams_are_elsewhere(settings: Settings, address: tuple[str, int]) -> None:
    """Raise UserError if an upstream is the address that Pleat listens on."""
    host, port = address
    urls = [
        settings.upstream,
        settings.anthropic_upstream,
        settings.gemini_upstream,
        settings.bedrock_upstream,
        settings.vertex_upstream,
        *(upstream.url for upstream in settings.upstreams.values()),
    ]
    for url in filter(None, urls):
        if is_own_address(url, host, port) or is_own_address(url, settings.host, port):
            shown = url.partition("?")[0]  # its query may hold a key
            raise UserError(f"The upstream {shown} is Pleat's own address; set it to the provider's URL.")


def origin_of(sock: socket.socket) -> str:
    """The URL at which a client on this machine reaches the socket."""
    return origin_at(*sock.getsockname()[:2])


def origin_at(host: str, port: int) -> str:
    host = _ANY_ADDRESS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def announcing(data_dir: Path, origin: str, *, is_lasting: bool = True) -> Iterator[None]:
    """Keep the origin in a locked file for `announced_origins`, if the data folder can be written."""
    folder = data_dir / _FOLDER
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            unnamed = _new_path(data_dir)
            _live_origins(folder)  # for its tidying up
            unnamed.touch(0o600)
            file = stack.enter_context(unnamed.open("wb", 0))
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(origin.encode())
            stack.callback(
                _remove, unnamed.rename(unnamed.with_suffix(_LASTING if is_lasting else ".origin"))
            )
        yield


def announced_origins(data_dir: Path, *, only_lasting: bool = False) -> list[str]:
    """Where the folder's servers listen, oldest first. A `pleat run` does not last. Raises UserError."""
    with _explained(data_dir / _FOLDER):
        found = _live_origins(data_dir / _FOLDER, _LASTING if only_lasting else "")
    return list(dict.fromkeys(found))  # workers share one


def _live_origins(folder: Path, ending: str = "") -> list[str]:
    """The origins whose servers still hold their locks. The files of the others are deleted."""
    origins = []
    for path in _files(folder, ".origin"):
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                origins += [file.read()] if path.name.endswith(ending) else []
    return origins


@dataclass(frozen=True)
class ReloadResult:
    """What a reload did on one server. It names settings, and never holds their values."""

    origin: str
    applied: list[str] = field(default_factory=list)
    need_restart: list[str] = field(default_factory=list)
    error: str = ""
    """Why it failed. Empty if it worked."""
    overridden: dict[str, str] = field(default_factory=dict)
    """For each setting whose value in a file does not apply, the flag or variable that wins."""


class ReloadRequests:
    """A server's requests to reload: SIGHUP, and each connection to its Unix socket, which gets the result.

    A socket needs no process id, which means nothing in another container, and no token, which may be
    the setting that has changed. Where the data folder cannot hold one, only the signal works.
    """

    def __init__(self, data_dir: Path) -> None:
        self._stack = stack = contextlib.ExitStack()
        self._hangups, self._hang_up = map(stack.enter_context, socket.socketpair())
        for end in (self._hangups, self._hang_up):
            end.setblocking(False)
        self._listener: socket.socket | None = None
        stack.callback(signal.signal, signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, self._on_hangup)
        with contextlib.suppress(OSError):
            listener, unnamed = stack.enter_context(socket.socket(socket.AF_UNIX)), _new_path(data_dir)
            with _socket_address(unnamed) as address:
                listener.bind(address)
            unnamed.chmod(0o600)
            listener.listen()
            listener.setblocking(False)
            stack.callback(_remove, unnamed.rename(unnamed.with_suffix(".sock")))
            self._listener = listener

    @property
    def descriptors(self) -> list[int]:
        """One of these is readable while a request waits."""
        return [sock.fileno() for sock in (self._hangups, self._listener) if sock]

    def take(self) -> list[socket.socket]:
        """Take all the requests that wait. Returns the connections of the commands among them."""
        connections = []
        with contextlib.suppress(BlockingIOError):
            self._hangups.recv(4096)
        with contextlib.suppress(OSError):
            while self._listener:
                connections.append(self._listener.accept()[0])
        return connections

    def close(self) -> None:
        self._stack.close()

    def _on_hangup(self, number: int, frame: object) -> None:
        with contextlib.suppress(BlockingIOError):  # enough of them wait already
            self._hang_up.send(b"\0")


def answer_reload(connections: list[socket.socket], result: ReloadResult) -> None:
    for connection in connections:
        with connection, contextlib.suppress(OSError):  # the command may have given up
            connection.sendall(jsonio.dumps(asdict(result)) + b"\n")


def ask_to_reload(data_dir: Path, wait_seconds: float) -> list[ReloadResult | None]:
    """Have each server of the folder reload. None stands for one that did not answer. Raises UserError."""
    results: list[ReloadResult | None] = []
    with _explained(data_dir / _FOLDER):
        for path in _files(data_dir / _FOLDER, ".sock"):
            with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rb") as answer:
                sock.settimeout(wait_seconds)
                try:
                    with _socket_address(path) as address:
                        sock.connect(address)
                    results.append(ReloadResult(**jsonio.loads(answer.readline())))
                except (ConnectionRefusedError, FileNotFoundError):  # its server has ended
                    _remove(path)
                except (TimeoutError, ConnectionError, ValueError):
                    results.append(None)
    return results


@contextlib.contextmanager
def _socket_address(path: Path) -> Iterator[str]:
    """The path, or if that is too long for a socket, one that leads there through a temporary link."""
    if len(bytes(path)) <= _SOCKET_PATH_BYTES:
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, _FOLDER)
        link.symlink_to(path.parent.absolute())
        yield str(link / path.name)


def _new_path(data_dir: Path) -> Path:
    """A path in `servers/`.

    The file gets its suffix once it is ready, or it could pass for a dead server's.
    """
    data_dir.mkdir(0o700, parents=True, exist_ok=True)
    (data_dir / _FOLDER).mkdir(0o700, exist_ok=True)
    return data_dir / _FOLDER / f"{time.time_ns():x}{os.urandom(4).hex()}"


def _files(folder: Path, suffix: str) -> list[Path]:
    """Oldest first. Unlike `glob`, this raises for a folder that may not be read."""
    return sorted(path for path in folder.iterdir() if path.suffix == suffix) if folder.exists() else []


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as fault:
        raise UserError(f"Cannot use {folder}: {fault.strerror}; run this as the server's user.") from None
