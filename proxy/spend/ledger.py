"""Open the ledger for a command that reads it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.spend.write_queue import catch_up
from proxy.store import Store, StoreUnavailable, open_store


@contextmanager
def open_ledger(settings: Settings) -> Iterator[Store]:
    """The store, with the rows that were still waiting on disk. A failure of it becomes a UserError."""
    with open_store(settings, create=False) as store:
        try:
            if store.exists:
                with redirect_stdout(sys.stderr):  # its warnings must not end up in a report's JSON
                    catch_up(settings, store)
            yield store
        except StoreUnavailable as fault:
            raise UserError(
                f"Cannot use {store.database.location}: {fault}; try again when that is over."
            ) from None
