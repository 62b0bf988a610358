"""Replicas on one PostgreSQL, each with a data folder of its own."""

import asyncio
from decimal import Decimal
from itertools import cycle

import pytest

from proxy.simulator import Tariff
from tests.support.histories import TOOLS, agent_run, compactions, growing, play
from tests.support.proxy import eventually


@pytest.fixture
def start_replicas(start_proxy, postgres, tmp_path):
    async def start(**settings):
        settings["database"] = postgres.new_database()
        return [await start_proxy(data_dir=tmp_path / f"replica-{n}", **settings) for n in range(3)]

    return start


async def test_behind_round_robin_each_prompt_extends_the_last(start_replicas, start_proxy, provider):
    async def summaries_for(proxies):
        provider.received.clear()
        earlier = []
        for proxy, history in zip(cycle(proxies), growing(agent_run(21)), strict=False):
            response = await proxy.chat(history, tools=TOOLS)
            forwarded = provider.calls[-1].body["messages"]
            assert compactions([response]) or forwarded[: len(earlier)] == earlier
            earlier = forwarded
            await proxy.summaries_done()
        return len(provider.summaries)

    # The run ends between two summaries, since each process calibrates its own counts.
    alone = await summaries_for([await start_proxy(threshold=4000)])
    assert await summaries_for(await start_replicas(threshold=4000)) == alone >= 2


async def test_replicas_that_race_buy_one_summary_and_send_the_same_bytes(start_replicas, provider):
    replicas = await start_replicas(threshold=3000)
    await asyncio.gather(*(play(replica, agent_run(12), start=-1) for replica in replicas * 2))
    assert len(provider.summaries) == len({seen.raw for seen in provider.calls}) == 1
    assert provider.calls[0].tokens < 3000
    await eventually(lambda: len(replicas[0].rows()) == 7)


async def test_a_replica_that_dies_holding_a_job_blocks_no_one(start_proxy, spawn_proxy, postgres, provider):
    async def hang_once(request, received):
        if provider.summaries == [received]:
            await asyncio.sleep(600)

    provider.intercept, database, history = hang_once, postgres.new_database(), agent_run(12)
    process, origin = await spawn_proxy("--database", database, "--threshold", "3000")
    survivor = await start_proxy(database=database, threshold=3000, summary_wait_seconds=600)
    body = {"model": "gpt-4o", "messages": history, "tools": TOOLS}
    doomed = asyncio.ensure_future(
        survivor.http.post(
            f"{origin}/v1/chat/completions", json=body, headers={"authorization": "made-up-key"}
        )
    )
    await eventually(lambda: provider.summaries)
    waiting = asyncio.create_task(play(survivor, history, start=-1))
    await asyncio.wait([waiting], timeout=0.3)
    assert len(provider.summaries) == 1, "the job was not seen to be taken"
    process.kill()
    (response,) = compactions(await asyncio.wait_for(waiting, 60))
    assert response.headers["x-pleat-compaction"].startswith("compacted (summary")
    assert len(provider.summaries) == 2
    assert isinstance((await asyncio.gather(doomed, return_exceptions=True))[0], Exception)


async def test_a_budget_is_shared(start_replicas, provider):
    provider.prices, cap = Tariff.of("2.5", "10", cache_read="1.25"), Decimal("0.02")
    replicas, tasks = await start_replicas(budgets={"team": {"usd": cap}}), iter(range(1000))

    async def spend(replica):
        while (
            response := await replica.chat(agent_run(2, task=f"{next(tasks)}"), max_tokens=20)
        ).status == 200:
            pass
        assert b"'team'" in response.data

    await asyncio.gather(*map(spend, replicas * 2))
    one_call = max(seen.cost_usd for seen in provider.calls)
    assert cap / 2 < provider.billed_usd <= cap + one_call
