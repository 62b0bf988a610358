"""Scripted agents that call on and on, and the check that the ledger has their calls."""

import asyncio
import contextlib
import itertools
from collections import Counter

import aiohttp

from proxy.simulator import APIS, Client, coding_run
from tests.support.proxy import eventually

PATIENCE_SECONDS = 600


class Load:
    """Agents on three formats, streamed and not.

    Each call has a tag of its own, also in `x-call`. Tags share no checkpoint, so each long call makes one.
    """

    def __init__(self, url, headers):
        self._url, self._headers, self._numbers = url, headers, itertools.count()
        self.ending = False
        self.answered = {}
        """By its tag, the error of each call whose reply came whole. Empty if it has none."""
        self.cut_off = []
        self.refused_connections = 0

    @property
    def errors(self):
        return Counter(filter(None, self.answered.values()))

    async def more_calls(self, count):
        wanted = len(self.answered) + count
        await eventually(lambda: len(self.answered) >= wanted, PATIENCE_SECONDS)

    async def agent(self, number):
        async with Client(self._url, api=APIS[number % 3], stream=number % 2 == 0) as client:
            while not self.ending:
                run = coding_run(20, seed=next(self._numbers), file_functions=6)
                for history in run.histories():
                    await self._call_until_answered(client, client.body(history, run.tools))

    async def _call_until_answered(self, client, body):
        while not self.ending:
            tag = f"call-{next(self._numbers)}"
            headers = {"x-pleat-tag": tag, "x-call": tag, **self._headers}
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    self.answered[tag] = (await client.post(body, headers=headers)).error
                return
            except aiohttp.ClientConnectorError:
                self.refused_connections += 1
                await asyncio.sleep(0.05)
            except aiohttp.ClientError:
                self.cut_off.append(tag)


@contextlib.asynccontextmanager
async def under_load(url, agents, headers=None):
    """Yield a running `Load`. When the block ends, so have its calls."""
    load = Load(url, headers or {})
    async with asyncio.TaskGroup() as group:
        for number in range(agents):
            group.create_task(load.agent(number))
        yield load
        load.ending = True


def check_each_has_one_row(rows, tags):
    counts = Counter(row.tag for row in rows if row.purpose == "client" and row.tag)
    assert [tag for tag in tags if tag not in counts] == []
    assert [tag for tag, count in counts.items() if count > 1] == []
