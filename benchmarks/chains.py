"""Time the calls of a chain of `previous_response_id`, over HTTP and on a WebSocket, as the chain grows.

The relay has no socket, so both are set against its time over HTTP.
"""

import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.baselines import RESPONSES_PATH, running
from benchmarks.traffic import session
from proxy.server.process import loop_factory
from tests.support.processes import Pleat

_CALLS, _TIMED_CALLS, _RESULT_LINES = 400, 40, 60


async def chain(http: aiohttp.ClientSession, origin: str, *, on_socket: bool = False) -> list[float]:
    """Each call's milliseconds. Its result has 2 kB."""
    times, fields = [], {"model": "m", "input": f"Check every batch, {time.time()}."}
    async with http.ws_connect(origin + RESPONSES_PATH) if on_socket else contextlib.nullcontext() as socket:
        for number in range(_CALLS):
            started = time.perf_counter()
            if socket is not None:
                await socket.send_json({"type": "response.create", "store": False} | fields)
                response = (await socket.receive_json())["response"]
            else:
                response = await (await http.post(origin + RESPONSES_PATH, json=fields)).json()
            times.append(1000 * (time.perf_counter() - started))
            output = "".join(
                f"record {line} of batch {number} is in order\n" for line in range(_RESULT_LINES)
            )
            result = {
                "type": "function_call_output",
                "call_id": response["output"][0]["call_id"],
                "output": output,
            }
            fields |= {"previous_response_id": response["id"], "input": [result]}
    return times


async def main() -> None:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        direct, http = await stack.enter_async_context(running()), await stack.enter_async_context(session())
        relay = await stack.enter_async_context(running(direct))
        pleat = await stack.enter_async_context(
            Pleat(f"{direct}/v1", folder / "data", threshold="50k", summarizer="none")
        )
        times = {
            "relay": await chain(http, relay),
            "HTTP": await chain(http, pleat.origin),
            "WebSocket": await chain(http, pleat.origin, on_socket=True),
        }
        assert sum(bool(row.checkpoint_id) for row in pleat.rows()) > _CALLS
    for end in (_TIMED_CALLS, _CALLS):
        medians = {name: statistics.median(found[end - _TIMED_CALLS : end]) for name, found in times.items()}
        cells = (f"{name} {ms:.2f} ms ({ms / medians['relay']:.1f}x)" for name, ms in medians.items())
        print(f"Up to call {end}: {', '.join(cells)}")


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=loop_factory()) as runner:
        runner.run(main())
