"""kill -9 at random moments under load. Every call that its client received whole must have one row.

    python -m benchmarks.kills [--kills 20] [--seed 0] [--database URL]

Agents on all three formats, streamed and not, run against the simulated provider, with a threshold so low
that summaries and checkpoints are being written too. Every fifth kill is followed by one during start-up.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import sqlite3
import tempfile
from pathlib import Path

import aiohttp

from benchmarks.processes import Pleat, conclude, failed, ledger_problems
from proxy.simulator import APIS, Client, Simulator, coding_run

_AGENTS = 18
_LONGEST_SECONDS = 1200


class _Load:
    def __init__(self, url: str) -> None:
        self._url, self._numbers = url, itertools.count()
        self.completed: list[str] = []
        self.errors: list[str] = []
        self.cut_off = 0

    async def agent(self, number: int) -> None:
        async with Client(self._url, api=APIS[number % 3], stream=number % 2 == 0) as client:
            while True:
                run = coding_run(20, seed=next(self._numbers), file_functions=6)
                for history in run.histories():
                    await self._call(client, client.body(history, run.tools))

    async def _call(self, client: Client, body: dict[str, object]) -> None:
        while True:
            tag = f"call-{next(self._numbers)}"
            try:
                answer = await client.post(body, headers={"x-pleat-tag": tag})
            except aiohttp.ClientError as fault:
                self.cut_off += not isinstance(fault, aiohttp.ClientConnectorError)
                await asyncio.sleep(0.05)
            else:
                self.errors += filter(None, [answer.error])
                self.completed.append(tag)
                return


async def run(folder: Path, kills: int, seed: int = 0, database: str = "", seconds: float = 4) -> list[str]:
    """Each process lives for up to `seconds` after its first calls."""
    chance, shared = random.Random(seed), {"database": database} if database else {}
    async with (
        Simulator(recording=False) as provider,
        Pleat(provider.url, folder / "data", threshold=3000, **shared) as pleat,
    ):
        load = _Load(pleat.url)
        agents = [asyncio.create_task(load.agent(number)) for number in range(_AGENTS)]
        for number in range(1, kills + 1):
            before = len(load.completed)
            while len(load.completed) < before + _AGENTS:
                await asyncio.sleep(0.01)
            await asyncio.sleep(chance.uniform(0, seconds))
            await pleat.kill()
            if number % 5 == 0:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(pleat.start(), chance.uniform(0.2, 1.5))
                await pleat.kill()
            if number < kills:
                await pleat.start(loaded=False)  # raises if the store does not open
        for agent in agents:
            agent.cancel()
        await asyncio.wait(agents)
    rows = pleat.rows()
    print(
        f"{kills} kills; {len(load.completed):,} calls completed and {load.cut_off} were cut off; "
        f"{sum(row.purpose == 'client' for row in rows):,} rows for calls "
        f"and {sum(row.purpose == 'summary' for row in rows)} for summaries"
    )
    return ledger_problems(rows, load.completed) + failed(
        {
            "no kill met an open call": load.cut_off,
            f"calls failed: {load.errors[:3]}": not load.errors,
            f"Pleat logged faults: {pleat.faults()[:3]}": not pleat.faults(),
            "some rows have no price": all(row.cost_nanos is not None for row in rows),
            "the database is damaged": database or _is_sound(folder / "data" / "pleat.db"),
        }
    )


def _is_sound(path: Path) -> bool:
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--database", default="", help="an empty PostgreSQL database, in place of SQLite")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="pleat-kills-") as folder:
        work = run(Path(folder), asked.kills, asked.seed, asked.database)
        conclude(asyncio.run(asyncio.wait_for(work, _LONGEST_SECONDS)))


if __name__ == "__main__":
    main()
