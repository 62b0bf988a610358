"""The write-behind queue: a record is in the journal at once, and in the database a moment later."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from typing import TypeVar

import structlog

from proxy.errors import UserError
from proxy.ledger.costs import priced
from proxy.settings import Settings
from proxy.store import Store, StoreUnavailable, open_store
from proxy.store.gateway import StoreGateway
from proxy.store.journal import Journal
from proxy.store.records import CallRecord, EventRecord, Record
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.prices import Prices

_WRITE_EVERY_SECONDS = 0.25
_LOOK_EVERY_SECONDS = 2.0  # for what a dead process left, and for the database's return
_LATE_SECONDS = 5
_BATCH = 500
T = TypeVar("T")
log = structlog.get_logger()


class WriteQueue:
    """Takes records without waiting for the database, and writes them there in batches."""

    def __init__(self, settings: Settings, gateway: StoreGateway, prices: Prices) -> None:
        self.outage: str | None = None
        """Why the database is not taking records, while it is not."""
        self.written_at = 0.0
        """By `time.monotonic`, a moment before which every record has been handed to the database."""
        self.on_stored: Callable[[Sequence[Record]], None] = lambda records: None
        """Hears once, across all processes, of each record that reached the database."""
        self._journal, self._gateway, self._prices = Journal(settings), gateway, prices
        self._writer = ThreadPoolExecutor(1, "pleat-ledger")
        self._unwritten = asyncio.Event()
        self._riders: list[Record] = []

    @property
    def disk_failing(self) -> bool:
        return self._journal.disk_failing

    def is_behind(self) -> bool:
        """Whether calls that have ended are missing from the database, and not just for the usual moment."""
        return bool(self.outage) or self._journal.oldest_seconds() > _LATE_SECONDS

    def append(self, *records: Record) -> None:
        """Queue records. They are in the journal when this returns."""
        riders, self._riders = self._riders, []
        self._journal.append(*riders, *records)
        self._unwritten.set()

    def append_soon(self, record: Record) -> None:
        """Queue a record that means nothing without a call's row.

        It goes to disk in one write with the next.
        """
        self._riders.append(record)
        self._unwritten.set()

    async def write_now(self, change: Callable[[Store], T], *fallback: Record) -> T | None:
        """Make a change that others must see at once.

        If the database is away, queue these records instead.
        """
        if (result := await self._gateway.write(lambda store: [change(store)])) is None:
            self.append(*fallback)
            return None
        return result[0]

    async def keep_writing(self) -> None:
        while True:
            await self.flush()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY_SECONDS):
                    await self._unwritten.wait()
            await asyncio.sleep(_LOOK_EVERY_SECONDS / 2 if self.outage else _WRITE_EVERY_SECONDS)

    async def flush(self) -> None:
        if self._riders:
            self.append()
        self._unwritten.clear()
        await asyncio.get_running_loop().run_in_executor(
            self._writer, self._flush, asyncio.get_running_loop()
        )

    async def close(self) -> None:
        await self.flush()
        self._journal.seal()
        self._writer.shutdown()

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        def write(records: Sequence[Record]) -> None:
            for at in range(0, len(records), _BATCH):
                self._gateway.reopener.reopen_if_gone()
                stored = write_priced(records[at : at + _BATCH], self._gateway.store, self._prices)
                loop.call_soon_threadsafe(self.on_stored, stored)

        started = time.monotonic()
        try:
            self._gateway.reopener.reopen_if_gone()
            # The open segment is sealed only once the older ones have gone, so an outage makes few files.
            self._journal.drain(write)
            self._journal.seal()
            self._journal.drain(write)
        except Exception as fault:
            cause = str(fault) if isinstance(fault, StoreUnavailable | OSError) else type(fault).__name__
            if self.outage is None:
                log.error("the database is unavailable; calls go on, and rows wait on disk", cause=cause)
            self.outage = cause
            if isinstance(fault, StoreUnavailable):
                self._gateway.pause_writes()
            self._journal.sync()
        else:
            if self.outage is not None:
                log.info("the database is back, and the waiting rows are written")
                self._gateway.resume()
            self.outage, self.written_at = None, started


def write_priced(records: Sequence[Record], store: Store, prices: Prices) -> list[Record]:
    """Store records, pricing the rows that are still pending. Returns those that were new."""

    def complete(record: Record) -> Record:
        if not isinstance(record, CallRecord) or record.cost_source != "pending":
            return record
        prices.catalogue.load()
        return priced(record, prices)

    return store.write([complete(record) for record in records])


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
