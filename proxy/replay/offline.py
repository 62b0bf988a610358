"""The real proxy, cut off from everything but the simulator. No other module of replay sees its inside."""

import asyncio
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from proxy.compaction import CheckpointRecord
from proxy.history.tokens import Tokenizer, VocabularyMissing
from proxy.server.admin import sign_in_address, token_of
from proxy.server.app import serving_on
from proxy.server.services import Services
from proxy.server.sockets import listen, origin_of
from proxy.settings import Settings, load_settings
from proxy.settings.model import matches
from proxy.store import Scope
from proxy.upstream.catalogue import REFRESHED_FILE, Catalogue
from proxy.upstream.prices import Price, Prices

FindPrice = Callable[[str, float, str], Price | None]
"""A model's price, or else its nearest relative's, at a Unix time and a service tier."""

_Result = TypeVar("_Result")
_KILLED_BY = 128
_LEDGER_WAIT_SECONDS = 5
# Only what decides a compaction is taken over, so that no other setting can lead off this machine.
_COPIED_SETTINGS = (
    *("context_window", "threshold", "keep_turns", "keep_share", "flatten_tool_calls", "models"),
    *("saving_floor_tokens", "saving_patience", "cache_lifetime_seconds", "pin_marker", "pin_patterns"),
    *("observation_patterns", "note_patterns", "user_answer_tools", "instruction_tools"),
    *("summarizer", "summary_prompt", "summary_prompt_extra", "summary_max_tokens", "summary_max_usd"),
    *("summary_wait_seconds", "summary_timeout_seconds", "summary_max_pieces"),
    *("recall_passages", "recall_min_score", "recall_passage_tokens", "recall_folder"),
    *("max_body_bytes", "max_nesting", "max_messages", "max_header_bytes", "max_inflight_bytes"),
)


class OfflineProxy:
    """A running proxy whose only upstream is the simulator."""

    def __init__(self, origin: str, settings: Settings, services: Services) -> None:
        self.origin, self.settings, self._services = origin, settings, services

    @property
    def dashboard_url(self) -> str:
        return sign_in_address(self.origin, token_of(self.settings))

    async def summaries_done(self) -> None:
        """Wait for the summaries being written, so that no result depends on the machine's speed."""
        await self._services.engine.summaries_done()

    def compactions(self, conversation: str) -> list[CheckpointRecord]:
        with self._services.store.read() as reader:
            return [record for record in reader.checkpoints(conversation) if record.method != "recall"]

    async def booked_nanos(self, calls: int) -> int:
        """What the ledger says that so many calls cost. Their rows come a moment after them."""
        deadline = time.monotonic() + _LEDGER_WAIT_SECONDS
        while True:
            with self._services.store.read() as reader:
                sums = reader.totals(Scope())
            if sums.calls >= calls or time.monotonic() > deadline:
                return sums.cost_nanos
            await asyncio.sleep(0.05)


@asynccontextmanager
async def offline_proxy(
    given: Settings, simulator_url: str, clock: Callable[[], float], **changes: object
) -> AsyncIterator[OfflineProxy]:
    """Run a proxy in front of the simulator.

    Its data folder is temporary. It borrows the vocabulary and refreshed prices of the user's own.
    """
    with TemporaryDirectory(prefix="pleat-") as folder:
        settings = _offline_settings(given, simulator_url, Path(folder)).model_copy(update=changes)
        for name in ("tiktoken", REFRESHED_FILE):
            (settings.data_dir / name).symlink_to(given.data_dir.absolute() / name)
        sock = listen(settings)[0]
        async with serving_on(sock, settings, clock) as services:
            await services.loaded.wait()  # a call that came before the prices would be decided differently
            yield OfflineProxy(origin_of(sock), settings, services)


def _offline_settings(given: Settings, simulator_url: str, data_dir: Path) -> Settings:
    """The user's compaction settings, with no real upstream, key, database, webhook, budget or download."""
    # Some act otherwise when they are set, even to their default.
    copied = {name: getattr(given, name) for name in _COPIED_SETTINGS if name in given.model_fields_set}
    rerouted = {"url": simulator_url, "key_env": None, "forward_credential": True}
    offline = {
        "port": 0,
        "data_dir": data_dir,
        "upstream": simulator_url,
        "upstreams": {name: table.model_copy(update=rerouted) for name, table in given.upstreams.items()},
        "summarizer_upstream": given.summarizer_upstream and simulator_url,
        "download_vocabulary": False,
        "discover_window": False,
        "shutdown_grace_seconds": 1,
    }
    return load_settings(environ={}).model_copy(update=copied | offline)


def load_prices(settings: Settings) -> FindPrice:
    """The prices that Pleat itself would book. This blocks for a moment, and downloads nothing."""
    catalogue = Catalogue(settings.data_dir)
    catalogue.load()
    prices, now_seconds = Prices(settings, catalogue), time.time()

    def find_price(model: str, at_seconds: float, tier: str) -> Price | None:
        tables = settings.upstreams.items()
        serving = (name for name, table in tables if any(matches(model, served) for served in table.serves))
        return prices.likely(next(serving, ""), model, int(1000 * min(at_seconds, now_seconds)), tier=tier)

    return find_price


def load_tokenizer(settings: Settings) -> Tokenizer:
    """The proxy's tokenizer, which estimates if the vocabulary is not on this machine."""
    tokenizer = Tokenizer()
    with suppress(VocabularyMissing):
        tokenizer.load(settings.data_dir, download=False)
    return tokenizer


def run_cancellably(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine that SIGTERM and SIGHUP cancel as Ctrl-C does, so that it can clean up."""
    received: list[int] = []

    def on_signal(number: int, task: asyncio.Task[Any]) -> None:
        received.append(number)
        if not task.cancelling():  # a closed terminal sends two, and the second would cut the clean-up short
            task.cancel()

    async def cancelled_by_signals() -> _Result:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                with suppress(RuntimeError):  # only the main thread gets signals
                    loop.add_signal_handler(number, on_signal, number, task)
        return await work

    try:
        return asyncio.run(cancelled_by_signals())
    except asyncio.CancelledError:
        if not received:
            raise
        sys.exit(_KILLED_BY + received[0])


async def until_stopped() -> None:
    """Wait for Ctrl-C or a closed terminal, and return, so that the temporary folder is still removed."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    await stopped.wait()
