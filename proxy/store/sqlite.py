"""SQLite in WAL mode.

Python's driver gives up the GIL for every row and every column, and beside a busy event loop each time
costs a wait. So many rows go in as one statement, and come out as one value.
"""

import os
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from proxy import jsonio
from proxy.errors import UserError
from proxy.store.database import Database, Lock, Pool, Row, Session, StoreUnavailable, Values, marks

SQLITE_FILE = "pleat.db"
_READ_WAIT_SECONDS = 2.0
_OPEN_WAIT_SECONDS = 10.0
_ROWS_PER_INSERT = (256, 64, 16, 4, 1)  # few sizes, so that each statement is compiled once
_REWRITE_BELOW_BYTES = 32 * 2**20
_CREATING = threading.Lock()
_PRAGMAS = ("synchronous = NORMAL", "secure_delete = ON", "temp_store = MEMORY", "cache_size = -2048")


class SqliteSession(Session):
    """A connection to SQLite."""

    def __init__(self, uri: str, wait_seconds: float, generation: int) -> None:
        self.connection = sqlite3.connect(
            uri, uri=True, timeout=wait_seconds, isolation_level=None, check_same_thread=False
        )
        self._wait_seconds, self.generation = wait_seconds, generation
        try:
            for pragma in (*_PRAGMAS, f"journal_size_limit = {16 * 2**20}"):
                self.rows(f"PRAGMA {pragma}")
        except sqlite3.Error:
            self.close()
            raise

    def run(self, sql: str, values: Values = ()) -> int:
        return self.connection.execute(sql, values).rowcount

    def rows(self, sql: str, values: Values = ()) -> list[Row]:
        return self.connection.execute(sql, values).fetchall()

    def select(self, columns: str, source: str, values: Values = ()) -> list[Row]:
        packed = self.value(f"SELECT json_group_array(json_array({columns})) FROM {source}", values)
        found: list[Row] = jsonio.loads(packed)
        return found

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row], on_conflict: str = "") -> None:
        start, done = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ", 0
        for size in _ROWS_PER_INSERT:
            while len(rows) - done >= size:
                sql = start + ", ".join([f"({marks(len(columns))})"] * size) + f" {on_conflict}"
                self.run(sql, list(chain.from_iterable(rows[done : done + size])))
                done += size

    def has_table(self, name: str) -> bool:
        return bool(self.value("SELECT 1 FROM sqlite_master WHERE name = ?", [name]))

    def wait_at_most(self, seconds: float) -> None:
        if seconds != self._wait_seconds:
            self.rows(f"PRAGMA busy_timeout = {int(seconds * 1000)}")
            self._wait_seconds = seconds

    def close(self) -> None:
        self.connection.close()


@dataclass(slots=True)
class _File:
    """Which file a database's connections are to be on."""

    path: Path | None = None
    inode: int = 0
    generation: int = 0


