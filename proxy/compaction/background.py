"""Work on a history that is done while the provider answers, so that no call need wait for it."""

import asyncio
from collections.abc import Awaitable, Callable

from proxy.compaction.summary.jobs import TASK_NAME
from proxy.faults import contained
from proxy.history.history import History
from proxy.sizing import HEAD_START_SECONDS

MOST_RUNNING = 4
"""Each holds a whole history in memory. Beyond this, calls do their own work, which slows their senders."""


class BackgroundWork:
    """Runs one piece of work at a time for each history."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[None]] = {}

    def start(self, history: History, work: Callable[[], Awaitable[None]]) -> bool:
        """Begin the work, unless the history has some running already, or too many others have."""
        root = history.root
        if root in self._running or len(self._running) >= MOST_RUNNING:
            return False
        # It may start a summary, so whoever waits for summaries waits for it too.
        self._running[root] = task = asyncio.create_task(_after_the_call(work), name=TASK_NAME)
        task.add_done_callback(lambda _: self._running.pop(root))
        return True

    async def wait(self, history: History) -> None:
        """Wait for what an earlier call of this history began. It outlives a caller that gives up."""
        if task := self._running.get(history.root):
            await asyncio.wait([task])

    async def close(self) -> None:
        if tasks := list(self._running.values()):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _after_the_call(work: Callable[[], Awaitable[None]]) -> None:
    await asyncio.sleep(HEAD_START_SECONDS)
    with contained("planning ahead"):
        await work()
