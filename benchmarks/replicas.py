"""Three replicas behind round-robin on one PostgreSQL, against one process; then the same with failures.

    python -m benchmarks.replicas [LOG or FOLDER ...] [--threshold 30000]

The logs are played call by call against the simulated provider. Without any, scripted runs are played.
In the last round one replica is killed and later started again, and PostgreSQL is crashed and restarted.
It needs PostgreSQL's programs, and starts a cluster of its own.
"""

import argparse
import asyncio
import contextlib
import itertools
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import aiohttp

from benchmarks.processes import Pleat, conclude, failed, ledger_problems
from proxy import jsonio
from proxy.replay.logs import saved
from proxy.replay.logs.reader import Flaw, SavedConversation, Wanted
from proxy.simulator import APIS, Answer, Client, Received, Reply, Simulator, coding_run, stand_in_summary
from tests.support.postgres import Cluster, find_binaries

_AGENTS = 6
_LONGEST_SECONDS = 3000


def scripted_logs(count: int, turns: int) -> list[SavedConversation]:
    runs = [coding_run(turns, seed) for seed in range(count)]
    return [
        SavedConversation(f"run-{n}", run.messages, run.tools, api=APIS[n % 3]) for n, run in enumerate(runs)
    ]


class _Round:
    """One playing of all the logs. Like a load balancer, it passes over a replica that is down."""

    def __init__(self, provider: Simulator, replicas: list[Pleat], logs: list[SavedConversation]) -> None:
        self._replicas, self._logs = replicas, sorted(logs, key=lambda log: len(log.messages))
        self._numbers = itertools.count()
        self._replies: dict[str, Reply] = {}
        self._forwarded: dict[str, bytes] = {}
        self.calls = sum(len(log.replies) for log in logs)
        self.summaries = self.compared = 0
        self.database_down = False
        """It is, or was so lately that the replicas' own checkpoints may still differ."""
        self.completed: list[str] = []
        self.open_at: dict[str, Pleat] = {}
        self.cut_off: list[str] = []
        self.errors: list[str] = []
        provider.script, provider.summary_script = self._reply, self._summary

    async def play(self) -> None:
        await asyncio.gather(*(self._agent() for _ in range(_AGENTS)))
        await asyncio.sleep(1)  # for the last summaries

    def _reply(self, received: Received) -> Reply:
        self._forwarded[received.credential] = received.raw
        return self._replies[received.credential]

    def _summary(self, received: Received) -> Reply:
        self.summaries += 1
        return stand_in_summary(received)

    async def _agent(self) -> None:
        while self._logs:
            log = self._logs.pop()
            turns, key = itertools.cycle(self._replicas), f"made-up-key-{len(self._logs)}"
            async with Client("", log.api, log.model, stream=len(self._logs) % 2 == 0, key=key) as client:
                for at in log.replies:
                    self._replies[key] = Reply(log.messages[at].text, log.messages[at].calls)
                    body = jsonio.dumps(client.body(log.messages[:at], log.tools))
                    await self._call(client, body, turns.__next__)
                await self._compare(client, body, turns.__next__)

    async def _compare(self, client: Client, body: bytes, choose: Callable[[], Pleat]) -> None:
        """The last request goes to three replicas more. Only a new checkpoint may change its bytes."""
        for _ in range(3):
            before, answer = self._forwarded[client.key], await self._call(client, body, choose)
            if not (answer.headers["x-pleat-compaction"].startswith("compacted") or self.database_down):
                self.compared += 1
                if before != self._forwarded[client.key]:
                    self.errors.append("replicas forwarded different bytes")

    async def _call(self, client: Client, body: bytes, choose: Callable[[], Pleat]) -> Answer:
        while True:
            replica, tag = choose(), f"call-{next(self._numbers)}"
            if not replica.serving:
                continue
            client.url, self.open_at[tag] = replica.url, replica
            try:
                answer = await client.post(body, headers={"x-pleat-tag": tag})
            except aiohttp.ClientError:
                self.cut_off.append(tag)
                continue
            finally:
                del self.open_at[tag]
            self.errors += filter(None, [answer.error])
            self.completed.append(tag)
            return answer

    async def until(self, share: float) -> None:
        while len(self.completed) < share * self.calls:
            await asyncio.sleep(0.005)


