"""The real proxy, cut off from everything but the simulator."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import aiohttp

from proxy.server import serving
from proxy.settings import Settings, load_settings
from proxy.upstream.catalogue import REFRESHED_FILE

_Result = TypeVar("_Result")
_KILLED_BY = 128
# Only what decides a compaction is taken over, so a setting added later cannot lead off this machine.
_COPIED_PREFIXES = (
    "context_window",
    "threshold",
    "keep_",
    "flatten_tool_calls",
    "saving_",
    "cache_lifetime_seconds",
    "pin_",
    "observation_patterns",
    "note_patterns",
    "user_answer_tools",
    "instruction_tools",
    "summary_",
    "recall_",
    "models",
    "max_",
)


@dataclass(frozen=True)
class OfflineProxy:
    """A running proxy whose only upstream is the simulator."""

    origin: str
    settings: Settings


def run_trial(trial: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a trial. SIGTERM and SIGHUP cancel it as Ctrl-C does, so that its temporary folders are removed."""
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
        return await trial

    try:
        return asyncio.run(cancelled_by_signals())
    except asyncio.CancelledError:
        if not received:
            raise
        sys.exit(_KILLED_BY + received[0])


def offline_settings(given: Settings, simulator_url: str, data_dir: Path) -> Settings:
    """The user's compaction settings, with no real upstream, key, database, webhook, budget or download."""
    copied = {name: value for name, value in given if name.startswith(_COPIED_PREFIXES)}
    rerouted = {"url": simulator_url, "key_env": None, "forward_credential": True}
    offline = {
        "port": 0,
        "data_dir": data_dir,
        "upstream": simulator_url,
        "upstreams": {name: table.model_copy(update=rerouted) for name, table in given.upstreams.items()},
        "summarizer": given.summarizer,
        "summarizer_upstream": given.summarizer_upstream and simulator_url,
        "download_vocabulary": False,
        "discover_window": False,
        "shutdown_grace_seconds": 1,
    }
    return load_settings(environ={}).model_copy(update=copied | offline)


@asynccontextmanager
async def offline_proxy(
    given: Settings, simulator_url: str, clock: Callable[[], float], **changes: object
) -> AsyncIterator[OfflineProxy]:
    """Run a proxy in front of the simulator.

    Its data folder is temporary. It borrows the vocabulary and refreshed prices of the user's own.
    """
    with TemporaryDirectory(prefix="pleat-") as folder, _without_http_proxy():
        settings = offline_settings(given, simulator_url, Path(folder)).model_copy(update=changes)
        for name in ("tiktoken", REFRESHED_FILE):
            (settings.data_dir / name).symlink_to(given.data_dir.absolute() / name)
        async with serving(settings, clock=clock) as origin:
            await _until_loaded(origin)
            yield OfflineProxy(origin, settings)


async def _until_loaded(origin: str) -> None:
    """Wait for the prices and the vocabulary. A call that came sooner would be decided differently."""
    async with aiohttp.ClientSession() as session:
        while True:
            async with session.get(f"{origin}/healthz") as reply:
                if (await reply.json())["loaded"]:
                    return
            await asyncio.sleep(0.01)


@contextmanager
def _without_http_proxy() -> Iterator[None]:
    """Bypass HTTP_PROXY, which would carry the user's logs to another machine on the way to the simulator."""
    before = os.environ.get("no_proxy")
    os.environ["no_proxy"] = "*"
    try:
        yield
    finally:
        if before is None:
            del os.environ["no_proxy"]
        else:
            os.environ["no_proxy"] = before
