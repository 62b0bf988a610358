"""The one place where a fault in Pleat's own work becomes a log line, and the call goes on."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import structlog

log = structlog.get_logger()


@dataclass
class Attempt:
    failed: bool = False


@contextmanager
def contained(work: str) -> Iterator[Attempt]:
    attempt = Attempt()
    try:
        yield attempt
    except Exception as fault:
        attempt.failed = True
        log.error(f"{work} failed; the call goes on without it", **whereabouts(fault))


def whereabouts(fault: BaseException) -> dict[str, object]:
    """Without the exception's text, which can quote the user's messages or key."""
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(fault.__traceback__)]
    return {"fault": type(fault).__name__, "at": frames[-8:]}
