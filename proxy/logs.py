"""Log lines: readable on a terminal, and JSON elsewhere."""

import atexit
import contextlib
import logging
import os
import re
import select
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import structlog

from proxy import jsonio
from proxy.faults import whereabouts
from proxy.settings import Settings

_MOST_WAITING_BYTES = 2**20
_GATHER_SECONDS = 0.02
_PATIENCE_SECONDS = 2


class _LineWriter:
    """Writes log lines to a stream. A line that cannot be written must not fail the call that it is about."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(line + "\n")
            self._stream.flush()

    debug = info = warning = error = critical = write

    def finish(self) -> None:
        """Nothing is left to write."""


class _BackgroundWriter:
    """Writes log lines from a thread, to a stream whose reader may stop: a pipe, a socket or a terminal.

    Lines that find no room to wait in are dropped, and a later line says how many.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._changed = stream, threading.Condition()
        self._waiting: list[bytes] = []
        self._waiting_bytes = self._dropped = 0
        self._idle = True
        threading.Thread(target=self._keep_writing, name="log", daemon=True).start()
        atexit.register(self.finish)

    def write(self, line: str) -> None:
        data = f"{line}\n".encode(self._stream.encoding, "backslashreplace")
        with self._changed:
            if self._waiting_bytes >= _MOST_WAITING_BYTES:
                self._dropped += 1
                return
            self._waiting.append(data)
            self._waiting_bytes += len(data)
            if self._idle:
                self._idle = False
                self._changed.notify_all()

    debug = info = warning = error = critical = write

    def finish(self) -> None:
        """Wait until every line is written, or the reader has taken nothing for a while."""
        atexit.unregister(self.finish)
        with self._changed:
            while not self._idle and self._changed.wait(_PATIENCE_SECONDS):
                pass

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._idle = not self._waiting
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
            time.sleep(_GATHER_SECONDS)  # waking for each line would take the interpreter from the calls
            for piece in _pieces(self._take()):
                with contextlib.suppress(OSError, ValueError):
                    self._send(piece)
                with self._changed:
                    self._changed.notify_all()

    def _take(self) -> list[bytes]:
        with self._changed:
            lines, dropped = self._waiting, self._dropped
            self._waiting, self._waiting_bytes, self._dropped = [], 0, 0
            if dropped:
                structlog.get_logger().error("the log was not read in time", dropped_lines=dropped)
        return lines

    def _send(self, data: bytes) -> None:
        # Not through the stream's buffer: Python needs that one's lock to exit.
        descriptor = self._stream.fileno()
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:  # whoever shares the stream has made it non-blocking
                select.select([], [descriptor], [])


def _pieces(lines: list[bytes]) -> Iterator[bytes]:
    """Whole lines, as many at a time as a pipe takes without mixing in those of another worker."""
    piece = b""
    for line in lines:
        if len(piece) + len(line) > select.PIPE_BUF:
            yield piece
            piece = b""
        piece += line
    yield piece


def _has_reader(stream: TextIO) -> bool:
    """Whether a write can wait for another program, as one to a file or to memory cannot."""
    try:
        return not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except (OSError, ValueError):
        return False


class _LibraryHandler(logging.Handler):
    """Logs what libraries report.

    Only its kind is passed on, since the rest can quote a request.
    """

    def emit(self, record: logging.LogRecord) -> None:
        fault = record.exc_info[1] if record.exc_info else None
        where = whereabouts(fault) if fault else {}
        kind = re.split(r"[\n(<]", str(record.msg), maxsplit=1)[0].strip()  # a callback's arguments follow
        structlog.get_logger().warning(kind, library=record.name, **where)


def configure_logging(settings: Settings, stream: TextIO | None = None) -> Callable[[], None]:
    """Send Pleat's and its libraries' log lines to the stream, or else to standard error.

    Returns a function that waits for the unwritten lines. Python calls it at exit, except in a fork.
    """
    stream = stream or sys.stderr
    lines = _BackgroundWriter(stream) if _has_reader(stream) else _LineWriter(stream)
    processors: list[Any] = [structlog.processors.add_log_level]
    if settings.log_format == "console" or (settings.log_format == "auto" and stream.isatty()):
        plain = structlog.dev.plain_traceback  # the richer kinds print local variables
        renderer = structlog.dev.ConsoleRenderer(
            8, stream.isatty(), sort_keys=False, exception_formatter=plain
        )
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), renderer]
    else:
        processors += [
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            _as_json,
        ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=lambda *names: lines,
    )
    for name in ("aiohttp", "asyncio"):
        library = logging.getLogger(name)
        library.handlers, library.propagate = [_LibraryHandler(logging.WARNING)], False
    logging.lastResort = _LibraryHandler(logging.WARNING)  # Python's own writes straight to standard error
    return lines.finish


def log_errors_only(settings: Settings) -> None:
    """Log nothing but errors, so that a command's output is not lost among the lines of its calls."""
    configure_logging(settings.model_copy(update={"log_level": "error"}))


def _as_json(logger: object, method: str, line: dict[str, object]) -> str:
    return jsonio.dumps(line).decode()
