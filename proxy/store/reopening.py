"""Carry on when the SQLite file is deleted or replaced under a running process."""

import structlog

from proxy.store import migrations
from proxy.store.database import Lock
from proxy.store.sqlite import Sqlite
from proxy.store.store import Store

_WAIT_SECONDS = 2.0
log = structlog.get_logger()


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
