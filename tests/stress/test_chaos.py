"""A provider that misbehaves at random, and requests that are too large for any server."""

import asyncio
import contextlib
import random
import resource
import socket
import struct
import sys
import time
import zlib

import aiohttp
import brotli
from aiohttp import web

from proxy.simulator import Client, Received, Simulator, coding_run
from tests.stress.load import PATIENCE_SECONDS, check_each_has_one_row, under_load
from tests.support.processes import Pleat

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_FAULTS = ("reset", "stall", "429", "500", "html", "half, reset", "half, stall", "half, end")
_AGENTS = 48
_LEVEL_MB = 3  # the growth that is allowed in the last three tenths of a run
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
                await asyncio.sleep(PATIENCE_SECONDS)
            if fault.endswith("reset") and http.transport:
                linger = struct.pack("ii", 1, 0)
                http.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, linger
                )
                http.transport.abort()
        return response


async def test_every_call_to_a_faulty_provider_ends_and_has_a_row(tmp_path, size, seed):
    settings = {"threshold": 2500, "idle_timeout_seconds": size(0.3, 2), "summarizer_rest_seconds": 0.1}
    async with (
        Simulator(recording=False) as provider,
        _WithSmallCaches(provider.url, tmp_path / "data", **settings) as pleat,
    ):
        faults, memory_mb = _Faults(provider, seed), []
        provider.intercept = faults.intercept
        before = await _at_rest(pleat)
        async with under_load(pleat.url, _AGENTS) as load:
            for _ in range(10):
                await load.more_calls(size(10, 1000))
                memory_mb.append(round(pleat.memory_mb()))
        after = await _at_rest(pleat, before)
    rows = pleat.rows()
    print(f"{len(load.answered):,} calls answered, {len(load.cut_off)} cut off; MB by tenths: {memory_mb}")
    check_each_has_one_row(rows, [*load.answered, *load.cut_off])
    assert sum(row.purpose == "summary" for row in rows) >= faults.summaries
    assert not faults.spoiled & {row.tag for row in rows if row.purpose == "client" and row.outcome == "ok"}
    assert after[0] <= before[0] and after[1] <= before[1], "tasks or sockets are left"
    assert not pleat.faults()
    if size(False, True):  # a short run ends while memory is still settling
        assert memory_mb[-1] - memory_mb[6] <= _LEVEL_MB


async def _at_rest(pleat: Pleat, like: tuple[int, int] | None = None) -> tuple[int, int]:
    """Tasks and sockets: the most of a few looks, or the first look that is no more than `like`."""
    looks = []
    for _ in range(600 if like else 5):
        await asyncio.sleep(0.1)
        looks.append((await pleat.tasks(), pleat.sockets()))
        if like and looks[-1][0] <= like[0] and looks[-1][1] <= like[1]:
            break
    return looks[-1] if like else max(looks[1:])


def _oversized_requests(megabytes, messages):
    start = b'{"model":"gpt-4o","messages":['

    async def spaces():
        for _ in range(megabytes):
            yield _MEGABYTE

    gzip, br, zs = zlib.compressobj(wbits=31), brotli.Compressor(quality=3), zstd.ZstdCompressor()
    for name, feed, finish in (
        ("gzip", gzip.compress, gzip.flush),
        ("br", br.process, br.finish),
        ("zstd", zs.compress, zs.flush),
    ):
        packed = b"".join([feed(start), *(feed(_MEGABYTE) for _ in range(megabytes)), finish()])
        yield f"{megabytes} MiB as {len(packed):,} bytes of {name}", packed, {"content-encoding": name}
    yield "200,000 nested brackets", start + b"[" * 200_000 + b"]" * 200_000 + b"]}", {}
    yield "200,000 open brackets", b"[" * 200_000, {}
    yield f"{megabytes} MiB, announced", spaces(), {"content-length": str(megabytes * 2**20)}
    yield f"{megabytes} MiB, in chunks", spaces(), {}
    yield f"{messages:,} messages", start + b"{}," * messages + b"{}]}", {}


async def test_oversized_requests_are_refused_within_a_cap_on_memory(tmp_path, size):
    async with Simulator(recording=False) as provider, Pleat(provider.url, tmp_path / "data") as pleat:
        resource.prlimit(pleat.process.pid, resource.RLIMIT_DATA, (_CAP_BYTES, _CAP_BYTES))
        url = f"{pleat.url}/chat/completions"
        for name, data, headers in _oversized_requests(size(160, 2048), size(300_000, 20_000_000)):
            data = aiohttp.BytesPayload(data) if isinstance(data, bytes) else data
            started = time.monotonic()
            async with aiohttp.request("POST", url, data=data, headers=headers) as reply:
                print(f"{name}: {reply.status} in {time.monotonic() - started:.2f} s")
                assert reply.status in (400, 413) and (await reply.json())["error"], name
        async with Client(pleat.url) as client:
            assert not (await client.send(next(coding_run(1).histories()))).error
        print(f"peak memory: {pleat.memory_mb('VmHWM'):.0f} MB")
    assert not pleat.faults()
