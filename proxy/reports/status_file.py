"""The file in which a running server keeps the output of `pleat status` ready.

It gives the command the server's own budgets, and spares it loading the store.
"""

import contextlib
import os
import time
import zlib
from pathlib import Path

import msgspec

from proxy import jsonio
from proxy.settings import Settings
from proxy.textfile import write_privately

REFRESH_SECONDS = 5
_FRESH_MS = 3 * REFRESH_SECONDS * 1000


class StatusOutput(msgspec.Struct):
    """Both forms of the command's output, and the clock that they were written by."""

    line: str
    json: str
    at_ms: int
    utc_offset_seconds: int


def save(settings: Settings, output: StatusOutput) -> None:
    """Keep the output, if the folder allows it."""
    with contextlib.suppress(OSError):
        if settings.data_dir.is_dir():
            write_privately(_path(settings), jsonio.dumps_struct(output))


def discard(settings: Settings) -> None:
    with contextlib.suppress(OSError):
        _path(settings).unlink()


def load(settings: Settings, now_ms: int) -> StatusOutput | None:
    """The saved output, if a server in this time zone is keeping it up."""
    try:
        output = msgspec.convert(jsonio.loads(_path(settings).read_bytes()), StatusOutput)
    except (OSError, ValueError):
        return None
    is_fresh = abs(now_ms - output.at_ms) < _FRESH_MS
    return output if is_fresh and output.utc_offset_seconds == time.localtime().tm_gmtoff else None


def _path(settings: Settings) -> Path:
    """One file for each database, as with the journal."""
    address = (settings.database or "").partition("?")[0].rpartition("@")[2]
    suffix = f"-{zlib.crc32(os.fsencode(address)):08x}" if address else ""
    return settings.data_dir / f"status{suffix}.json"
