"""How long `pleat status` takes, beside a Python that does nothing.

python -m benchmarks.status
"""

import asyncio
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from proxy.simulator import Client, Simulator, coding_run
from tests.support.processes import Pleat, without_settings

_RUNS = 9


def _timed(*arguments: str) -> tuple[float, float]:
    """Seconds of processor time, and on the clock."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    subprocess.run(
        [sys.executable, *arguments], check=True, env=without_settings(), stdout=subprocess.DEVNULL
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, time.monotonic() - started


def _compare(case: str, data_dir: Path) -> None:
    bare, status = [], []
    for _ in range(_RUNS):
        bare.append(_timed("-c", "pass")[0])
        status.append(_timed("-m", "proxy", "status", "--data-dir", str(data_dir)))
    cpu, clock = map(median, zip(*status, strict=True))
    print(
        f"{case}: {cpu:.3f} s of CPU, {cpu / median(bare):.1f} times Python's own {median(bare):.3f} s; "
        f"{clock:.3f} s on the clock"
    )


async def main(data_dir: Path) -> None:
    async with Simulator() as provider, Pleat(provider.url, data_dir, budgets={"all": {"usd": 5}}) as pleat:
        async with Client(pleat.url) as client:
            run = coding_run(5)
            for history in run.histories():
                await client.post(client.body(history, run.tools))
        await asyncio.to_thread(_compare, "Beside a server", data_dir)
        pleat.process.terminate()
        await pleat.process.wait()
    _compare("After it has stopped", data_dir)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder) / "data"))
