"""Three replicas behind round-robin on one PostgreSQL: beside one process, and while things fail."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable

import aiohttp

from proxy import jsonio
from proxy.simulator import (
    APIS,
    Answer,
    Client,
    Received,
    ScriptedReply,
    Simulator,
    coding_run,
    stand_in_summary,
)
from tests.stress.load import PATIENCE_SECONDS
from tests.support.postgres import Cluster
from tests.support.processes import Pleat
from tests.support.proxy import eventually


class _Round:
    """One playing of some scripted runs. Like a load balancer, it passes over a replica that is down."""

    def __init__(self, provider, replicas, runs):
        self._replicas, self._numbers = replicas, itertools.count()
        self._runs = {f"made-up-key-{number}": run for number, run in enumerate(runs)}
        self._forwarded: dict[str, bytes] = {}
        self.calls = sum(len(list(run.histories())) for run in runs)
        self.summaries = self.compared = 0
        self.database_down = False
        """It is, or was so lately that the replicas' own checkpoints may still differ."""
        self.completed: list[str] = []
        self.open_at: dict[int, Pleat] = {}
        self.cut_off: list[int] = []
        self.errors: list[str] = []
        provider.script, provider.summary_script = self._reply, self._summary

    async def play(self) -> None:
        await asyncio.gather(*(self._agent(number, key) for number, key in enumerate(self._runs)))

    def _reply(self, received: Received) -> ScriptedReply:
        self._forwarded[received.credential] = received.raw
        return self._runs[received.credential].script(received)

    def _summary(self, received: Received) -> ScriptedReply:
        self.summaries += 1
        return stand_in_summary(received)

    async def _agent(self, number: int, key: str) -> None:
        run, turns = self._runs[key], itertools.cycle(self._replicas)
        async with Client("", APIS[number % 3], stream=number % 2 == 0, key=key) as client:
            for history in run.histories():
                body = jsonio.dumps(client.body(history, run.tools))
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
            replica, number = choose(), next(self._numbers)
            if not replica.serving:
                continue
            client.url, self.open_at[number] = replica.url, replica
            try:
                answer = await client.post(body)
            except aiohttp.ClientError:
                self.cut_off.append(number)
                continue
            finally:
                del self.open_at[number]
            self.errors += filter(None, [answer.error])
            self.completed.append(answer.headers["x-pleat-call-id"])
            return answer

    async def until(self, share: float) -> None:
        while len(self.completed) < share * self.calls:
            await asyncio.sleep(0.005)


async def _break_things(playing: _Round, victim: Pleat, cluster: Cluster) -> list[int]:
    """Returns the calls that the killed replica had open."""
    await playing.until(0.25)
    while victim not in playing.open_at.values():
        await asyncio.sleep(0.001)
    doomed = [number for number, replica in playing.open_at.items() if replica is victim]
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


async def _play(folder, cluster, size, seed, *, count, failures=False):
    """Returns the number of summaries. Each replica has a data folder of its own."""
    folder.mkdir()
    runs = [coding_run(size(30, 160), seed + number) for number in range(size(3, 9))]
    settings = {"database": cluster.new_database(), "threshold": size(8000, 30_000)}
    async with asyncio.timeout(PATIENCE_SECONDS), contextlib.AsyncExitStack() as stack:
        provider = await stack.enter_async_context(Simulator(recording=False))
        replicas = [Pleat(provider.url, folder / f"replica-{n}", **settings) for n in range(count)]
        await asyncio.gather(*map(stack.enter_async_context, replicas))  # so they also migrate together
        playing = _Round(provider, replicas, runs)
        breaking = _break_things(playing, replicas[0], cluster) if failures else asyncio.sleep(0, [])
        _, doomed = await asyncio.gather(playing.play(), breaking)
        # The replicas themselves must write what waited; a report would do it for them.
        await eventually(lambda: not any(folder.glob("*/journal*/*.jsonl")), PATIENCE_SECONDS)
        for replica in replicas:  # a summary that is still being written gets its row
            replica.process.terminate()
            await replica.process.wait()
    rows = replicas[0].rows()
    print(f"{folder.name}: {len(playing.completed):,} calls, {playing.summaries} summaries")
    booked = {row.id for row in rows if row.purpose == "client"}
    assert booked >= set(playing.completed) and len(booked) <= len(playing.completed) + len(playing.cut_off)
    assert not playing.errors and set(playing.cut_off) <= set(doomed)
    assert failures or (
        playing.compared and sum(row.purpose == "summary" for row in rows) == playing.summaries
    )
    assert not [line for replica in replicas for line in replica.faults()]
    return playing.summaries


async def test_three_replicas_buy_as_many_summaries_as_one(tmp_path, postgres, size, seed):
    alone = await _play(tmp_path / "alone", postgres, size, seed, count=1)
    together = await _play(tmp_path / "together", postgres, size, seed, count=3)
    # Whether a run's last summary is begun can depend on timing.
    assert alone and abs(together - alone) <= size(3, 0.1 * alone)


async def test_only_a_killed_replicas_open_calls_fail_when_postgres_crashes_too(
    tmp_path, postgres, size, seed
):
    await _play(tmp_path / "failing", postgres, size, seed, count=3, failures=True)