async def _break_things(playing: _Round, victim: Pleat, cluster: Cluster) -> list[str]:
    """Returns the calls that the killed replica had open."""
    await playing.until(0.25)
    while victim not in playing.open_at.values():
        await asyncio.sleep(0.001)
    doomed = [tag for tag, replica in playing.open_at.items() if replica is victim]
    await victim.kill()
    await playing.until(0.45)
    playing.database_down = True  # each replica now compacts by itself
    await asyncio.to_thread(cluster.stop, "immediate")
    try:
        await playing.until(0.6)
    finally:
        await asyncio.to_thread(cluster.start)
    await victim.start()
    await playing.until(0.85)
    playing.database_down = False
    return doomed


async def play(
    folder: Path,
    cluster: Cluster,
    logs: list[SavedConversation],
    threshold: int,
    *,
    count: int,
    failures: bool = False,
) -> tuple[int, list[str]]:
    """The number of summaries, and the problems. Each replica has a data folder of its own."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    settings = {"database": cluster.new_database(), "threshold": threshold}
    async with contextlib.AsyncExitStack() as stack:
        # Real logs hold unanswered calls and other oddities that their providers took.
        provider = await stack.enter_async_context(
            Simulator(strict=False, recording=False, cuts_replies=False)
        )
        replicas = [Pleat(provider.url, folder / f"replica-{n}", **settings) for n in range(count)]
        await asyncio.gather(*map(stack.enter_async_context, replicas))  # so they also migrate together
        playing = _Round(provider, replicas, logs)
        breaking = _break_things(playing, replicas[0], cluster) if failures else asyncio.sleep(0, [])
        _, doomed = await asyncio.gather(playing.play(), breaking)
        # The replicas themselves must write what waited; a report would do it for them.
        while any(folder.glob("*/journal*/*.jsonl")):
            await asyncio.sleep(0.1)
    rows, faults = replicas[0].rows(), [line for replica in replicas for line in replica.faults()]
    booked = Counter(row.purpose for row in rows)
    print(
        f"{count} {'with failures' if failures else 'undisturbed'}: {len(playing.completed):,} calls, "
        f"{len(playing.cut_off)} cut off, {booked['client']:,} rows; {playing.summaries} summaries, "
        f"{booked['summary']} rows; {playing.compared} requests compared",
        flush=True,
    )
    return playing.summaries, ledger_problems(rows, playing.completed) + failed(
        {
            f"calls failed: {Counter(playing.errors)}": not playing.errors,
            "calls were cut off that the killed replica did not have": set(playing.cut_off) <= set(doomed),
            "summaries have no row": failures or booked["summary"] == playing.summaries,
            f"Pleat logged faults: {faults[:3]}": not faults,
        }
    )


async def run(folder: Path, cluster: Cluster, logs: list[SavedConversation], threshold: int) -> list[str]:
    alone, first = await play(folder, cluster, logs, threshold, count=1)
    together, second = await play(folder, cluster, logs, threshold, count=3)
    _, third = await play(folder, cluster, logs, threshold, count=3, failures=True)
    alike = alone and abs(together - alone) <= 0.1 * alone
    return first + second + third + failed({f"{together} summaries against {alone}": alike})


def _read(paths: list[Path]) -> list[SavedConversation]:
    logs = []
    for path in paths:
        for file in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
            for found in saved.READER.read(file, Wanted()):
                if isinstance(found, Flaw):
                    print(f"Left out of {file}: {found.problem}", file=sys.stderr)
                elif found.saved not in logs:
                    logs.append(found.saved)
    return logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--threshold", type=int, default=30_000)
    asked = parser.parse_args()
    logs, binaries = _read(asked.logs) if asked.logs else scripted_logs(9, 160), find_binaries()
    if not logs or not binaries:
        parser.error("none of these is a log" if binaries else "PostgreSQL is not installed")
    print(f"{len(logs)} conversations, {sum(len(log.replies) for log in logs):,} replies")
    with tempfile.TemporaryDirectory(prefix="pleat-replicas-") as folder, Cluster(binaries) as cluster:
        work = run(Path(folder), cluster, logs, asked.threshold)
        conclude(asyncio.run(asyncio.wait_for(work, _LONGEST_SECONDS)))


if __name__ == "__main__":
    main()
