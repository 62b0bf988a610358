"""Records wait in files until the database has them, so that a crash or an outage loses none.

A process appends to one segment at a time, and holds a lock on it. Any process may drain a segment that
nobody holds. Writing a record to the database twice does no harm.
"""

import contextlib
import fcntl
import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import msgspec
import structlog

from proxy import jsonio
from proxy.settings import Settings
from proxy.store.records import Record

_SEGMENT_BYTES = 2**22
_MEMORY_BYTES = 2**26
_MEMORY_BATCH = 500
_DECODER = jsonio.TypedDecoder(Record)
log = structlog.get_logger()


class Journal:
    """The files in which one database's records wait. Safe across threads."""

    def __init__(self, settings: Settings) -> None:
        # One folder for each database, so that no row is drained into the wrong one.
        address = (settings.database or "").partition("?")[0].rpartition("@")[2]
        self._folder = settings.data_dir / "journal"
        if address:
            self._folder = self._folder.with_name(
                f"journal-{hashlib.sha256(address.encode()).hexdigest()[:8]}"
            )
        self._lock = threading.Lock()
        self._segment: int | None = None
        self._segment_bytes = 0
        self._in_memory: deque[bytes] = deque()
        self._memory_bytes = 0
        self.disk_failing = False
        """The latest record could not be written."""

    def append(self, *records: Record) -> None:
        """Add records. When this returns they survive the process, unless the disk refused them."""
        line = b"\n".join([*map(jsonio.dumps_struct, records), b""])
        with self._lock:
            try:
                if self._segment is None:
                    self._segment = self._open_segment()
                if os.write(self._segment, line) < len(line):
                    raise OSError("the disk is full")
                self._segment_bytes += len(line)
                if self._segment_bytes > _SEGMENT_BYTES:
                    self._close_segment()
            except OSError as fault:
                self._close_segment()
                self._hold_in_memory(line, fault)
            else:
                if self.disk_failing:
                    log.info("the journal can be written again")
                self.disk_failing = False

    def seal(self) -> None:
        """Let go of the current segment, so that it can be drained."""
        with self._lock:
            self._close_segment()

    def sync(self) -> None:
        """Make what is waiting survive a power cut too."""
        for path in self._segments()[-2:]:
            with contextlib.suppress(OSError), path.open("rb") as file:
                os.fsync(file.fileno())

    def drain(self, write: Callable[[Sequence[Record]], None]) -> None:
        """Hand over what waits. Whatever `write` raises leaves the rest in place."""
        # These first: they are the ones at risk, and a failing disk must not stand in their way.
        while lines := self._oldest_in_memory():
            write(_decode(b"".join(lines))[0])
            with self._lock:
                self._memory_bytes -= sum(len(self._in_memory.popleft()) for _ in lines)
        for path in self._segments():
            with _claimed(path) as data:
                if data is None:
                    continue
                records, whole = _decode(data)
                write(records)
                if whole:
                    path.unlink(missing_ok=True)
                else:
                    log.error(
                        "a journal file has lines that cannot be read; it was set aside", file=str(path)
                    )
                    path.replace(path.with_suffix(".damaged"))

    def oldest_seconds(self) -> float:
        """For how long the oldest file of any process has waited."""
        begun_ns = (path.name.partition("-")[0] for path in self._segments())
        return next(((time.time_ns() - int(ns)) / 1e9 for ns in begun_ns if ns.isdecimal()), 0)

    def waiting(self) -> list[Record]:
        """The records on disk, those in segments that running processes hold included."""
        found: list[Record] = []
        for path in self._segments():
            with contextlib.suppress(FileNotFoundError):
                found += _decode(path.read_bytes())[0]
        return found

    def _oldest_in_memory(self) -> list[bytes]:
        with self._lock:
            return list(islice(self._in_memory, _MEMORY_BATCH))

    def _segments(self) -> list[Path]:
        return sorted(self._folder.glob("*.jsonl"))

    def _open_segment(self) -> int:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        # It gets its real name only once it is locked, or another process could drain it empty.
        path = self._folder / f"{time.time_ns()}-{os.urandom(4).hex()}.new"
        segment = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            fcntl.flock(segment, fcntl.LOCK_EX)
            path.rename(path.with_suffix(".jsonl"))
        except OSError:
            os.close(segment)
            path.unlink(missing_ok=True)
            raise
        return segment

    def _close_segment(self) -> None:
        if self._segment is not None:
            segment, self._segment, self._segment_bytes = self._segment, None, 0
            with contextlib.suppress(OSError), os.fdopen(segment, "rb") as file:
                if not os.fstat(segment).st_nlink:  # its folder was deleted, so nobody else can read it
                    file.seek(0)
                    lines = [line for line in file if line.endswith(b"\n")]
                    self._in_memory += lines
                    self._memory_bytes += sum(map(len, lines))

    def _hold_in_memory(self, line: bytes, fault: OSError) -> None:
        if self._memory_bytes + len(line) > _MEMORY_BYTES:
            log.error("a record is lost: neither the disk nor the database takes it", cause=str(fault))
            return
        if not self.disk_failing:
            log.error("the journal cannot be written; records wait in memory", cause=str(fault))
        self.disk_failing = True
        self._in_memory.append(line)
        self._memory_bytes += len(line)


@contextlib.contextmanager
def _claimed(path: Path) -> Iterator[bytes | None]:
    """The segment's content, or None if another process holds it or has drained it."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            data = file.read() if path.exists() else None
        except (FileNotFoundError, BlockingIOError):
            data = None
        yield data


def _decode(data: bytes) -> tuple[list[Record], bool]:
    """The records, and whether every line was one. A last line without its end was never acknowledged."""
    records: list[Record] = []
    lines = data.split(b"\n")[:-1]
    for line in lines:
        try:
            records.append(_DECODER.decode(line))
        except ValueError:  # the quick decoder refuses lone surrogates
            with contextlib.suppress(ValueError):
                records.append(msgspec.convert(jsonio.loads(line), Record))
    return records, len(records) == len(lines)
