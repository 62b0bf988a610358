"""A provider that misbehaves at random, and then requests that are built to exhaust a server.

    python -m benchmarks.chaos [--calls 10000] [--seed 0] [--only provider|requests]

Every call must end and have a row, no task or socket may be left, and memory must level off. Each
oversized request must be answered within a second by a process whose memory is capped at 1 GB.
"""

import argparse
import asyncio
import contextlib
import random
import resource
import socket
import struct
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp
import brotli
from aiohttp import web

from benchmarks.processes import Pleat, conclude, failed, ledger_problems
from proxy.simulator import APIS, Client, Received, Simulator, coding_run

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_FAULTS = ("reset", "stall", "429", "500", "html", "half, reset", "half, stall", "half, end")
_AGENTS = 48
_CALL_SECONDS = 60
_LONGEST_SECONDS = 1800
_LEVEL_MB = 3  # the growth that is allowed in the last three tenths of a run
_LEVEL_CALLS = 10_000  # a shorter run ends while memory is still settling
_CAP_BYTES = 10**9
_MEGABYTE = b" " * 2**20


class _WithSmallCaches(Pleat):
    """Caches of the real size take far longer to fill. These are soon full, so growth is a leak."""

    prelude = """from proxy.bounded import Memory
usual = Memory.__init__
Memory.__init__ = lambda cache, limit_bytes: usual(cache, limit_bytes // 256)
from proxy.store import sqlite
sqlite._PRAGMAS += ("cache_size = -32",)
"""


