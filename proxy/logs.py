"""Log lines: readable on a terminal, and JSON elsewhere."""

import contextlib
import logging
import re
import sys
from typing import Any, TextIO

import structlog

from proxy import jsonio
from proxy.faults import whereabouts
from proxy.settings import Settings


class _LineWriter:
    """Writes log lines to a stream. A line that cannot be written must not fail the call that it is about."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(line + "\n")
            self._stream.flush()

    debug = info = warning = error = critical = write


class _LibraryHandler(logging.Handler):
    """Logs what aiohttp and asyncio report.

    Only its kind is passed on, since the rest can quote a request.
    """

    def emit(self, record: logging.LogRecord) -> None:
        fault = record.exc_info[1] if record.exc_info else None
        where = whereabouts(fault) if fault else {}
        kind = re.split(r"[\n(<]", str(record.msg), maxsplit=1)[0].strip()  # a callback's arguments follow
        structlog.get_logger().warning(kind, library=record.name, **where)


def configure_logging(settings: Settings, stream: TextIO | None = None) -> None:
    """Send Pleat's and its libraries' log lines to the stream, or else to standard error."""
    stream = stream or sys.stderr
    lines = _LineWriter(stream)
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


def log_errors_only(settings: Settings) -> None:
    """Log nothing but errors, so that a command's output is not lost among the lines of its calls."""
    configure_logging(settings.model_copy(update={"log_level": "error"}))


def _as_json(logger: object, method: str, line: dict[str, object]) -> str:
    return jsonio.dumps(line).decode()
