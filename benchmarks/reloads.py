"""Reload under load. No call may fail, and each reload must reach every worker.

    python -m benchmarks.reloads [--reloads 20] [--workers 3]

Agents on all formats, streamed and not, run with a threshold so low that they are compacted. Each reload, by
`pleat reload`'s way and by SIGHUP in turn, changes the upstream, a price, a budget, the threshold and a key.
Every fifth is preceded by a bad file.
"""

import argparse
import asyncio
import itertools
import signal
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.processes import Pleat, children, conclude, failed, ledger_problems
from proxy.reload_mail import ask_to_reload
from proxy.simulator import APIS, Client, Simulator, coding_run

_AGENTS = 9
_STEADY_KEY = "the agents' own key"
_PROBES_PER_WORKER = 5
_LONGEST_SECONDS = 600


def _settings(number: int, upstream: str) -> str:
    return f"""upstream = "{upstream}"
threshold = {3000 + 100 * number}
client_keys = {{ agents = "{_STEADY_KEY}", probe = "probe-key-{number}" }}
budgets.all.usd = {100_000 + number}
models."*" = {{ input_usd_per_mtok = {1 + number}, output_usd_per_mtok = 1 }}
"""


class _Load:
    def __init__(self, url: str) -> None:
        self._url, self._numbers = url, itertools.count()
        self.completed: list[str] = []
        self.errors: list[str] = []
        self.ending = False

    async def agent(self, number: int) -> None:
        async with Client(self._url, api=APIS[number % 3], stream=number % 2 == 0) as client:
            while True:
                run = coding_run(20, seed=next(self._numbers), file_functions=6)
                for history in run.histories():
                    if self.ending:
                        return
                    await self._call(client, client.body(history, run.tools))

    async def _call(self, client: Client, body: dict[str, object]) -> None:
        tag = f"call-{next(self._numbers)}"
        try:
            answer = await client.post(body, headers={"x-pleat-tag": tag, "x-pleat-key": _STEADY_KEY})
        except aiohttp.ClientError as fault:
            self.errors.append(repr(fault))
        else:
            self.errors += filter(None, [answer.error])
            self.completed.append(tag)


async def _refusals_of_key(pleat: Pleat, number: int, tries: int) -> int:
    """Each try has a connection of its own, so together they reach every worker, most likely."""
    refused = 0
    for _ in range(tries):
        async with aiohttp.request(
            "GET", f"{pleat.url}/models", headers={"x-pleat-key": f"probe-key-{number}"}
        ) as reply:
            refused += reply.status == 401 and b"client_keys" in await reply.read()
    return refused


async def _by_command(data_dir: Path) -> str:
    """Why the reload failed, if it did."""
    (outcome,) = await asyncio.to_thread(ask_to_reload, data_dir, _LONGEST_SECONDS)
    assert outcome, "the server did not answer"
    return outcome.error


async def _by_signal(pleat: Pleat) -> None:
    def done() -> int:
        return pleat.log_path.read_text().count("the settings were reloaded")

    before = done()
    pleat.process.send_signal(signal.SIGHUP)
    while done() == before:
        await asyncio.sleep(0.05)


async def run(folder: Path, reloads: int, workers: int) -> list[str]:
    file, data_dir = folder / "pleat.toml", folder / "data"
    async with Simulator(recording=False) as even, Simulator(recording=False) as odd:
        providers, pleat = (even, odd), Pleat("", data_dir, config=file, workers=workers)
        file.write_text(_settings(0, even.url))
        async with pleat:
            load, processes = _Load(pleat.url), children(pleat.process.pid)
            agents = [asyncio.create_task(load.agent(number)) for number in range(_AGENTS)]
            stale, bad_accepted, seconds = 0, 0, []
            for number in range(1, reloads + 1):
                before = len(load.completed) + len(load.errors)
                while len(load.completed) + len(load.errors) < before + 2 * _AGENTS:
                    await asyncio.sleep(0.02)
                if number % 5 == 0:
                    file.write_text("threshold = [")
                    bad_accepted += not await _by_command(data_dir)
                file.write_text(_settings(number, providers[number % 2].url))
                started = time.monotonic()
                error = await (_by_command(data_dir) if number % 2 else _by_signal(pleat))
                assert not error, error
                seconds.append(time.monotonic() - started)
                stale += await _refusals_of_key(pleat, number, _PROBES_PER_WORKER * workers)
            load.ending = True
            await asyncio.gather(*agents)
            same_processes = children(pleat.process.pid) == processes
            pleat.process.terminate()
            await pleat.process.wait()
    rows = pleat.rows()
    summaries = sum(row.purpose == "summary" for row in rows)
    print(
        f"{reloads} reloads of {workers} workers, {median(seconds):.2f} s each: {len(load.completed)} calls, "
        f"{summaries} summaries, {len(load.errors)} failed"
    )
    return ledger_problems([row for row in rows if row.tag], load.completed) + failed(
        {
            f"calls failed: {load.errors[:3]}": not load.errors,
            f"a new key was refused {stale} times": not stale,
            "a bad file was accepted": not bad_accepted,
            "an upstream got no call": all(provider.requests_seen > _AGENTS for provider in providers),
            "a worker was replaced": same_processes,
            f"Pleat logged faults: {pleat.faults()[:1]}": not pleat.faults(),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--reloads", type=int, default=20)
    parser.add_argument("--workers", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = run(Path(folder), arguments.reloads, arguments.workers)
        conclude(asyncio.run(asyncio.wait_for(work, _LONGEST_SECONDS)))


if __name__ == "__main__":
    main()
