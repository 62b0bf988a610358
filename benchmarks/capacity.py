"""What a call costs a replica and its PostgreSQL, in CPU time and bytes. The basis of docs/measuring.md.

    python -m benchmarks.capacity

Scripted coding runs of 200 calls go through one process with the default settings, compactions included.
It needs PostgreSQL's programs, and starts a cluster of its own.
"""

import asyncio
import statistics
import sys
import tempfile
from pathlib import Path

import aiohttp
import psycopg
from aiohttp import web

from benchmarks.traffic import Run, session, small
from proxy.simulator import Received, Simulator
from tests.support.postgres import Cluster, find_binaries
from tests.support.processes import Pleat, children, cpu_seconds

_RUNS, _CALLS = 6, 200
_STREAMS, _EVENTS = 200, 100
_EVENT = b'data: {"model":"gpt-4.1","choices":[{"index":0,"delta":{"content":" word"}}]}\n\n'
_LAST = b'data: {"choices":[],"usage":{"prompt_tokens":200,"completion_tokens":100}}\n\ndata: [DONE]\n\n'
_LONGEST_SECONDS = 900
_FIGURES = """SELECT xact_commit, pg_current_wal_lsn() - '0/0',
    (SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE relname = 'calls'),
    (SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE relname <> 'calls')
    FROM pg_stat_database WHERE datname = current_database()"""


async def _post(http: aiohttp.ClientSession, pleat: Pleat, body: bytes) -> None:
    async with http.post(f"{pleat.url}/chat/completions", data=aiohttp.BytesPayload(body)) as reply:
        assert reply.status == 200, await reply.text()
        await reply.read()


async def _play(pleat: Pleat, bodies_by_run: list[list[bytes]]) -> float:
    """CPU milliseconds a call."""

    async def agent(bodies: list[bytes]) -> None:
        for body in bodies:
            await _post(http, pleat, body)

    before = pleat.cpu_seconds()
    async with session() as http:
        await asyncio.gather(*map(agent, bodies_by_run))
    await asyncio.sleep(1)  # for the last rows
    return 1000 * (pleat.cpu_seconds() - before) / sum(map(len, bodies_by_run))


def _database_figures(cluster: Cluster) -> list[float]:
    with psycopg.connect(cluster.url()) as connection:
        backend = connection.info.backend_pid
        server = int(Path(f"/proc/{backend}/stat").read_text().rpartition(")")[2].split()[1])
        seconds = sum(map(cpu_seconds, [server, *children(server)]))
        return [1000 * seconds, *map(float, connection.execute(_FIGURES).fetchone())]


async def _calls(provider: Simulator, folder: Path, cluster: Cluster) -> None:
    runs = [list(Run(1, _CALLS, seed).bodies(f"run {seed}")) for seed in range(_RUNS)]
    print(f"a request: {statistics.mean(len(body) for run in runs for body in run) / 1000:.0f} kB on average")
    async with Pleat(provider.url, folder / "warm", database=cluster.url()) as pleat:
        before = _database_figures(cluster)
        print(f"a process at rest: {pleat.memory_mb():.0f} MB")
        print(f"a call, where the process saw the one before: {await _play(pleat, runs):.1f} CPU ms")
    await asyncio.sleep(1)  # a session reports its statistics when it ends
    spent = [(b - a) / _RUNS / _CALLS for a, b in zip(before, _database_figures(cluster), strict=True)]
    print(f"summaries: {sum(row.purpose == 'summary' for row in pleat.rows())} in {_RUNS * _CALLS} calls")
    print(
        "PostgreSQL, a call: {:.2f} CPU ms, {:.2f} transactions, {:.0f} bytes of WAL, "
        "{:.0f} bytes of ledger and {:.0f} of checkpoints and the rest".format(*spent)
    )
    async with Pleat(provider.url, folder / "cold", database=cluster.url(), cache_bytes=1) as pleat:
        cold_ms = await _play(pleat, [run[5::10] for run in runs])
        print(f"a call, where it remembers nothing of the history: {cold_ms:.1f} CPU ms")


async def _streams(provider: Simulator, folder: Path) -> None:
    all_open, go_on = asyncio.Barrier(_STREAMS + 1), asyncio.Event()

    async def stream(request: web.Request, received: Received) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(_EVENT)
        await all_open.wait()
        await go_on.wait()
        for _ in range(_EVENTS):
            await asyncio.sleep(0.1)
            await response.write(_EVENT)
        await response.write(_LAST)
        return response

    provider.intercept = stream
    bodies = [b"{" + b" " * 300_000 + small(n, stream=True)[1:] for n in range(_STREAMS)]
    async with Pleat(provider.url, folder / "streams") as pleat, session() as http:
        before_mb = pleat.memory_mb()
        calls = asyncio.gather(*(_post(http, pleat, body) for body in bodies))
        await all_open.wait()
        print(f"an open call of 300 kB: {(pleat.memory_mb() - before_mb) * 1000 / _STREAMS:.0f} kB")
        before = pleat.cpu_seconds()
        go_on.set()
        await calls
        print(f"a streamed event: {(pleat.cpu_seconds() - before) * 1e6 / _STREAMS / _EVENTS:.0f} CPU µs")


async def _measure(folder: Path, cluster: Cluster) -> None:
    async with asyncio.timeout(_LONGEST_SECONDS), Simulator(recording=False) as provider:
        await _calls(provider, folder, cluster)
        await _streams(provider, folder)


def main() -> None:
    binaries = find_binaries() or sys.exit("PostgreSQL is not installed.")
    with tempfile.TemporaryDirectory(prefix="pleat-capacity-") as folder, Cluster(binaries) as cluster:
        asyncio.run(_measure(Path(folder), cluster))


if __name__ == "__main__":
    main()
