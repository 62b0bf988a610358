"""Compare calls for 100,000 end users with calls for one, and calls beside a dead span collector with none.

Both servers get the same number of calls, each a new conversation.
"""

import argparse
import asyncio
import contextlib
import socket
import statistics
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path

import aiohttp

from benchmarks.baselines import running
from benchmarks.traffic import conclude, failed, round_trip, session, small
from proxy.server.process import loop_factory
from tests.support.processes import Pleat

_CLIENTS, _ROUNDS, _TIMED_CALLS = 16, 10, 200
_MOST_RATIO = 1.2
_CACHE_BYTES = 16 * 2**20  # so that the caches are full, and the memory can be level, within the run
_numbers = count()


class Target:
    def __init__(self, pleat: Pleat, end_user: Callable[[int], str]) -> None:
        self.pleat, self._end_user, self._calls = pleat, end_user, count()
        self.times_ms: list[float] = []
        self.memory_mb: list[float] = []

    async def call(self, http: aiohttp.ClientSession) -> float:
        body = small(next(_numbers))[:-1] + b',"user":"%s"}' % self._end_user(next(self._calls)).encode()
        return (await round_trip(http, self.pleat.origin, body))[0]

    async def play_round(self, http: aiohttp.ClientSession, calls: int) -> None:
        async def client() -> None:
            for _ in range((calls - _TIMED_CALLS) // _CLIENTS + 1):
                await self.call(http)

        await asyncio.gather(*(client() for _ in range(_CLIENTS)))
        await asyncio.sleep(1)
        self.times_ms += [await self.call(http) for _ in range(_TIMED_CALLS)]
        await asyncio.sleep(1)
        self.memory_mb.append(self.pleat.memory_mb())


async def compare(title: str, base: Target, other: Target, calls: int) -> list[str]:
    async with base.pleat, other.pleat, session() as http:
        started = [target.pleat.cpu_seconds() for target in (base, other)]
        for _ in range(_ROUNDS):
            for target in (base, other):
                await target.play_round(http, calls // _ROUNDS)
        cpu = [target.pleat.cpu_seconds() - at for target, at in zip((base, other), started, strict=True)]
    times = [statistics.median(target.times_ms) for target in (base, other)]
    half, end = other.memory_mb[_ROUNDS // 2 - 1], other.memory_mb[-1]
    print(
        f"{title}: round trip {times[1]:.2f} ms ({times[1] / times[0]:.2f}x), "
        f"CPU {1000 * cpu[1] / calls:.2f} ms a call ({cpu[1] / cpu[0]:.2f}x), "
        f"memory {half:.0f} MB halfway and {end:.0f} MB at the end ({end / base.memory_mb[-1]:.2f}x)"
    )
    return failed(
        {
            f"{title}: a call is slower": times[1] <= _MOST_RATIO * times[0],
            f"{title}: a call takes more CPU": cpu[1] <= _MOST_RATIO * cpu[0],
            f"{title}: memory grows": end <= 1.1 * half,
        }
    )


async def main(calls: int) -> list[str]:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream = f"{await stack.enter_async_context(running())}/v1"

        def target(end_user: Callable[[int], str], **settings: object) -> Target:
            data_dir = folder / str(next(_numbers))
            return Target(Pleat(upstream, data_dir, cache_bytes=_CACHE_BYTES, **settings), end_user)

        problems, one, many = [], "customer".format, "customer-{}".format
        capped = {"budgets": {"each": {"usd": 10**5, "per": "end_user", "period": "month"}}}
        for title, settings in (("end users", {}), ("end users, each with a budget", capped)):
            problems += await compare(
                f"{calls:,} {title}", target(one, **settings), target(many, **settings), calls
            )

        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        collector, traced = f"http://127.0.0.1:{silent.getsockname()[1]}", target(one)
        traced.pleat.prelude = f"import os; os.environ['OTEL_EXPORTER_OTLP_ENDPOINT'] = {collector!r}\n"
        return problems + await compare("spans to a dead collector", target(one), traced, calls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--end-users", type=int, default=100_000)
    with asyncio.Runner(loop_factory=loop_factory()) as runner:
        conclude(runner.run(main(parser.parse_args().end_users)))
