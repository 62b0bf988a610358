"""Long runs under a provider's limits, at full size and with default settings. Counts the refusals.

python -m benchmarks.limits [NAME ...]
"""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from benchmarks.processes import Pleat, conclude, failed
from proxy.simulator import Answer, Api, Client, Limits, Simulator, coding_run
from tests.support.screenshots import take_screenshots

MOST_REFUSALS = 2
Agent = Callable[[Client, Simulator], AsyncIterator[Answer]]


async def screenshots(client: Client, provider: Simulator) -> AsyncIterator[Answer]:
    async for _, answer in take_screenshots(client, provider, 100, 10**6):
        yield answer


async def coding(client: Client, provider: Simulator) -> AsyncIterator[Answer]:
    run = coding_run(200, seed=1)
    provider.script = run.script
    for history in run.histories():
        yield await client.send(history, run.tools)


RUNS: dict[str, tuple[Api, Agent, Limits]] = {
    "32mb": ("messages", screenshots, Limits(body_bytes=32 * 10**6)),
    "nginx": ("chat", screenshots, Limits(body_bytes=10 * 2**20, behind_nginx=True)),
    "images": ("responses", screenshots, Limits(images=20)),
    "rate": ("chat", coding, Limits(tokens_per_minute=30_000)),
}


async def measure(name: str, folder: Path) -> list[str]:
    api, agent, limits = RUNS[name]
    async with (
        Simulator(limits=limits, recording=False) as provider,
        Pleat(provider.url, folder / name) as pleat,
        Client(pleat.url, api=api, stream=True) as client,
    ):
        calls = errors = compactions = most_bytes = 0
        async for answer in agent(client, provider):
            calls, errors, most_bytes = calls + 1, errors + bool(answer.error), len(answer.sent)
            compactions += answer.headers.get("x-pleat-compaction", "").startswith("compacted")
        rows, memory_mb, faults = pleat.rows(), pleat.memory_mb("VmHWM"), pleat.faults()
    refusals = sum(row.outcome == "error" for row in rows)
    summaries = sum(row.purpose == "summary" for row in rows)
    print(
        f"{name}: {calls} calls on {api}, the last of {most_bytes / 1e6:.1f} MB; {errors} failed, {refusals} "
        f"refusals, {compactions} compactions, {summaries} summaries; {memory_mb:.0f} MB of memory",
        flush=True,
    )
    return failed(
        {
            f"{name}: {errors} calls failed": not errors,
            f"{name}: {refusals} refusals": 1 <= refusals <= MOST_REFUSALS,
            f"{name}: {faults[:1]}": not faults,
        }
    )


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        conclude([problem for name in sys.argv[1:] or RUNS for problem in await measure(name, Path(folder))])


if __name__ == "__main__":
    asyncio.run(main())
