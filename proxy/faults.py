"""The one place where a fault in Pleat's own work becomes a log line, and the call goes on."""

import traceback

import structlog

log = structlog.get_logger()


class contained:
    """`with contained("recall") as attempt:` logs and swallows any exception, and sets `attempt.failed`."""

    __slots__ = ("_work", "failed")

    def __init__(self, work: str) -> None:
        self._work, self.failed = work, False

    def __enter__(self) -> "contained":
        return self

    def __exit__(self, kind: object, fault: BaseException | None, trace: object) -> bool:
        if fault is not None and isinstance(fault, Exception):
            self.failed = True
            log.error(f"{self._work} failed; the call goes on without it", **whereabouts(fault))
        return self.failed


def whereabouts(fault: BaseException) -> dict[str, object]:
    """Without the exception's text, which can quote the user's messages or key."""
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(fault.__traceback__)]
    return {"fault": type(fault).__name__, "at": frames[-8:]}
