"""The parts of a running proxy, put together and taken apart in order."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import structlog

from proxy.bounded import Memory
from proxy.compactor import Engine
from proxy.compactor.asking import ModelClient
from proxy.compactor.own_calls import ModelSender
from proxy.compactor.sizing import Sizer, TokenCounter
from proxy.config import Config
from proxy.faults import contained
from proxy.history.tokens import Tokenizer, VocabularyMissing
from proxy.ledger.accounting import Accounting, Clock, JobBooks
from proxy.ledger.events import raise_if_spending_fast
from proxy.ledger.retention import forget_expired
from proxy.reports import status_file
from proxy.reports.status import status_output
from proxy.server.access import Access, check_keys_are_guarded
from proxy.server.admin import AdminGuard
from proxy.server.chains import Chains
from proxy.server.conversations import Conversations
from proxy.server.followups import FollowUps
from proxy.server.inbound import Inflight
from proxy.server.objects import ProviderObjects
from proxy.server.waste import ToolSets
from proxy.settings import Settings
from proxy.store import Store, StoreUnavailable, open_store
from proxy.store.gateway import StoreGateway
from proxy.threads import Threads
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.client import UpstreamClient
from proxy.upstream.model_facts import KnownModels
from proxy.wire.reader import READER_SETTINGS, RequestReader

_RETENTION_EVERY_SECONDS = 3600
_FINISHING_SECONDS = 2
_VOCABULARY_WAIT_SECONDS = 3  # enough to read it from disk; a download goes on behind the calls

_LEAST_PAUSE_SECONDS = 0.2
_PAUSE_FACTOR = 50  # a large ledger, which takes longer to read, is read less often
log = structlog.get_logger()


class Services:
    """The long-lived state of a running proxy, and the settings that new calls are to use."""

    def __init__(self, config: Config, store: Store, client: UpstreamClient, clock: Clock) -> None:
        settings = config.settings
        self._secret, self._reconfigured = store.secret(), asyncio.Event()
        self.config, self.access = config, Access(settings, self._secret)
        """A request takes these two as it arrives, and nothing else on its path holds on to them."""
        self.admin = AdminGuard(settings)
        self.store, self.client, self.gateway = store, client, StoreGateway(store)
        self.inflight = Inflight()
        self.memory = memory = Memory(settings.cache_bytes)
        self.reader, self.threads = RequestReader(settings, memory), Threads(memory)
        self.models = KnownModels(settings, client, config.prices.catalogue)
        self.accounting = accounting = Accounting(config, self.gateway, client, clock, memory)
        self.job_books = JobBooks(accounting, self.gateway)
        self.conversations = Conversations(self.gateway, accounting.queue, accounting.events, memory)
        self.objects = ProviderObjects(self.gateway, accounting.queue)
        self.chains = Chains(client, self.objects, memory)
        self.tokenizer = tokenizer = Tokenizer()
        self.counter = TokenCounter(tokenizer)
        self.sizer = Sizer(self.counter, self.models, accounting.events)
        own_calls = ModelClient(
            self.models, ModelSender(client, accounting, tokenizer.count), tokenizer.count
        )
        self.engine = Engine(self.gateway, accounting, own_calls, tokenizer, memory)
        self.follow_ups = FollowUps(settings.data_dir, accounting.events, self.gateway, memory)
        self.tool_sets = ToolSets(memory)
        self.loaded = asyncio.Event()
        """The prices and the vocabulary are there, or are not coming soon."""
        self.draining = asyncio.Event()
        """Pleat is stopping, and only finishes the calls that are open."""
        self.summaries_until = 0.0
        """By `time.monotonic`, how long the summaries that are being written may go on as Pleat stops."""
        self.folder = ""
        """The project of calls that name none, where all come from one folder."""
        self.instance = f"pleat-{os.urandom(6).hex()}"

    async def reconfigure(self, settings: Settings) -> None:
        """Give new calls these settings, which `settings.changes` has made. Open calls keep theirs."""
        old, catalogue = self.config.settings, self.config.prices.catalogue
        with contained("loading the prices"):
            await asyncio.to_thread(catalogue.load_if_changed)
        # Nothing from here on waits, so no call sees half of the change.
        self.config, self.access = Config.of(settings, catalogue, os.environ), Access(settings, self._secret)
        self.admin = AdminGuard(settings)
        self.accounting.reconfigure(self.config)
        self.models.discovers = settings.discover_window
        if any(getattr(old, name) != getattr(settings, name) for name in READER_SETTINGS):
            self.reader = RequestReader(settings, self.memory)
        self._reconfigured.set()
        self.accounting.stored.set()  # the status shows the budgets

    async def load(self) -> None:
        vocabulary = _in_daemon_thread(self._load_vocabulary)
        vocabulary.add_done_callback(lambda _: self._count_afresh())
        with contained("loading the prices"):
            await asyncio.to_thread(self.config.prices.catalogue.load)
        await asyncio.wait([vocabulary], timeout=_VOCABULARY_WAIT_SECONDS)
        _spare_from_collections()
        self.loaded.set()

    def _count_afresh(self) -> None:
        """Leave behind the messages that were counted by estimate."""
        self.reader = RequestReader(self.config.settings, self.memory)

    def _load_vocabulary(self) -> None:
        with contained("loading the vocabulary"):
            try:
                self.tokenizer.load(
                    self.config.settings.data_dir, download=self.config.settings.download_vocabulary
                )
            except VocabularyMissing as missing:
                log.warning(
                    "token counts are estimates, for want of tiktoken's vocabulary", cause=str(missing)
                )

    async def keep_forgetting(self) -> None:
        while True:
            self._reconfigured.clear()
            if (settings := self.config.settings).retention_days or settings.text_retention_days:
                with contained("deleting old records"):
                    await asyncio.to_thread(forget_expired, self.store, settings, self.accounting.now_ms())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETENTION_EVERY_SECONDS):
                    await self._reconfigured.wait()


@contextlib.asynccontextmanager
async def running_services(settings: Settings, clock: Clock) -> AsyncIterator[Services]:
    """Start the services and their background work. Raises UserError for settings that cannot work."""
    config = Config.of(settings, Catalogue(settings.data_dir), os.environ)
    check_keys_are_guarded(settings, config.router)
    async with contextlib.AsyncExitStack() as stack:
        last_steps = stack.enter_context(contextlib.ExitStack())
        store = stack.enter_context(open_store(settings))
        client = UpstreamClient(settings)
        stack.push_async_callback(client.close)
        services = Services(config, store, client, clock)
        accounting = services.accounting
        stack.callback(services.gateway.close)
        await services.conversations.starts.load(accounting.now_ms())
        watch = LedgerWatch(store, accounting, lambda: services.config.settings)
        work = (
            watch.run(),
            services.load(),
            accounting.run(),
            accounting.events.keep_posting(),
            services.keep_forgetting(),
        )
        await stack.enter_async_context(_in_background(*work))
        try:
            yield services
        finally:
            try:
                await services.engine.close(max(0, services.summaries_until - time.monotonic()))
            finally:  # a signal may have ended that wait
                await services.models.close()
                await services.follow_ups.close()
                services.counter.close()
                await accounting.close()
                last_steps.callback(status_file.discard, settings)
                seconds = min(_FINISHING_SECONDS, settings.shutdown_grace_seconds)
                await accounting.events.finish_posting(seconds)


@contextlib.asynccontextmanager
async def _in_background(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(job) for job in work]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@functools.cache
def _spare_from_collections() -> None:
    """Hide what has loaded from the garbage collector, which would walk it with all calls paused."""
    gc.freeze()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)  # glibc would keep what loading has freed


def _in_daemon_thread(work: Callable[[], None]) -> asyncio.Future[None]:
    """Run work that may hang on the network, and must not hold up the exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()

    def run() -> None:
        work()
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(done.set_result, None)

    threading.Thread(target=run, daemon=True).start()
    return done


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
