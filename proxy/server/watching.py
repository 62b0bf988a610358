"""What follows the ledger as it grows: the figures of `pleat status`, and the rate of spend."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from proxy.faults import contained
from proxy.reports import status_file
from proxy.reports.status import status_output
from proxy.settings import Settings
from proxy.spend.accounting import Accounting
from proxy.spend.rate import raise_if_spending_fast
from proxy.store import Store, StoreUnavailable

_LEAST_PAUSE_SECONDS = 0.2
_PAUSE_FACTOR = 50  # a large ledger, which takes longer to read, is read less often


class LedgerWatch:
    """Looks at the ledger soon after this process has written to it, and every few seconds for the others."""

    def __init__(self, store: Store, accounting: Accounting, settings: Callable[[], Settings]) -> None:
        self._store, self._accounting, self._settings = store, accounting, settings

    async def run(self) -> None:
        stored = self._accounting.stored
        while True:
            stored.clear()
            await self._check_rate()
            pause_seconds = max(_LEAST_PAUSE_SECONDS, _PAUSE_FACTOR * (await self.save_status() or 0))
            await asyncio.sleep(min(pause_seconds, status_file.REFRESH_SECONDS))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(status_file.REFRESH_SECONDS):
                    await stored.wait()

    async def _check_rate(self) -> None:
        accounting = self._accounting
        with contained("watching the rate of spend"), contextlib.suppress(StoreUnavailable):
            if not accounting.queue.outage:
                await raise_if_spending_fast(
                    self._store, accounting.events, self._settings(), accounting.now_ms()
                )

    async def save_status(self) -> float | None:
        """Returns the processor time that it took, in seconds, or None if the ledger could not be read."""
        settings, now_ms = self._settings(), self._accounting.now_ms()

        def save(store: Store) -> float:
            started = time.thread_time()
            status_file.save(settings, status_output(store, settings.budgets, now_ms))
            return time.thread_time() - started

        with contained("saving the status"), contextlib.suppress(StoreUnavailable):
            if not self._accounting.queue.outage:
                return await asyncio.to_thread(save, self._store)
        return None
