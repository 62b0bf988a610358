"""What long streams cost: the memory of those that are open, and the time of those whose clients leave."""

import asyncio
import contextlib
import json
import tempfile
from pathlib import Path

import aiohttp
from aiohttp import web

from benchmarks.traffic import conclude, failed
from proxy.server.process import loop_factory
from tests.support.processes import Pleat

_TOKENS, _OPEN_STREAMS, _ENDED_STREAMS = 16_000, 100, 30
_MOST_MB_EACH, _MOST_TIME_RATIO = 1, 1.5
_BODY = {"model": "gpt-4o", "stream": True, "messages": [{"role": "user", "content": "Write a novel."}]}


def _event(**fields: object) -> bytes:
    head = {"id": "chatcmpl-" + "x" * 29, "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
    return f"data: {json.dumps(head | fields)}\n\n".encode()


_BURST = 20 * _event(choices=[{"index": 0, "delta": {"content": " word"}, "finish_reason": None}])
_END = (
    _event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
    + _event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": _TOKENS})
    + b"data: [DONE]\n\n"
)


class Streams:
    """A provider whose streams pause after their last token, and the clients that have read so far."""

    def __init__(self) -> None:
        self.may_end = asyncio.Event()

    async def answer(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(_TOKENS // 20):
            await response.write(_BURST)
            await asyncio.sleep(0)
        await self.may_end.wait()
        with contextlib.suppress(ConnectionError):
            await response.write(_END)
        return response

    async def open(
        self, http: aiohttp.ClientSession, pleat: Pleat, count: int
    ) -> list[aiohttp.ClientResponse]:
        async def read() -> aiohttp.ClientResponse:
            reply = await http.post(f"{pleat.url}/chat/completions", json=_BODY)
            await reply.content.readexactly(len(_BURST) * _TOKENS // 20)
            return reply

        self.may_end.clear()
        return await asyncio.gather(*(read() for _ in range(count)))


async def cpu_seconds(streams: Streams, http: aiohttp.ClientSession, pleat: Pleat, *, leave: bool) -> float:
    """The processor time of whole streams, up to their rows."""
    before_seconds, rows = pleat.cpu_seconds(), len(pleat.rows())
    replies = await streams.open(http, pleat, _ENDED_STREAMS)
    if not leave:
        streams.may_end.set()
        await asyncio.gather(*(reply.read() for reply in replies))
    for reply in replies:
        reply.close()
    while len(pleat.rows()) < rows + _ENDED_STREAMS:
        await asyncio.sleep(0.2)
    return pleat.cpu_seconds() - before_seconds


async def measure() -> list[str]:
    streams = Streams()
    runner = web.ServerRunner(web.Server(streams.answer, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    with tempfile.TemporaryDirectory() as folder:
        async with (
            Pleat(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", Path(folder, "data")) as pleat,
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
        ):
            before_mb = pleat.memory_mb()
            replies = await streams.open(http, pleat, _OPEN_STREAMS)
            each_mb = (pleat.memory_mb() - before_mb) / _OPEN_STREAMS
            streams.may_end.set()
            await asyncio.gather(*(reply.read() for reply in replies))
            ended, left = [await cpu_seconds(streams, http, pleat, leave=leave) for leave in (False, True)]
            estimates = [row.output_tokens for row in pleat.rows() if row.outcome == "partial"]
    await runner.cleanup()
    print(f"{_OPEN_STREAMS} open streams, {_TOKENS:,} tokens in: {each_mb:.2f} MB each")
    print(
        f"{_ENDED_STREAMS} that end: {ended:.2f} s. Whose clients leave: {left:.2f} s (x{left / ended:.2f})"
    )
    print(f"The output of those is estimated at {min(estimates):,} to {max(estimates):,} tokens")
    return failed(
        {
            f"an open stream takes over {_MOST_MB_EACH} MB": each_mb < _MOST_MB_EACH,
            f"leaving takes over {_MOST_TIME_RATIO} times the time": left < _MOST_TIME_RATIO * ended,
            "an estimate is off by over a tenth": all(abs(n / _TOKENS - 1) < 0.1 for n in estimates),
        }
    )


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=loop_factory()) as loop_runner:
        conclude(loop_runner.run(measure()))
