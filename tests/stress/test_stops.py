"""`pleat stop` and `pleat resume` hold on every worker of every replica."""

import asyncio
import contextlib

from proxy.history.message import Message, Role
from proxy.simulator import Client, Simulator
from tests.support.processes import Pleat
from tests.support.proxy import eventually

AGENTS_PER_SERVER = 12


async def keep_calling(server, statuses):
    """Call on one connection, so always to one worker, and note each change of the status."""
    async with Client(f"{server.origin}/t/nightly/v1") as client:
        while True:
            status = (await client.send([Message(Role.USER, ("Hello",))])).status
            if statuses[-1:] != [status]:
                statuses.append(status)
            await asyncio.sleep(0.2)


async def test_a_stop_and_a_resume_reach_every_worker_and_last(pleat, store_settings, tmp_path, size):
    database, expected = store_settings.database or "", [200]
    folders = ["data", "other"] if database else ["data"]
    async with contextlib.AsyncExitStack() as stack:
        provider = await stack.enter_async_context(Simulator(recording=False))
        servers = [Pleat(provider.url, tmp_path / name, workers=2, database=database) for name in folders]
        await asyncio.gather(*map(stack.enter_async_context, servers))
        seen = []
        for server in servers * AGENTS_PER_SERVER:
            seen.append([])
            stack.callback(asyncio.create_task(keep_calling(server, seen[-1])).cancel)
        await eventually(lambda: all(seen))
        for verb, status in [("stop", 429), ("resume", 200)] * size(1, 5):
            await pleat(verb, "--tag", "nightly", "--database", database)
            expected.append(status)
            await eventually(lambda: all(statuses == expected for statuses in seen))