class Sqlite(Database):
    """A SQLite database, through pools of connections."""

    def __init__(
        self, uri: str, location: str, file: _File, wait_seconds: float = _READ_WAIT_SECONDS
    ) -> None:
        self.location, self._uri, self._file = location, uri, file
        self._pool = Pool(
            lambda: SqliteSession(uri, wait_seconds, file.generation),
            lambda session: session.generation == file.generation and not session.connection.in_transaction,
        )
        # SQLite's own waiting is by polling, which can starve a thread. Ours queue here first.
        self._writer = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[SqliteSession]:
        try:
            with self._pool.borrow() as session:
                yield session
        except sqlite3.Error as fault:
            raise StoreUnavailable(str(fault)) from fault

    @contextmanager
    def snapshot(self) -> Iterator[Session]:
        with self.reading() as session:
            session.run("BEGIN")
            try:
                yield session
            finally:
                session.connection.rollback()

    @contextmanager
    def writing(self, lock: Lock, wait_seconds: float, subject: str = "") -> Iterator[Session]:
        started = time.monotonic()
        if not self._writer.acquire(timeout=wait_seconds):
            raise StoreUnavailable("database is locked")
        try:
            with self.reading() as session, session.connection:
                session.wait_at_most(max(0.02, round(wait_seconds - (time.monotonic() - started), 2)))
                session.run("BEGIN IMMEDIATE")
                yield session
        finally:
            self._writer.release()

    def is_gone(self) -> bool:
        """Whether the file that was opened has been deleted or replaced."""
        try:
            return self._file.path is not None and self._file.path.stat().st_ino != self._file.inode
        except (FileNotFoundError, NotADirectoryError):
            return True

    def reconnect(self) -> None:
        """Move to the file that has this name now, or to an empty one. Raises OSError, StoreUnavailable."""
        if path := self._file.path:
            if not path.exists():  # the old connections still have these mapped
                for ending in ("-wal", "-shm"):
                    path.with_name(path.name + ending).unlink(missing_ok=True)
            _create(path)
            self._file.inode = path.stat().st_ino
            self._file.generation += 1
            _switch_to_wal(self)

    def copy_in_memory(self) -> "Sqlite":
        copy = in_memory(self.location)
        with self.reading() as original, copy.reading() as target:
            original.connection.backup(target.connection)
        return copy

    def scrub(self, *, at_any_cost: bool = False) -> bool:
        """Empty the write-ahead log, which still holds the pages of deleted rows."""
        with self.reading() as session:
            session.wait_at_most(0.2)
            # Rows that moved between pages can leave fragments. Only a small file is quick to rewrite.
            size_bytes = session.value("PRAGMA page_count") * session.value("PRAGMA page_size")
            if at_any_cost or size_bytes < _REWRITE_BELOW_BYTES:
                session.wait_at_most(_READ_WAIT_SECONDS)
                session.run(
                    f"PRAGMA temp_store = {'MEMORY' if size_bytes < _REWRITE_BELOW_BYTES else 'FILE'}"
                )
                try:
                    session.run("VACUUM")
                finally:
                    session.run("PRAGMA temp_store = MEMORY")
                session.wait_at_most(0.2)
            for _ in range(10):
                if not session.value("PRAGMA wal_checkpoint(TRUNCATE)"):
                    return True
                time.sleep(0.2)
        return False

    def close(self) -> None:
        self._pool.close()


def in_memory(location: str) -> Sqlite:
    return Sqlite(f"file:{uuid.uuid4().hex}?mode=memory&cache=shared", location, _File())


def open_file(data_dir: Path, *, create: bool) -> Sqlite | None:
    """Open the data folder's database. None if there is no database and none is to be made."""
    path = data_dir.absolute() / SQLITE_FILE
    try:
        if create:
            _create(path)
        status = path.stat()
    except OSError as fault:
        if isinstance(fault, FileNotFoundError) and not create:
            return None
        reason = "it is not a folder" if isinstance(fault, FileExistsError) else fault.strerror
        raise UserError(
            f"Cannot use the data folder {data_dir}: {reason}; choose a writable one with --data-dir."
        ) from None
    if not status.st_size and not create:
        return None
    # Reading in WAL mode makes files beside the database. A read-only backup has no room for them.
    frozen = not os.access(data_dir, os.W_OK) and not path.with_name(SQLITE_FILE + "-wal").exists()
    uri = path.as_uri() + ("?immutable=1" if frozen else "?mode=rw")
    database = Sqlite(uri, str(path), _File(path, status.st_ino))
    if create:
        try:
            _switch_to_wal(database)
        except StoreUnavailable:
            database.close()
            raise
    return database


def is_writable(data_dir: Path) -> bool:
    return os.access(data_dir, os.W_OK) and os.access(data_dir / SQLITE_FILE, os.R_OK | os.W_OK)


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Closing any descriptor of a file drops this process's locks on it, so an existing one is not opened.
    with _CREATING:
        if not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))  # the -wal and -shm files inherit this
    if not is_writable(path.parent):
        raise PermissionError(0, "it is read-only")


def _switch_to_wal(database: Sqlite) -> None:
    # The switch does not wait for a lock, and processes that start together all attempt it.
    deadline = time.monotonic() + _OPEN_WAIT_SECONDS
    while True:
        try:
            with database.reading() as session:
                session.rows("PRAGMA journal_mode = WAL")
            return
        except StoreUnavailable as fault:
            if "locked" not in str(fault) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
