"""Open the ledger for a command that reads it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import structlog

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.spend.write_queue import write_priced
from proxy.store import Store, StoreUnavailable, open_store
from proxy.store.journal import Journal
from proxy.store.records import EventRecord, Record
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.prices import Prices

log = structlog.get_logger()


@contextmanager
def open_ledger(settings: Settings) -> Iterator[Store]:
    """The store, with the rows that were still waiting on disk. A failure of it becomes a UserError."""
    with open_store(settings, create=False) as store:
        try:
            if store.exists:
                with redirect_stdout(sys.stderr):  # its warnings must not end up in a report's JSON
                    _catch_up(settings, store)
            yield store
        except StoreUnavailable as fault:
            raise UserError(
                f"Cannot use {store.database.location}: {fault}; try again when that is over."
            ) from None


def _catch_up(settings: Settings, store: Store) -> None:
    """Write what still waits in the journal, so that a report is whole even right after a crash."""
    journal, prices = Journal(settings), Prices(settings, Catalogue(settings.data_dir))

    def write(records: Sequence[Record]) -> None:
        write_priced(records, store, prices)

    try:
        journal.drain(write)
        # A running server announces the events that it is the first to store.
        write([record for record in journal.waiting() if not isinstance(record, EventRecord)])
    except (StoreUnavailable, OSError) as fault:
        log.warning("some rows still wait in the journal, and are not shown", cause=str(fault))
