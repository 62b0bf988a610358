"""Long histories, a huge request beside small ones, many streams, and memory over many conversations."""

import asyncio
import resource
import statistics
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.baselines import running
from benchmarks.traffic import Run, conclude, failed, round_trip, session, small
from proxy.server.process import loop_factory
from tests.support.processes import Pleat

_STREAMS, _CONVERSATIONS, _CALLS_EACH = 1000, 200, 10
_HUGE: list[bytes] = []  # in the process that sends it


async def long_history(pleat: Pleat, relay: str) -> list[str]:
    async def typical_ms(origin: str, run: Run) -> float:
        async with session() as http:
            trips = [await round_trip(http, origin, body) for body in run.bodies()]
        assert origin == relay or trips[-1][1].startswith(("reused", "compacted")), trips[-1]
        return statistics.median(ms for ms, _ in trips[1:])

    short, long = Run(500_000, 40, seed=1), Run(5_000_000, 40, seed=2)
    short_ms, long_ms = await typical_ms(pleat.origin, short), await typical_ms(pleat.origin, long)
    relay_ms = await typical_ms(relay, long)
    print(
        f"Compacted 0.5 MB: {short_ms:.1f} ms. 5 MB: {long_ms:.1f} ms ({long_ms / short_ms:.1f}x). ", end=""
    )
    print(f"The relay with 5 MB: {relay_ms:.1f} ms (Pleat takes {long_ms / relay_ms:.2f}x).")
    return failed(
        {
            "ten times the size takes over ten times as long": long_ms <= 10 * short_ms,
            "the relay is faster with 5 MB": long_ms < relay_ms,
        }
    )


def _send_huge(origin: str) -> tuple[float, str]:
    async def send() -> tuple[float, str]:
        async with session() as http:
            return await round_trip(http, origin, _HUGE[0])

    return asyncio.run(send())


def _prepare_huge() -> None:
    warnings.simplefilter("ignore", ResourceWarning)
    _HUGE.append(Run(20_000_000, 1, seed=3).body(0))


async def huge_request(pleat: Pleat, relay: str) -> list[str]:
    """It is sent from another process, so that sending it does not delay the stopwatch."""
    loop, times = asyncio.get_running_loop(), []
    with ProcessPoolExecutor(1) as sender:
        await loop.run_in_executor(sender, _prepare_huge)
        async with session() as http:
            huge = loop.run_in_executor(sender, _send_huge, pleat.origin)
            while not huge.done():
                times.append((await round_trip(http, pleat.origin, small(len(times))))[0])
                await asyncio.sleep(0.005)
    huge_ms, note = huge.result()
    p99_ms = statistics.quantiles(times, n=100, method="inclusive")[98]
    print(
        f"20 MB, first seen and compacted: {huge_ms / 1000:.1f} s. Beside it, {len(times)} small calls: ",
        end="",
    )
    print(f"median {statistics.median(times):.1f} ms, p99 {p99_ms:.1f} ms, worst {max(times):.0f} ms.")
    return failed(
        {"20 MB were not compacted": note.startswith("compacted"), "small calls waited": p99_ms < 50}
    )


async def many_streams(pleat: Pleat, relay: str) -> list[str]:
    async with session() as http, asyncio.timeout(120):
        together = {"x-gather": str(_STREAMS)}
        await asyncio.gather(
            *(round_trip(http, pleat.origin, small(n, stream=True), together) for n in range(_STREAMS))
        )
    booked, peak_mb = sum(row.outcome == "ok" for row in pleat.rows()), pleat.memory_mb("VmHWM")
    print(f"{_STREAMS} streams open together: {booked} booked, {peak_mb:.0f} MB at the peak.")
    return failed(
        {"streams are missing from the ledger": booked == _STREAMS, "streams took 400 MB": peak_mb < 400}
    )


async def many_conversations(pleat: Pleat, relay: str) -> list[str]:
    run, slots, levels = Run(1_000_000, _CALLS_EACH, seed=4), asyncio.Semaphore(4), []
    async with session() as http:

        async def send(call: int, conversation: int) -> None:
            async with slots:
                await round_trip(http, pleat.origin, run.body(call, f"c{conversation}"))

        for call in range(_CALLS_EACH):  # the first round compacts each of them, and takes a minute or two
            await asyncio.gather(*(send(call, conversation) for conversation in range(_CONVERSATIONS)))
            levels.append(pleat.memory_mb())
    peak_mb = pleat.memory_mb("VmHWM")
    print(f"{_CONVERSATIONS * _CALLS_EACH} requests of 1 MB in {_CONVERSATIONS} conversations, ", end="")
    print(f"MB after each round: {' '.join(f'{level:.0f}' for level in levels)}; peak {peak_mb:.0f}.")
    return failed(
        {"memory passed 400 MB": peak_mb < 400, "memory keeps rising": levels[-1] < 1.05 * levels[4]}
    )


async def main(names: list[str]) -> list[str]:
    problems = []
    async with running() as provider, running(provider) as relay:
        for check in (long_history, huge_request, many_streams, many_conversations):
            if names and check.__name__ not in names:
                continue
            with tempfile.TemporaryDirectory() as folder:
                async with Pleat(f"{provider}/v1", Path(folder, "data"), context_window="110k") as pleat:
                    problems += await check(pleat, relay) + pleat.faults()
    return problems


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    with asyncio.Runner(loop_factory=loop_factory()) as runner:
        conclude(runner.run(main(sys.argv[1:])))
