"""PostgreSQL through psycopg. Connections are made on demand, so a restart of the server heals by itself."""

import select
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast
from urllib.parse import unquote

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow
from psycopg.types.numeric import IntLoader

from proxy.errors import UserError
from proxy.store.database import (
    JSON_ITEMS,
    Database,
    Lock,
    Pool,
    Row,
    Session,
    StoreUnavailable,
    Values,
    marks,
)

T = TypeVar("T")
_STATEMENT_SECONDS = 10
_REPORT_SECONDS = 120
_SLACK_SECONDS = 2
_CONNECTION_DEFAULTS = {
    "application_name": "pleat",
    "client_encoding": "UTF8",
    "connect_timeout": "3",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
# The second frees the locks of a replica that stalls or vanishes in the middle of a transaction.
_SESSION_SETTINGS = (
    f"SET statement_timeout = '{_STATEMENT_SECONDS}s';"
    "SET idle_in_transaction_session_timeout = '10s'; SET jit = off"
)
_LOCK_SPACE = 0x706C6500  # keeps our advisory locks apart from other programs'
_LEAST_WAIT_SECONDS = 2.0
_TYPES = {
    "TEXT": 'TEXT COLLATE "C"',
    "INTEGER": "BIGINT",
    "BLOB": "BYTEA",
    "REAL": "FLOAT8",
    "WITHOUT ROWID": "",
}


class _TimedConnection(psycopg.Connection[TupleRow]):
    """A connection that gives up on a frozen server, which keeps the socket open and never times out."""

    patience_seconds = _STATEMENT_SECONDS + _SLACK_SECONDS

    def wait(self, gen: PQGen[T], *more: Any, **options: Any) -> T:
        try:
            return super().wait(_until(time.monotonic() + self.patience_seconds, gen), *more, **options)
        except TimeoutError:
            self.close()
            raise psycopg.OperationalError("the server does not answer") from None


def _until(deadline: float, exchange: PQGen[T]) -> PQGen[T]:
    """Pass an exchange with the server on, until its deadline.

    psycopg resumes an exchange several times a second, also when nothing has arrived.
    """
    try:
        wanted = next(exchange)
        while time.monotonic() < deadline:
            wanted = exchange.send((yield wanted))
    except StopIteration as done:
        return cast(T, done.value)
    raise TimeoutError


def _translated(sql: str) -> str:
    sql = sql.replace(JSON_ITEMS, "SELECT json_array_elements_text(?)")
    return sql.replace("?", "%s").replace(" LIKE ", " ILIKE ")


class PostgresSession(Session):
    """A connection to PostgreSQL."""

    def __init__(self, parameters: dict[str, str]) -> None:
        self.connection = _TimedConnection.connect(make_conninfo(**parameters), autocommit=True)
        self.connection.adapters.register_loader("numeric", IntLoader)  # we only ever sum integers
        self.connection.execute(_SESSION_SETTINGS)

    def run(self, sql: str, values: Values = ()) -> int:
        return self.connection.execute(_translated(sql), values or None).rowcount

    def rows(self, sql: str, values: Values = ()) -> list[Row]:
        return list(self.connection.execute(_translated(sql), values or None).fetchall())

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row], on_conflict: str = "") -> None:
        cursor, target = self.connection.cursor(), f"{table} ({', '.join(columns)})"
        if on_conflict:
            sql = f"INSERT INTO {target} VALUES ({marks(len(columns))}) {on_conflict}"
            cursor.executemany(_translated(sql), rows)
            return
        with cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def define(self, sql: str) -> None:
        for theirs, ours in _TYPES.items():
            sql = sql.replace(theirs, ours)
        self.run(sql)

    def has_table(self, name: str) -> bool:
        # A query, unlike to_regclass, sees a table that was made while this transaction waited.
        sql = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = ANY (current_schemas(false))"
        return bool(self.value(sql, [name]))

    def usable(self) -> bool:
        if self.connection.info.transaction_status != TransactionStatus.IDLE:
            return False
        # The only thing that a server says to an idle connection is goodbye.
        poller = select.poll()
        poller.register(self.connection.fileno(), select.POLLIN)
        return not poller.poll(0)

    @contextmanager
    def transaction(self, begin: str) -> Iterator[None]:
        try:
            self.connection.execute(begin, prepare=False)
            yield
        except BaseException:
            with suppress(psycopg.Error):
                self.connection.rollback()
            raise
        self.connection.commit()

    def close(self) -> None:
        self.connection.close()


class Postgres(Database):
    """A PostgreSQL database, through a pool of connections."""

    def __init__(self, url: str) -> None:
        given = _parse(url)
        self._password = given.get("password", "")
        port = f":{given['port']}" if "port" in given else ""
        self.location = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self._pool = Pool(lambda: PostgresSession(_CONNECTION_DEFAULTS | given), PostgresSession.usable)

    @contextmanager
    def reading(self) -> Iterator[PostgresSession]:
        try:
            with self._pool.borrow() as session:
                session.connection.patience_seconds = _STATEMENT_SECONDS + _SLACK_SECONDS
                yield session
        except psycopg.Error as fault:
            # Later lines can quote a row's values.
            text = str(fault).strip().partition("\n")[0] or type(fault).__name__
            raise StoreUnavailable(text.replace(self._password, "***") if self._password else text) from None

    @contextmanager
    def snapshot(self) -> Iterator[Session]:
        begin = (
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"
            f"SET LOCAL statement_timeout = '{_REPORT_SECONDS}s';"
            "SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL plan_cache_mode = force_custom_plan"
        )
        with self.reading() as session, session.transaction(begin):
            session.connection.patience_seconds = _REPORT_SECONDS + _SLACK_SECONDS
            yield session

    @contextmanager
    def writing(self, lock: Lock, wait_seconds: float, subject: str = "") -> Iterator[Session]:
        # Only a transaction of the same kind, or a new erasure, is in the way, so it is worth a longer wait.
        wait_ms = int(max(wait_seconds, _LEAST_WAIT_SECONDS) * 1000)
        begin = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {wait_ms};"
            f"SELECT pg_advisory_xact_lock({_LOCK_SPACE + lock}, {zlib.crc32(subject.encode()) >> 1});"
            f"SELECT pg_advisory_xact_lock_shared({_LOCK_SPACE + Lock.ERASURES}, 0)"
        )
        with self.reading() as session, session.transaction(begin):
            yield session

    def scrub(self, *, at_any_cost: bool = False) -> bool:
        """Do nothing: the server's autovacuum, log and backups decide when deleted rows are gone."""
        return False

    def close(self) -> None:
        self._pool.close()


def _parse(url: str) -> dict[str, str]:
    # libpq's own complaints quote the URL, and it would take part of a password with @ or / for the host.
    advice = UserError(
        "The database URL cannot be read; write postgresql://USER:PASSWORD@HOST:PORT/NAME, "
        "with any @, / or % in the password as %40, %2F or %25."
    )
    try:
        given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        raise advice from None
    ports = given.get("port", "").replace(",", "")
    if "@" in given.get("host", "")[1:] + unquote(given.get("dbname", "")) or (ports and not ports.isdigit()):
        raise advice
    return given
