"""Turn a fault in Pleat's own work into a log line, so that the call goes on."""

import traceback

import structlog

log = structlog.get_logger()


class contained:
    """Logs and swallows any exception of one stage. The code after the block gives the stage's fallback:

    with contained("compaction"):
        return await engine.plan(call)
    return the_original
    """

    __slots__ = ("_stage",)

    def __init__(self, stage: str) -> None:
        self._stage = stage

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, fault: BaseException | None, trace: object) -> bool:
        if fault is None or not isinstance(fault, Exception):
            return False
        log.error(f"{self._stage} failed; the call goes on without it", **whereabouts(fault))
        return True


def whereabouts(fault: BaseException) -> dict[str, object]:
    """An exception's type and frames. Its text is left out, since it can quote the user's messages or key."""
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(fault.__traceback__)]
    return {"fault": type(fault).__name__, "at": frames[-8:]}
