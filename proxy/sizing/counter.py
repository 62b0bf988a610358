"""Count the text that is new in a request, without holding up other calls."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from proxy.faults import contained
from proxy.history.counting import Tokenizer
from proxy.history.entry import Entry
from proxy.wire.request import Request

HEAD_START_SECONDS = 0.01
"""Background work shares the interpreter with the call that caused it, so that call gets out first."""
_INLINE_CHARS = 12_000  # under a millisecond, which is less than a thread would cost
_BACKLOG_CHARS = 2**24


class TokenCounter:
    """Replaces rough sizes with counted ones. A count is cached with its message, so it is made once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._thread = ThreadPoolExecutor(1, "pleat-count")
        self._backlog_chars = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def count(self, request: Request) -> None:
        """Count now: a long text in a thread."""
        if not self.count_if_short(request):
            await asyncio.to_thread(request.count, self._tokenizer)

    def count_if_short(self, request: Request) -> bool:
        """Count now if that is quick. Returns whether the whole request is counted."""
        entries = request.uncounted
        short = _chars(entries) <= _INLINE_CHARS
        if short:
            self._tokenizer.settle(entries)
        request.history.add_up()
        return short

    async def count_in_background(self, request: Request, entries: list[Entry]) -> None:
        """Have a long text counted while the provider works. With a large backlog, the call waits for it."""
        if (chars := _chars(entries)) <= _INLINE_CHARS:
            return
        if self._backlog_chars > _BACKLOG_CHARS:
            await self.count(request)
            return
        self._backlog_chars += chars
        self._tasks.add(task := asyncio.create_task(self._count_later(entries, chars)))
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _count_later(self, entries: list[Entry], chars: int) -> None:
        await asyncio.sleep(HEAD_START_SECONDS)
        with contained("counting"):
            await asyncio.get_running_loop().run_in_executor(self._thread, self._tokenizer.settle, entries)
        self._backlog_chars -= chars


def _chars(entries: Iterable[Entry]) -> int:
    return sum([len(entry.uncounted or "") for entry in entries])
