"""Time whole round trips through Pleat, beside a direct call, a bare relay and any other proxy.

Another proxy must be running already, with http://127.0.0.1:PORT/v1 (see --provider-port) as its upstream.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import aiohttp

from benchmarks.baselines import running
from benchmarks.traffic import Run, round_trip, session, small
from proxy.server.process import loop_factory
from tests.support.processes import Pleat

_CLIENTS, _LOAD_SECONDS = 32, 3
_TURN = 10  # calls that each target gets in a row, so that a slow spell of the machine hits them all


async def medians(
    http: aiohttp.ClientSession, origins: dict[str, str], bodies: Iterable[bytes]
) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in origins}
    bodies = list(bodies)
    for at in range(0, len(bodies), _TURN):
        for name, origin in origins.items():
            times[name] += [(await round_trip(http, origin, body))[0] for body in bodies[at : at + _TURN]]
    return {name: statistics.median(found) for name, found in times.items()}


async def first_sights(http: aiohttp.ClientSession, origins: dict[str, str], run: Run) -> dict[str, float]:
    rounds = []
    for number in range(7):
        rounds.append(await medians(http, origins, [run.body(0, f"new{number}")]))
        await asyncio.sleep(0.3)  # Pleat counts these after forwarding them
    return {name: statistics.median(found[name] for found in rounds) for name in origins}


async def calls_a_second(http: aiohttp.ClientSession, origin: str) -> float:
    started, done = time.monotonic(), 0

    async def client(number: int) -> None:
        nonlocal done
        while time.monotonic() < started + _LOAD_SECONDS:
            await round_trip(http, origin, small(10**6 * number + done))
            done += 1

    await asyncio.gather(*map(client, range(1, _CLIENTS + 1)))
    return done / (time.monotonic() - started)


async def compare(options: argparse.Namespace) -> None:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        origins = {"direct": await stack.enter_async_context(running(port=options.provider_port))}
        origins["relay"] = await stack.enter_async_context(running(origins["direct"]))
        upstream = f"{origins['direct']}/v1"
        pleat = await stack.enter_async_context(Pleat(upstream, folder / "data"))
        budgets = {"day": {"usd": 10**6, "period": "day"}, "run": {"usd": 1000, "per": "conversation"}}
        capped = await stack.enter_async_context(Pleat(upstream, folder / "capped", budgets=budgets))
        origins |= {"pleat": pleat.origin, "+budgets": capped.origin}
        origins |= {
            name: url.rstrip("/").removesuffix("/v1")
            for name, url in (p.split("=", 1) for p in options.proxy)
        }
        http, run = await stack.enter_async_context(session()), Run(400_000, 60)
        await medians(http, origins, map(small, range(-50, 0)))
        figures = {
            "1 kB, ms": await medians(http, origins, map(small, range(500))),
            "200 chunks, ms": await medians(http, origins, (small(n, stream=True) for n in range(500, 600))),
            "first sight, ms": await first_sights(http, origins, run),
            "agent call, ms": await medians(http, origins, run.bodies()),
            "1 kB calls/s": {name: await calls_a_second(http, origin) for name, origin in origins.items()},
        }
        print(f"Tokenizer: {(await pleat.health())['tokenizer']}. Memory: {pleat.memory_mb():.0f} MB.")
    print(f"{'':16}" + "".join(f"{name:>18}" for name in origins))
    for title, row in figures.items():
        print(
            f"{title:16}" + "".join(f"{value:10.2f} ({value / row['relay']:4.2f}x)" for value in row.values())
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--proxy", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--provider-port", type=int, default=0, metavar="PORT")
    with asyncio.Runner(loop_factory=loop_factory()) as runner:
        runner.run(compare(parser.parse_args()))
