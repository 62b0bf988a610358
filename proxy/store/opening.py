"""Opening the database that the settings name, and opening it again if its file is deleted."""

from contextlib import ExitStack, closing
from typing import NamedTuple

import structlog

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.store import migrations, sqlite
from proxy.store.database import Database, Lock, StoreUnavailable
from proxy.store.journal import Journal
from proxy.store.scope import DAY_MS
from proxy.store.sqlite import Sqlite
from proxy.store.store import Store

_WAIT_SECONDS = 2.0
log = structlog.get_logger()


class StoreFacts(NamedTuple):
    """What can be said of a store in any released format."""

    location: str
    exists: bool = False
    outdated: bool = False
    """Opening it would migrate it."""
    calls: int = 0


def open_store(settings: Settings, *, create: bool = True) -> Store:
    """Open and migrate the store, or raise UserError.

    Without `create`, a missing ledger is not made, and reads as an empty one.
    """
    location = str(settings.data_dir / sqlite.SQLITE_FILE)
    with ExitStack() as unless_opened:
        try:
            database = _connect(settings, create=create)
            if database is None:
                return _stand_in(location)
            unless_opened.callback(database.close)
            location = database.location
            version = migrations.stored_version(database)
            if not version and not create:
                return _stand_in(location)
            if version < len(migrations.MIGRATIONS):
                if isinstance(database, sqlite.Sqlite) and not sqlite.is_writable(settings.data_dir):
                    # A read-only backup cannot be migrated where it lies.
                    with closing(database):
                        database = database.copy_in_memory()
                    unless_opened.callback(database.close)
                migrations.migrate(database)
            if version == 1:  # stored now, these win over their incomplete forms when the journal is drained
                Store(database).write(list(migrations.completed_format1(Journal(settings).waiting())))
        except StoreUnavailable as fault:
            raise _unopened(location, fault, settings) from None
        unless_opened.pop_all()
        return Store(database)


def inspect_store(settings: Settings) -> StoreFacts:
    """What the store holds, without making or migrating it. Raises UserError."""
    location = str(settings.data_dir / sqlite.SQLITE_FILE)
    try:
        if (database := _connect(settings, create=False)) is None:
            return StoreFacts(location)
        with closing(database):
            location = database.location
            if not (version := migrations.stored_version(database)):
                return StoreFacts(location)
            with database.reading() as session:
                days = f"rollups WHERE per = 'total' AND span_ms = {DAY_MS}"
                calls = session.value(f"SELECT coalesce(sum(calls), 0) FROM {days}")
    except StoreUnavailable as fault:
        raise _unopened(location, fault, settings) from None
    return StoreFacts(location, True, version < len(migrations.MIGRATIONS), calls)


def _connect(settings: Settings, *, create: bool) -> Database | None:
    url = (settings.database or "").strip()
    return _postgres(url) if url else sqlite.open_file(settings.data_dir, create=create)


def _unopened(location: str, fault: StoreUnavailable, settings: Settings) -> UserError:
    return UserError(f"Cannot open {location}: {fault}; {_advice(str(fault), settings)}.")


def _postgres(url: str) -> Database:
    scheme, separator, rest = url.partition("://")
    # Other tools put the driver's name in the scheme: postgresql+asyncpg://.
    if not separator or scheme.lower().partition("+")[0] not in ("postgres", "postgresql"):
        raise UserError(
            "The database setting is not a PostgreSQL URL; write postgresql://USER:PASSWORD@HOST/NAME, "
            "or leave it out to use SQLite in the data folder."
        )
    try:
        from proxy.store.postgres import Postgres
    except ImportError:
        raise UserError('PostgreSQL needs its driver; run pip install "pleat-proxy[postgres]".') from None
    return Postgres(f"postgresql://{rest}")


def _stand_in(location: str) -> Store:
    database = sqlite.in_memory(location)
    migrations.migrate(database)
    return Store(database, exists=False)


def _advice(fault: str, settings: Settings) -> str:
    if "already exists" in fault:
        return "it holds another program's tables, so give Pleat a database of its own"
    if "permission denied" in fault:
        return "let this user create tables in the database"
    if settings.database:
        return "check that PostgreSQL is running and that the URL is right"
    if "not a database" in fault or "malformed" in fault:
        return "restore it from a backup, or move it away to start an empty ledger"
    if "locked" in fault:
        return "close the program that is writing to it"
    return "check the data folder's permissions and free space, or choose another with --data-dir"


class Reopener:
    """Opens the file again. Connections to a deleted one keep working, and all that they write is lost."""

    def __init__(self, store: Store) -> None:
        self._database = store.database if isinstance(store.database, Sqlite) else None
        self._secret = store.secret() if self._database else b""
        self._unfinished = False

    def reopen_if_gone(self) -> None:
        """Raises StoreUnavailable or OSError if the file is gone and cannot be made again."""
        database = self._database
        if database is None or not (self._unfinished or database.is_gone()):
            return
        self._unfinished = True
        database.reconnect()
        is_new = not migrations.stored_version(database)
        migrations.migrate(database)
        if is_new:  # callers keep the names that this process has given them
            with database.writing(Lock.SCHEMA, _WAIT_SECONDS) as session:
                session.run("UPDATE secrets SET value = ? WHERE name = 'caller'", [self._secret])
        self._unfinished = False
        log.error(
            "the database file was deleted or replaced, and its rows with it; new rows go to the new file",
            file=database.location,
        )
