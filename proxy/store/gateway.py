"""The event loop's way to the store: in threads, briefly, and not at all while the database is away."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from proxy.store.database import StoreUnavailable
from proxy.store.opening import Reopener
from proxy.store.sqlite import Sqlite
from proxy.store.store import Store

T = TypeVar("T")
_PATIENCE_SECONDS = 2.0
_PAUSE_SECONDS = 2.0


class StoreGateway:
    """Runs the store's methods in threads, with a timeout, and pauses after a failure.

    While the database is away, each method returns None, and its caller goes on with what it knows.
    Reads and writes pause apart, since a database that another process has locked can still be read.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.reopener = store, Reopener(store)
        self._threads = {writes: ThreadPoolExecutor(4, "pleat-store") for writes in (False, True)}
        self._paused_until = {False: 0.0, True: 0.0}

    async def read(self, query: Callable[[Store], T]) -> T | None:
        """Run a query in a thread."""
        return await self._run(query, writes=False)

    async def look_up(self, query: Callable[[Store], T]) -> T | None:
        """Run a query for a few rows by their key. SQLite answers it sooner than a thread would wake."""
        if not isinstance(self.store.database, Sqlite) or time.monotonic() < self._paused_until[False]:
            return await self.read(query)
        try:
            return query(self.store)
        except StoreUnavailable:
            self._paused_until[False] = time.monotonic() + _PAUSE_SECONDS
            return None

    async def write(self, change: Callable[[Store], T]) -> T | None:
        """Make a change in a thread. After None, the change may still happen."""
        return await self._run(change, writes=True)

    def write_later(self, change: Callable[[Store], object]) -> None:
        """Start a change that nobody waits for, and that may be lost."""
        if time.monotonic() >= self._paused_until[True]:
            self._threads[True].submit(change, self.store)

    def pause_writes(self) -> None:
        """Refuse writes until `resume`, so that calls do not each wait for an unwritable database."""
        self._paused_until[True] = float("inf")

    def resume(self) -> None:
        """End every pause, since the database has been seen to work."""
        self._paused_until = {False: 0.0, True: 0.0}

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)

    async def _run(self, work: Callable[[Store], T], *, writes: bool) -> T | None:
        if time.monotonic() < self._paused_until[writes]:
            return None
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(
                    self._threads[writes], work, self.store
                )
        except (StoreUnavailable, TimeoutError):
            self._paused_until[writes] = time.monotonic() + _PAUSE_SECONDS
            return None
