"""Scripted agent runs through the real proxy, with its default settings."""

import asyncio
import random
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import accumulate

from proxy.history.message import Message, Role
from proxy.jsonio import JsonObject
from proxy.replay.comparison import checkpoints, compared
from proxy.replay.logs.saved import Log
from proxy.replay.offline import offline_proxy
from proxy.replay.playback import Playback, PlaybackTotals
from proxy.replay.pricing import SimulatedPricing
from proxy.server.token_file import sign_in_address, token_of
from proxy.settings import Settings, load_settings
from proxy.simulator import Api, coding_run
from proxy.spend.ledger import open_ledger
from proxy.spend.money import usd
from proxy.store import Scope

_RUNS: tuple[tuple[str, str, Api, int], ...] = (
    ("exact-amounts", "gpt-5.4", "chat", 160),
    ("refund-rounding", "claude-sonnet-4-6", "messages", 70),
    ("tariff-tests", "gpt-5.4-mini", "responses", 30),
)
_REQUESTS = {
    "exact-amounts": "Move the shop from floats to exact amounts.",
    "refund-rounding": "Refunds are a cent short. Find out why.",
    "tariff-tests": "Get the tariff tests passing again.",
}
_PAUSE_SECONDS = (4, 40)
_LEDGER_WAIT_SECONDS = 5


@dataclass(frozen=True)
class Demo:
    """The demo's figures, and where its dashboard is."""

    result: JsonObject
    dashboard_url: str


def demo_logs() -> list[Log]:
    logs = []
    for seed, (name, model, api, turns) in enumerate(_RUNS):
        run, pauses = coding_run(turns, seed), random.Random(seed)
        run.messages[1] = Message(Role.USER, (f"{_REQUESTS[name]} {run.messages[1].text}",))
        log = Log(name, run.messages, run.tools, model, api)
        times = accumulate(pauses.uniform(*_PAUSE_SECONDS) for _ in log.replies)
        log.seconds = dict(zip(log.replies, times, strict=True))
        logs.append(log)
    return logs


@asynccontextmanager
async def running_demo(logs: list[Log], port: int, on_call: Callable[[], None]) -> AsyncIterator[Demo]:
    """Plays each log twice, without Pleat and with it. The proxy then serves until the block ends."""
    settings = load_settings(environ={})
    playback = Playback(settings, SimulatedPricing(settings), time.time(), on_call)
    async with playback.provider as provider:
        direct = [await playback.direct(log) for log in logs]
        # The runs end now, so that the dashboard shows them as the last few hours.
        playback.now = time.time() - sum(sum(log.pauses_seconds()) for log in logs)
        provider.strict = True
        async with offline_proxy(
            settings, provider.url, playback.clock, port=port, transcripts=True
        ) as proxy:
            proxied = [await playback.through(proxy, log) for log in logs]
            total = PlaybackTotals.of(proxied)
            rows = [
                {"log": log.name, "model": log.model, "checkpoints": checkpoints(behind)}
                | compared(alone, behind)
                for log, alone, behind in zip(logs, direct, proxied, strict=True)
            ]
            ledger_nanos = await asyncio.to_thread(_booked_nanos, proxy.settings, total)
            result = {
                "totals": compared(PlaybackTotals.of(direct), total),
                "logs": rows,
                "ledger_usd": usd(ledger_nanos),
            }
            yield Demo(result, sign_in_address(proxy.origin, token_of(proxy.settings)))


def _booked_nanos(settings: Settings, total: PlaybackTotals) -> int:
    """What the ledger says the calls cost. It waits for their rows, which come a moment after them."""
    deadline = time.monotonic() + _LEDGER_WAIT_SECONDS
    while True:
        with open_ledger(settings) as store, store.read() as reader:
            sums = reader.totals(Scope())
        if sums.calls >= total.calls or time.monotonic() > deadline:
            return sums.cost_nanos
        time.sleep(0.05)


async def until_stopped() -> None:
    """Wait for Ctrl-C or a closed terminal, and return, so that the temporary folder is still removed."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    await stopped.wait()