class _Faults:
    def __init__(self, provider: Simulator, seed: int) -> None:
        self._provider, self._chance = provider, random.Random(seed)
        self.made: Counter[str] = Counter()
        self.spoiled: set[str] = set()
        self.summaries = 0

    async def intercept(self, http: web.Request, received: Received) -> web.StreamResponse | None:
        self.summaries += bool(received.purpose)
        response = await self._misbehave(http, received)
        response.force_close()
        return response

    async def _misbehave(self, http: web.Request, received: Received) -> web.StreamResponse:
        if self._chance.random() < 0.6:
            if not received.purpose:  # Pleat resends a call that it has kept waiting, so the last try counts
                self.spoiled.discard(http.headers["x-call"])
            return await self._answer(http, received, "")
        fault = self._chance.choice(_FAULTS)
        self.made[fault] += 1
        if not received.purpose:
            self.spoiled.add(http.headers["x-call"])
        if fault.isdigit():
            return web.json_response({"error": {"message": "Try again."}}, status=int(fault))
        if fault == "html":
            status = self._chance.choice((200, 502))
            return web.Response(status=status, text="<html>Bad gateway</html>", content_type="text/html")
        return await self._answer(http, received, fault)

    async def _answer(self, http: web.Request, received: Received, fault: str) -> web.StreamResponse:
        rendered = await self._provider.render(received)
        whole = b"".join(rendered.chunks)
        response = web.StreamResponse(status=rendered.status, headers={"content-type": rendered.content_type})
        response.force_close()  # so that any socket to the provider that is left open is a leak
        with contextlib.suppress(ConnectionError):
            if fault not in ("reset", "stall"):
                await response.prepare(http)
                await response.write(whole[: self._chance.randrange(1, len(whole) // 2)] if fault else whole)
            if fault.endswith("stall"):
                await asyncio.sleep(_LONGEST_SECONDS)
            if fault.endswith("reset") and http.transport:
                linger = struct.pack("ii", 1, 0)
                http.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, linger
                )
                http.transport.abort()
        return response


class _Agents:
    def __init__(self, pleat: Pleat, calls: int) -> None:
        self._pleat, self._calls, self._started = pleat, calls, 0
        self.ends: dict[str, str] = {}
        self.memory_mb: list[float] = []

    async def agent(self, number: int) -> None:
        async with Client(self._pleat.url, api=APIS[number % 3], stream=number % 4 > 0) as client:
            while True:
                run = coding_run(16, seed=self._started, file_functions=5)
                for history in run.histories():
                    if self._started == self._calls:
                        return
                    await self._call(client, client.body(history, run.tools))

    async def _call(self, client: Client, body: dict[str, object]) -> None:
        self._started += 1
        tag = f"call-{self._started}"
        if self._started % (self._calls // 10) == 0:
            self.memory_mb.append(self._pleat.memory_mb())
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                answer = await client.post(body, headers={"x-pleat-tag": tag, "x-call": tag})
            self.ends[tag] = str(answer.status)
        except TimeoutError:
            self.ends[tag] = "never"
        except aiohttp.ClientError:
            self.ends[tag] = "broken off"


async def faulty_provider(folder: Path, calls: int, seed: int = 0, stall_seconds: float = 2) -> list[str]:
    settings = {"threshold": 2500, "idle_timeout_seconds": stall_seconds, "summarizer_rest_seconds": 0.1}
    async with (
        Simulator(recording=False) as provider,
        _WithSmallCaches(provider.url, folder / "data", **settings) as pleat,
    ):
        faults, agents = _Faults(provider, seed), _Agents(pleat, calls)
        provider.intercept = faults.intercept
        before = await _at_rest(pleat)
        await asyncio.gather(*map(agents.agent, range(_AGENTS)))
        after = await _at_rest(pleat, before)
    rows, ends, memory = pleat.rows(), Counter(agents.ends.values()), agents.memory_mb
    booked = Counter(row.outcome for row in rows if row.purpose == "client")
    summaries = sum(row.purpose == "summary" for row in rows)
    wrong = [
        row for row in rows if row.purpose == "client" and row.outcome == "ok" and row.tag in faults.spoiled
    ]
    print(
        f"faults: {dict(faults.made)}\nclients saw: {dict(ends)}\nrows: {dict(booked)}, {summaries} summaries"
    )
    print(
        f"tasks and sockets: {before} before, {after} after\nMB at each tenth: {[round(m) for m in memory]}"
    )
    return ledger_problems(rows, agents.ends) + failed(
        {
            "some calls never ended": not ends["never"],
            f"{faults.summaries} summary calls have {summaries} rows": summaries >= faults.summaries,
            f"{len(wrong)} spoiled calls are booked as ok": not wrong,
            "tasks or sockets are left": after[0] <= before[0] and after[1] <= before[1],
            "memory keeps growing": calls < _LEVEL_CALLS or memory[-1] - memory[6] < _LEVEL_MB,
            f"Pleat logged faults: {pleat.faults()[:3]}": not pleat.faults(),
        }
    )


async def _at_rest(pleat: Pleat, like: tuple[int, int] | None = None) -> tuple[int, int]:
    """Tasks and sockets: the most of a few looks, or the first look that is no more than `like`."""
    looks = []
    for _ in range(600 if like else 5):
        await asyncio.sleep(0.1)
        looks.append((await pleat.tasks(), pleat.sockets()))
        if like and looks[-1][0] <= like[0] and looks[-1][1] <= like[1]:
            break
    return looks[-1] if like else max(looks[1:])


def _exhausting_requests() -> Iterator[tuple[str, object, dict[str, str]]]:
    start = b'{"model":"gpt-4o","messages":['
    gzip, br, zs = zlib.compressobj(wbits=31), brotli.Compressor(quality=3), zstd.ZstdCompressor()
    for name, feed, finish in (
        ("gzip", gzip.compress, gzip.flush),
        ("br", br.process, br.finish),
        ("zstd", zs.compress, zs.flush),
    ):
        bomb = b"".join([feed(start), *(feed(_MEGABYTE) for _ in range(2048)), finish()])
        yield f"2 GiB as {len(bomb):,} bytes of {name}", bomb, {"content-encoding": name}
    yield "200,000 nested brackets", start + b"[" * 200_000 + b"]" * 200_000 + b"]}", {}
    yield "200,000 open brackets", b"[" * 200_000, {}
    yield "a 2 GiB body, announced", _endless(), {"content-length": str(2**31)}
    yield "a 2 GiB body, in chunks", _endless(), {}
    yield "20 million messages", start + b"{}," * 20_000_000 + b"{}]}", {}


async def _endless() -> AsyncIterator[bytes]:
    for _ in range(2048):
        yield _MEGABYTE


async def exhausting_requests(folder: Path) -> list[str]:
    problems = []
    async with Simulator(recording=False) as provider, Pleat(provider.url, folder / "capped") as pleat:
        resource.prlimit(pleat.process.pid, resource.RLIMIT_DATA, (_CAP_BYTES, _CAP_BYTES))
        for name, data, headers in _exhausting_requests():
            data = aiohttp.BytesPayload(data) if isinstance(data, bytes) else data
            started, cpu_seconds = time.monotonic(), pleat.cpu_seconds()
            async with aiohttp.request(
                "POST", f"{pleat.url}/chat/completions", data=data, headers=headers
            ) as reply:
                error, seconds = (await reply.json())["error"], time.monotonic() - started
            cpu_seconds = pleat.cpu_seconds() - cpu_seconds
            print(f"{name}: {reply.status} {error['code']} in {seconds:.2f} s ({cpu_seconds:.2f} CPU s)")
            problems += failed(
                {f"{name} took too long": seconds < 1, f"{name} got through": reply.status > 399}
            )
        async with Client(pleat.url) as client:
            answer = await client.send(next(coding_run(1).histories()))
        print(f"peak memory: {pleat.memory_mb('VmHWM'):.0f} MB")
    return problems + failed(
        {
            "the next call failed": not answer.error,
            f"Pleat logged faults: {pleat.faults()}": not pleat.faults(),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("provider", "requests"))
    asked, problems = parser.parse_args(), []
    with tempfile.TemporaryDirectory(prefix="pleat-chaos-") as folder:
        if asked.only != "requests":
            work = faulty_provider(Path(folder), max(10, asked.calls), asked.seed)
            problems += asyncio.run(asyncio.wait_for(work, _LONGEST_SECONDS))
        if asked.only != "provider":
            problems += asyncio.run(asyncio.wait_for(exhausting_requests(Path(folder)), _LONGEST_SECONDS))
    conclude(problems)


if __name__ == "__main__":
    main()
