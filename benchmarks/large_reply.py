"""Time small calls while an 84 MB embeddings reply passes through the same process.

The large reply's client is a process of its own, so that reading it does not delay the stopwatch.
"""

import asyncio
import statistics
import sys
import tempfile
import urllib.request
from itertools import count
from pathlib import Path

from benchmarks.baselines import EMBEDDINGS_PATH, EMBEDDINGS_TOKENS, running
from benchmarks.traffic import conclude, failed, round_trip, session, small
from proxy.server.process import loop_factory
from tests.support.processes import Pleat

_REPLIES, _LEAST_BYTES = 10, 84 * 10**6
_MOST_MS, _MOST_GROWTH_MB = 50, 40
_MODEL = "text-embedding-3-small"


def fetch(origin: str, replies: int) -> None:
    """Say so, and then read this many large replies one after another."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body, headers = b'{"model":"%s","input":"x"}' % _MODEL.encode(), {"content-type": "application/json"}
    print(flush=True)
    for _ in range(replies):
        with opener.open(urllib.request.Request(origin + EMBEDDINGS_PATH, body, headers)) as reply:
            assert sum(map(len, iter(lambda: reply.read(2**20), b""))) >= _LEAST_BYTES


async def fetching(origin: str, replies: int) -> asyncio.subprocess.Process:
    command = [sys.executable, "-m", "benchmarks.large_reply", origin, str(replies)]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    await process.stdout.readline()
    return process


def described(times: list[float]) -> str:
    return (
        f"{len(times)} calls, median {statistics.median(times):.1f} ms, "
        f"99th percentile {percentile_99(times):.1f} ms, worst {max(times):.1f} ms"
    )


def percentile_99(times: list[float]) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[-1]


async def measure() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        async with (
            running() as direct,
            Pleat(f"{direct}/v1", Path(folder, "data")) as pleat,
            session() as http,
        ):
            await (await fetching(direct, 1)).wait()  # the provider builds its reply once
            alone = [(await round_trip(http, pleat.origin, small(-n)))[0] for n in range(1, 351)][50:]
            before_mb, beside, numbers = pleat.memory_mb(), [], count()
            reader, most_mb = await fetching(pleat.origin, _REPLIES), before_mb
            while reader.returncode is None:
                beside.append((await round_trip(http, pleat.origin, small(next(numbers))))[0])
                most_mb = max(most_mb, pleat.memory_mb())
                await asyncio.sleep(0.005)
            booked = [row.input_tokens for row in pleat.rows() if row.request_model == _MODEL]
    print(f"Small calls alone: {described(alone)}")
    print(f"Beside {_REPLIES} replies of 84 MB: {described(beside)}")
    print(f"Ratio of the 99th percentiles: {percentile_99(beside) / percentile_99(alone):.1f}")
    print(f"Memory grew by {most_mb - before_mb:.0f} MB")
    return failed(
        {
            "a large reply did not arrive whole": reader.returncode == 0,
            "a large reply's usage was not booked": booked == [EMBEDDINGS_TOKENS] * _REPLIES,
            f"the 99th percentile is over {_MOST_MS} ms": percentile_99(beside) < _MOST_MS,
            f"memory grew by over {_MOST_GROWTH_MB} MB": most_mb - before_mb < _MOST_GROWTH_MB,
        }
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        fetch(sys.argv[1], int(sys.argv[2]))
    else:
        with asyncio.Runner(loop_factory=loop_factory()) as runner:
            conclude(runner.run(measure()))
