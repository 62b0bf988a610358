"""How soon `pleat stop` and `pleat resume` hold on every worker and replica.

    python -m benchmarks.stops [--rounds 5]

Agents call every 0.4 seconds, each on a connection of its own, so that every worker has some. A change
holds once the last of them has met it. That is timed from the real command's start, and from its output.
It needs PostgreSQL's programs, and starts a cluster of its own.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.processes import Pleat, conclude, failed, without_settings
from proxy.history.message import Message, Role
from proxy.simulator import Client, Simulator
from tests.support.postgres import Cluster, find_binaries

_AGENTS_PER_WORKER = 6
_PAUSE_SECONDS = 0.4
_LIMIT_SECONDS = 2.0
_LONGEST_SECONDS = 60
_STATUSES = {"stop": 429, "resume": 200}


class _Agent:
    """Calls on and on, and notes each change of the status that it gets."""

    def __init__(self) -> None:
        self.status, self.since, self.changes = 0, 0.0, 0

    async def keep_calling(self, server: Pleat) -> None:
        async with Client(f"{server.origin}/t/nightly/v1") as client:
            while True:
                status = (await client.send([Message(Role.USER, ("Hello",))])).status
                if status != self.status:
                    self.status, self.since, self.changes = status, time.monotonic(), self.changes + 1
                await asyncio.sleep(_PAUSE_SECONDS)


async def _all_have(agents: list[_Agent], status: int) -> float:
    """When the last of them got it."""
    async with asyncio.timeout(_LONGEST_SECONDS):
        while any(agent.status != status for agent in agents):
            await asyncio.sleep(0.02)
    return max(agent.since for agent in agents)


async def _seconds_to_hold(verb: str, server: Pleat, agents: list[_Agent]) -> tuple[float, float]:
    """From the command's start, and from its output."""
    environment = without_settings()
    flags = ["--data-dir", str(server.given["data_dir"]), "--database", server.given.get("database", "")]
    started = time.monotonic()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "proxy", verb, "--tag", "nightly", *flags),
        env=environment,
        stdout=asyncio.subprocess.PIPE,
    )
    await process.stdout.readline()
    printed = time.monotonic()
    await process.communicate()
    assert process.returncode == 0, f"pleat {verb} failed"
    held = await _all_have(agents, _STATUSES[verb])
    return held - started, held - printed


async def measure(case: str, rounds: int, replicas: int, workers: int, **settings: str) -> list[str]:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        provider = await stack.enter_async_context(Simulator(recording=False))
        servers = [Pleat(provider.url, folder / str(n), workers=workers, **settings) for n in range(replicas)]
        await asyncio.gather(*map(stack.enter_async_context, servers))
        agents = [_Agent() for _ in range(replicas * workers * _AGENTS_PER_WORKER)]
        calling = [
            asyncio.create_task(one.keep_calling(servers[n % replicas])) for n, one in enumerate(agents)
        ]
        await _all_have(agents, _STATUSES["resume"])
        times = [await _seconds_to_hold(verb, servers[0], agents) for verb in [*_STATUSES] * rounds]
        for task in calling:
            task.cancel()
        for server in servers:
            server.process.terminate()
            await server.process.wait()
    whole, spread = zip(*times, strict=True)
    print(
        f"{case}: after the command's output, median {median(spread):.2f} s and at most {max(spread):.2f} s; "
        f"after its start, {median(whole):.2f} and {max(whole):.2f} s"
    )
    return failed(
        {
            f"{case}: a change took {max(spread):.2f} s": max(spread) < _LIMIT_SECONDS,
            f"{case}: a change did not last": all(agent.changes == 1 + len(times) for agent in agents),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, binaries = parser.parse_args().rounds, find_binaries()
    if not binaries:
        parser.error("PostgreSQL is not installed")
    problems = asyncio.run(measure("Three workers on SQLite", rounds, 1, 3))
    with Cluster(binaries) as cluster:
        case = "Two replicas of two workers on PostgreSQL"
        problems += asyncio.run(measure(case, rounds, 2, 2, database=cluster.new_database()))
    conclude(problems)


if __name__ == "__main__":
    main()
