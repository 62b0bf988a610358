"""The parts of a running proxy, put together and taken apart in order."""

import asyncio
import contextlib
import functools
import gc
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import structlog

from proxy.compaction.checkpoint.repository import CheckpointRepository
from proxy.compaction.engine import Engine
from proxy.compaction.summary.jobs import Jobs
from proxy.compaction.summary.summarizer import Summarizer
from proxy.conversations import Conversations
from proxy.faults import contained
from proxy.history.counting import Tokenizer, VocabularyMissing
from proxy.model_calls.client import ModelClient
from proxy.model_calls.sender import ModelSender
from proxy.retention import forget_before
from proxy.server.access import Access, check_keys_are_guarded
from proxy.server.bodies import Inflight
from proxy.server.followups import FollowUps
from proxy.settings import Settings
from proxy.sizing.sizer import Sizer
from proxy.spend.accounting import Accounting, Clock
from proxy.spend.prices import Prices
from proxy.store import DAY_MS, Store, open_store
from proxy.store.gateway import StoreGateway
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.client import UpstreamClient
from proxy.upstream.routing import Router
from proxy.upstream.windows import Windows
from proxy.wire.reader import RequestReader

_RETENTION_EVERY_SECONDS = 3600
_FINISHING_SECONDS = 2
_VOCABULARY_WAIT_SECONDS = 3  # enough to read it from disk; a download goes on behind the calls
log = structlog.get_logger()


class Services:
    def __init__(
        self, settings: Settings, router: Router, store: Store, client: UpstreamClient, clock: Clock
    ) -> None:
        self.settings, self.router, self.store, self.client = settings, router, store, client
        self.access = Access(settings, store.secret())
        self.inflight = Inflight()
        self.tokenizer = Tokenizer()
        self.reader = RequestReader(settings)
        self.catalogue = Catalogue(settings.data_dir)
        self.gateway = gateway = StoreGateway(store)
        self.books = books = Accounting(settings, gateway, Prices(settings, self.catalogue), client, clock)
        self.sessions = Conversations(gateway, books.ledger)
        self.windows = windows = Windows(settings, client, self.catalogue)
        shelf, count = (
            CheckpointRepository(gateway, books.ledger, settings.cache_bytes // 4),
            self.tokenizer.count,
        )
        writers = ModelClient(settings, windows, books.prices, ModelSender(client, books, count), count)
        summarizer = Summarizer(settings, router, writers, books.prices, count)
        self.jobs = Jobs(settings, gateway, shelf, summarizer)
        self.engine = Engine(
            settings, self.tokenizer, Sizer(settings, self.tokenizer, windows), shelf, self.jobs, books
        )
        self.aftermath = FollowUps(settings, books)
        self.model_settings = functools.lru_cache(maxsize=1024)(settings.for_model)
        self.loaded = asyncio.Event()
        """The prices and the vocabulary are there, or are not coming soon."""
        self.instance = f"pleat-{os.urandom(6).hex()}"
        self.without_usage_option: set[str] = set()
        """The upstreams that refuse to be asked for a stream's usage."""

    async def load(self) -> None:
        vocabulary = _in_daemon_thread(self._load_vocabulary)
        vocabulary.add_done_callback(lambda _: self.reader.forget_counts())
        with contained("loading the prices"):
            await asyncio.to_thread(self.catalogue.load)
        await asyncio.wait([vocabulary], timeout=_VOCABULARY_WAIT_SECONDS)
        _spare_from_collections()
        self.loaded.set()

    def _load_vocabulary(self) -> None:
        with contained("loading the vocabulary"):
            try:
                self.tokenizer.load(self.settings.data_dir, download=self.settings.download_vocabulary)
            except VocabularyMissing as missing:
                log.warning(
                    "token counts are estimates, for want of tiktoken's vocabulary", cause=str(missing)
                )

    async def keep_forgetting(self) -> None:
        while days := self.settings.retention_days:
            with contained("deleting old records"):
                before_ms = self.books.now_ms() - days * DAY_MS
                await asyncio.to_thread(forget_before, self.store, self.settings.data_dir, before_ms)
            await asyncio.sleep(_RETENTION_EVERY_SECONDS)


@contextlib.asynccontextmanager
async def running_services(settings: Settings, clock: Clock) -> AsyncIterator[Services]:
    """Raises UserError for settings that cannot work."""
    router = Router(settings, os.environ)
    check_keys_are_guarded(settings, router)
    async with contextlib.AsyncExitStack() as stack:
        store = stack.enter_context(open_store(settings))
        client = UpstreamClient(settings)
        stack.push_async_callback(client.close)
        services = Services(settings, router, store, client, clock)
        books = services.books
        stack.callback(services.gateway.close)
        await services.sessions.recall_openings()
        work = (services.load(), books.keep_up(), books.events.keep_posting(), services.keep_forgetting())
        await stack.enter_async_context(_in_background(*work))
        try:
            yield services
        finally:
            await services.jobs.close(min(_FINISHING_SECONDS, settings.shutdown_grace_seconds))
            await services.windows.close()
            await services.aftermath.close()
            services.engine.measuring.close()
            await books.close()
            await books.events.finish_posting(min(_FINISHING_SECONDS, settings.shutdown_grace_seconds))


@contextlib.asynccontextmanager
async def _in_background(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(one) for one in work]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@functools.cache
def _spare_from_collections() -> None:
    """What has loaded stays for good. Every full collection would walk it, with all calls paused."""
    gc.freeze()


def _in_daemon_thread(work: Callable[[], None]) -> asyncio.Future[None]:
    """For work that may hang on the network, and must not hold up the exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()

    def run() -> None:
        work()
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(done.set_result, None)

    threading.Thread(target=run, daemon=True).start()
    return done
