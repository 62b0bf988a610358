"""How commands reach the servers of a data folder, and hear back: through files in `servers/`.

Each server holds a lock on `ID.lock`. A command leaves `ID.NONCE.ask`, and the server answers in
`ID.NONCE.answer`. Unlike a signal this carries a reply and needs no process id, which means nothing in
another container. Unlike a route it needs no token, which may be the setting that has changed.

Each process that serves also holds a lock on `ID.origin`, which tells `pleat dashboard` where it listens.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from proxy import jsonio
from proxy.errors import UserError
from proxy.textfile import write_privately

_FOLDER = "servers"
_LOOK_EVERY_SECONDS = 0.05


@dataclass(frozen=True)
class Outcome:
    """What a reload did on one server. It names settings, and never holds their values."""

    origin: str
    applied: list[str] = field(default_factory=list)
    need_restart: list[str] = field(default_factory=list)
    error: str = ""
    """Why it failed. Empty if it worked."""


class Mailbox:
    """A server's end. Where the folder cannot be written, it gets no mail."""

    def __init__(self, data_dir: Path) -> None:
        self._folder, self._id = data_dir / _FOLDER, os.urandom(6).hex()
        self._lock_path = self._folder / f"{self._id}.lock"
        self._lock: int | None = None
        with contextlib.suppress(OSError):
            data_dir.mkdir(0o700, parents=True, exist_ok=True)
            self._sign_in()

    def requests(self) -> list[Path]:
        """Those that wait for an answer."""
        with contextlib.suppress(OSError):
            if not self._lock_path.exists():  # the data folder was deleted, and may be back
                self._sign_in()
            return list(self._folder.glob(f"{self._id}.*.ask"))
        return []

    def answer(self, requests: list[Path], outcome: Outcome) -> None:
        for request in requests:
            with contextlib.suppress(OSError):
                request.unlink()  # fails if the command has given up
                write_privately(request.with_suffix(".answer"), jsonio.dumps(asdict(outcome)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._lock_path.unlink()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _sign_in(self) -> None:
        self.close()
        self._lock = _hold(self._lock_path)


@contextlib.contextmanager
def announcing(data_dir: Path, origin: str) -> Iterator[None]:
    """Let `announced_origins` find this process, if the folder can be written."""
    path = data_dir / _FOLDER / f"{time.time_ns():x}{os.urandom(4).hex()}.origin"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, _hold(path, origin))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def announced_origins(data_dir: Path) -> list[str]:
    """Where the folder's running servers listen, oldest first. Raises UserError."""
    folder, origins = data_dir / _FOLDER, []
    try:
        for server in _running(folder, ".origin"):
            with contextlib.suppress(FileNotFoundError):
                origins.append((folder / f"{server}.origin").read_text())
    except OSError as fault:
        raise _unusable(folder, fault) from None
    return list(dict.fromkeys(origins))  # workers share one


def ask_to_reload(data_dir: Path, wait_seconds: float) -> list[Outcome | None]:
    """Have each server of the folder reload. None stands for one that did not answer. Raises UserError."""
    folder, deadline = data_dir / _FOLDER, time.monotonic() + wait_seconds
    try:
        requests = [folder / f"{server}.{os.urandom(6).hex()}.ask" for server in _running(folder, ".lock")]
        try:
            for request in requests:
                request.touch(0o600)
            return [_answer_to(request, deadline) for request in requests]
        finally:
            for request in requests:
                request.unlink(missing_ok=True)
                request.with_suffix(".answer").unlink(missing_ok=True)
    except OSError as fault:
        raise _unusable(folder, fault) from None


def _unusable(folder: Path, fault: OSError) -> UserError:
    return UserError(f"Cannot use {folder}: {fault.strerror}; run this as the server's user.")


def _answer_to(request: Path, deadline: float) -> Outcome | None:
    answer = request.with_suffix(".answer")
    while not answer.exists():
        if time.monotonic() > deadline:
            return None
        time.sleep(_LOOK_EVERY_SECONDS)
    return Outcome(**jsonio.loads(answer.read_bytes()))


def _hold(path: Path, text: str = "") -> int:
    """Make a file that stays locked until the returned descriptor is closed."""
    path.parent.mkdir(0o700, exist_ok=True)
    _running(path.parent, path.suffix)  # for its tidying up
    # Locked before it gets its name, so that nobody takes it for a dead server's.
    unnamed = path.with_suffix(".new")
    with open(unnamed, "wb", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(text.encode())
        unnamed.rename(path)
        return os.dup(file.fileno())


def _running(folder: Path, suffix: str) -> list[str]:
    """The ids of the servers that hold their locks. The files of the others are deleted."""
    running = []
    for path in sorted(folder.iterdir()) if folder.exists() else ():
        if path.suffix == suffix:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()
                except BlockingIOError:
                    running.append(path.stem)
    return running
