"""`pleat serve` as a process of its own on loopback, and what can be seen of it from outside (Linux)."""

import asyncio
import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Self

import aiohttp

from proxy.ledger.write_queue import open_ledger
from proxy.settings import Settings
from proxy.store import Scope
from proxy.store.records import CallRecord

# The real command. SIGUSR1 has it print how many asyncio tasks it holds.
_MAIN = """import asyncio, signal
signal.signal(signal.SIGUSR1, lambda *_: print("tasks", len(asyncio.all_tasks()), flush=True))
from proxy.cli import main
main()"""
_START_SECONDS = 120


def without_settings() -> dict[str, str]:
    """This process's environment, in which Pleat finds neither the user's variables nor the user's file."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PLEAT_")}
    return kept | {"XDG_CONFIG_HOME": os.devnull}


class Pleat:
    """Use it with `async with`. It can be killed and started again, and keeps its port."""

    prelude = ""
    """Code that the process runs before the command."""

    def __init__(self, upstream: str, data_dir: Path, **settings: object) -> None:
        quiet = {"port": 0, "download_vocabulary": False, "discover_window": False, "log_format": "json"}
        self.given = {"upstream": upstream, "data_dir": data_dir} | quiet | settings
        self.log_path = data_dir.with_name(f"{data_dir.name}.log")
        self.origin, self.serving = "", False

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.kill()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.kill()

    @property
    def url(self) -> str:
        return f"{self.origin}/v1"

    async def start(self, *, loaded: bool = True) -> None:
        """Unless `loaded`, this returns before the prices and the vocabulary are there."""
        environment = without_settings()
        for name, value in self.given.items():
            environment[f"PLEAT_{name.upper()}"] = json.dumps(value) if type(value) is dict else str(value)
        with self.log_path.open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-c",
                self.prelude + _MAIN,
                "serve",
                env=environment,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        async with asyncio.timeout(_START_SECONDS):
            self.origin = await self._printed(rb"OPENAI_BASE_URL=(\S+)/v1")
            self.given["port"] = self.origin.rpartition(":")[2]
            while loaded and not (await self.health())["loaded"]:
                await asyncio.sleep(0.05)
        self.serving = True

    async def kill(self) -> None:
        self.serving = False
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    async def health(self) -> dict[str, object]:
        async with aiohttp.request("GET", f"{self.origin}/healthz") as reply:
            return await reply.json()

    async def tasks(self) -> int:
        self.process.send_signal(signal.SIGUSR1)
        return int(await self._printed(rb"tasks (\d+)"))

    def sockets(self) -> int:
        found = 0
        for path in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found += str(path.readlink()).startswith("socket:")
        return found

    def memory_mb(self, figure: str = "VmRSS") -> float:
        """`VmHWM` is the peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{figure}:\s*(\d+)", status)[1]) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process.pid)

    def faults(self) -> list[str]:
        """The log's lines about faults in Pleat itself."""
        lines = self.log_path.read_text().splitlines()
        return [line for line in lines if re.search(r'"fault":|"exception":|^Traceback', line)]

    def rows(self) -> list[CallRecord]:
        """As a report finds them. Raises if the stored sums have counted one twice, or not at all."""
        settings = Settings(data_dir=self.given["data_dir"], database=self.given.get("database"))
        with open_ledger(settings) as store, store.read() as reader:
            rows, totals = reader.calls(Scope()), reader.totals(Scope())
        assert totals.cost_nanos == sum(row.cost_nanos or 0 for row in rows), "the sums differ from the rows"
        return rows

    async def _printed(self, pattern: bytes) -> str:
        while line := await self.process.stdout.readline():
            if found := re.search(pattern, line):
                return found[1].decode()
        raise RuntimeError(f"Pleat has stopped: {self.log_path.read_text()[-2000:]}")


def cpu_seconds(pid: int) -> float:
    """Of a process and of the children that it has waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def children(pid: int) -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            if int(parent) == pid and state != "Z":
                found.append(int(path.parent.name))
    return found


async def command(settings: Settings, *words: str) -> str:
    """What a command prints for the ledger of these settings. It must succeed."""
    store = {"PLEAT_DATA_DIR": str(settings.data_dir), "PLEAT_DATABASE": settings.database}
    environment = without_settings() | {name: value for name, value in store.items() if value}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "proxy", *words, env=environment, stdout=asyncio.subprocess.PIPE
    )
    printed = (await process.communicate())[0].decode()
    assert process.returncode == 0, printed
    return printed
