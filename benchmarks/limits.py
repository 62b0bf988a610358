"""Long runs under a provider's limits, at full size and with default settings. Counts the refusals.

python -m benchmarks.limits [NAME ...]
"""

import asyncio
import hashlib
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from aiohttp import web

from benchmarks.processes import Pleat, conclude, failed
from proxy.history.message import Message, Role
from proxy.simulator import Answer, Api, Client, Limits, Received, Simulator, coding_run
from tests.support.histories import prose
from tests.support.screenshots import take_screenshots

MOST_REFUSALS = 2
WINDOW_TOKENS = {"small": 32_000, "large": 1_000_000}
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
    if name == "callers":
        return await compare_callers(folder)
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


async def sent_by(keys: list[str], folder: Path) -> dict[str, list[bytes]]:
    """A hash of each request that reaches the provider, as these callers take turns.

    No summary is bought, since the call that first finds it ready would depend on timing.
    """
    sent: dict[str, list[bytes]] = {key: [] for key in keys}

    async def note(request: web.Request, received: Received) -> None:
        sent[received.credential].append(hashlib.sha256(received.raw).digest())

    run, limits = coding_run(100, seed=1), Limits(window_tokens_by_key=WINDOW_TOKENS)
    async with (
        Simulator(limits=limits, intercept=note, recording=False) as provider,
        Pleat(provider.url, folder / "-".join(keys), summarizer="none") as pleat,
        Client(pleat.url, api="messages") as client,
    ):
        for history in [*run.histories(), [Message(Role.USER, (prose(400_000),))]]:
            for client.key in keys:
                assert not (await client.send(history, run.tools)).error
    return sent


async def compare_callers(folder: Path) -> list[str]:
    together, problems = await sent_by(list(WINDOW_TOKENS), folder), []
    for key, window_tokens in WINDOW_TOKENS.items():
        same = together[key] == (await sent_by([key], folder))[key]
        print(
            f"callers: {len(together[key])} requests at {window_tokens:,} tokens; as when alone: {same}",
            flush=True,
        )
        problems += failed({f"callers: the {key} one's requests differ": same})
    return problems


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        conclude(
            [
                problem
                for name in sys.argv[1:] or [*RUNS, "callers"]
                for problem in await measure(name, Path(folder))
            ]
        )


if __name__ == "__main__":
    asyncio.run(main())
