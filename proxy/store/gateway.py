"""The event loop's way to the store: in threads, briefly, and not at all while the database is away."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from proxy.store import Store, StoreUnavailable
from proxy.store.opening import Reopener

T = TypeVar("T")
_PATIENCE_SECONDS = 2.0
_PAUSE_SECONDS = 2.0


class StoreGateway:
    """Runs the store's methods in threads, with a timeout, and pauses after a failure.

    Reads and writes pause apart, since a database that another process has locked can still be read.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.reopener = store, Reopener(store)
        self._threads = {writes: ThreadPoolExecutor(4, "pleat-store") for writes in (False, True)}
        self._paused_until = {False: 0.0, True: 0.0}
        self._nonblocking = Store(database) if (database := store.database.nonblocking()) else None

    async def read_inline(self, query: Callable[[Store], T]) -> T:
        """Like `read`, for a few indexed rows. A local file gives those sooner than a thread can be woken."""
        if self._nonblocking:
            with contextlib.suppress(StoreUnavailable):
                return query(self._nonblocking)
        return await self.read(query)

    async def read(self, query: Callable[[Store], T]) -> T:
        """Run a query in a thread. Raises StoreUnavailable."""
        return await self._run(query, writes=False)

    async def write(self, change: Callable[[Store], T]) -> T:
        """Make a change in a thread. Raises StoreUnavailable, and the change may then still happen."""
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
        if self._nonblocking:
            self._nonblocking.close()

    async def _run(self, work: Callable[[Store], T], *, writes: bool) -> T:
        if time.monotonic() < self._paused_until[writes]:
            raise StoreUnavailable("it failed a moment ago")
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(
                    self._threads[writes], work, self.store
                )
        except (StoreUnavailable, TimeoutError) as fault:
            self._paused_until[writes] = time.monotonic() + _PAUSE_SECONDS
            raise StoreUnavailable(str(fault) or "it did not answer in time") from None
