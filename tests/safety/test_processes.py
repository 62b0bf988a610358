"""Real processes: signals, logs and workers."""

import asyncio
import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web

from proxy.simulator import Client
from tests.support.histories import agent_run, user
from tests.support.processes import Pleat, children
from tests.support.proxy import KEY, eventually

pytestmark = pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="it reads /proc")  # noqa: PTH112
EVENT, DONE = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n', b"data: [DONE]\n\n"


async def call(origin, messages):
    """On a connection of its own, so that any worker may get it."""
    body = {"model": "gpt-4o", "messages": messages}
    async with aiohttp.request("POST", f"{origin}/v1/chat/completions", json=body, headers=KEY) as response:
        assert response.status == 200, await response.read()
        return response.headers["x-pleat-call-id"]


async def refuses_connections(pleat):
    try:
        await pleat.health()
    except aiohttp.ClientError as fault:
        return isinstance(fault, aiohttp.ClientConnectorError)


async def test_sigterm_lets_a_stream_finish_and_cuts_one_that_outlasts_the_grace(provider, tmp_path):
    finish = asyncio.Event()

    async def stream(request, received):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(EVENT)
        await (finish if received.model == "short" else asyncio.Event()).wait()
        await response.write(DONE)
        return response

    provider.intercept = stream
    async with (
        Pleat(provider.url, tmp_path / "data", shutdown_grace_seconds=1.5) as pleat,
        Client(pleat.url) as client,
    ):
        short, endless = (
            asyncio.create_task(client.post({"model": name, "messages": [user("Hi")], "stream": True}))
            for name in ("short", "endless")
        )
        await eventually(lambda: len(provider.calls) == 2)
        pleat.process.terminate()
        await eventually(lambda: refuses_connections(pleat))
        finish.set()
        assert (await short).body == EVENT + DONE
        with pytest.raises(aiohttp.ClientPayloadError):
            await endless
        assert await pleat.process.wait() == 0
    assert not list(tmp_path.glob("data/journal/*"))
    assert {row.request_model: row.outcome for row in pleat.rows()} == {"short": "ok", "endless": "partial"}
    assert not pleat.faults()


async def test_sigterm_lets_a_body_arrive_and_closes_idle_connections(provider, tmp_path, connect):
    body = json.dumps({"model": "gpt-4o", "messages": [user("Hi")]}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
    async with (
        Pleat(provider.url, tmp_path / "data", shutdown_grace_seconds=600) as pleat,
        asyncio.timeout(60),
    ):
        idle, _ = await connect(pleat.origin, b"")
        reader, writer = await connect(pleat.origin, head + body[:10])
        await pleat.health()
        pleat.process.terminate()
        assert await idle.read() == b""
        writer.write(body[10:])
        assert (await reader.read()).startswith(b"HTTP/1.1 200")
        assert await pleat.process.wait() == 0
    assert [row.outcome for row in pleat.rows()] == ["ok"]


async def test_with_no_descriptor_left_the_upstream_is_not_blamed(provider, tmp_path):
    async with Pleat(provider.url, tmp_path / "data") as pleat, Client(pleat.url) as client:
        hello = {"model": "gpt-4o", "messages": [user("Hi")]}

        async def hang_up(request, received):
            return web.json_response({}, headers={"connection": "close"})

        provider.intercept = hang_up
        assert (await client.post(hello)).status == 200
        limits = resource.prlimit(pleat.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pleat.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        answer = await client.post(hello)
        resource.prlimit(pleat.process.pid, resource.RLIMIT_NOFILE, limits)
        assert answer.status == 503 and b"ulimit" in answer.body and b"upstream" not in answer.body
        await eventually(lambda: "open_files" in [row.error_class for row in pleat.rows()])


@contextlib.asynccontextmanager
async def with_unread_log(provider, tmp_path, workers, calls):
    """A server whose log is a pipe that holds far less than the lines of the calls that it has answered."""
    main = "import proxy.logs, proxy.cli; proxy.logs._MOST_WAITING_BYTES = 8192; proxy.cli.main()"
    flags = ["--port=0", f"--upstream={provider.url}", f"--data-dir={tmp_path}", f"--workers={workers}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pipesize": 4096}
    with subprocess.Popen([sys.executable, "-c", main, "serve", *flags], **pipes) as process:
        try:
            greeting = await asyncio.to_thread(lambda: [process.stdout.readline() for _ in range(3)])
            origin = re.search(rb"=(\S+)/v1", greeting[-1])[1].decode()
            async with asyncio.timeout(90):
                for _ in range(calls):
                    await call(origin, [user("Hi")])
                yield process
        finally:
            process.kill()


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_log_that_is_read_late_has_or_counts_every_line(provider, tmp_path, workers):
    async with with_unread_log(provider, tmp_path, workers, calls=200) as process:
        process.terminate()
        lines = list(map(json.loads, await asyncio.to_thread(process.stderr.readlines)))
    dropped = sum(line.get("dropped_lines", 0) for line in lines)
    assert dropped and dropped + [line["event"] for line in lines].count("call") == 200


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_log_that_is_never_read_does_not_hold_up_the_exit(provider, tmp_path, workers):
    async with with_unread_log(provider, tmp_path, workers, calls=60) as process:
        process.terminate()
        assert await asyncio.to_thread(process.wait) == 0


async def test_two_servers_share_one_data_folder(provider, start_proxy, spawn_proxy):
    first, (_, second) = await start_proxy(threshold=3000), await spawn_proxy("--threshold", "3000")
    booked = await asyncio.gather(*(call(origin, agent_run(12)) for origin in [first.origin, second] * 4))
    assert len(provider.summaries) == len({seen.raw for seen in provider.calls}) == 1
    assert sorted(row.id for row in first.rows("client")) == sorted(booked)


async def test_workers_share_summaries_and_metrics_and_are_replaced(provider, tmp_path):
    async with Pleat(provider.url, tmp_path / "data", workers=2, threshold=3000) as pleat:
        workers = children(pleat.process.pid)
        assert len(workers) == 2
        booked = await asyncio.gather(*(call(pleat.origin, agent_run(12)) for _ in range(24)))
        assert len(provider.summaries) == len({seen.raw for seen in provider.calls}) == 1

        async def counted():
            async with aiohttp.request("GET", f"{pleat.origin}/metrics") as response:
                figures = re.findall(r'pleat_calls_total\{.*"client"\} (\S+)', await response.text())
            return sum(map(float, figures)) == len(booked)

        await eventually(counted)
        os.kill(workers[0], signal.SIGKILL)
        await eventually(lambda: len(set(children(pleat.process.pid)) - {workers[0]}) == 2)
        workers = children(pleat.process.pid)
        booked += await asyncio.gather(*(call(pleat.origin, agent_run(12)) for _ in range(24)))
        assert len(provider.summaries) == len({seen.raw for seen in provider.calls}) == 1
        await eventually(counted)

        pleat.process.terminate()
        assert await pleat.process.wait() == 0
        for pid in workers:
            with pytest.raises(ProcessLookupError):
                os.kill(pid, 0)
    assert sorted(row.id for row in pleat.rows() if row.purpose == "client") == sorted(booked)
    assert not pleat.faults()
    lines = list(map(json.loads, pleat.log_path.read_text().splitlines()))
    assert [line["status"] for line in lines if "a worker has died" in line["event"]] == [-signal.SIGKILL]


async def test_workers_that_cannot_start_end_the_command(provider, tmp_path):
    pleat = Pleat(provider.url, tmp_path / "data", workers=2, upstream_key_env="NOT_SET")
    with pytest.raises(RuntimeError, match="NOT_SET, but it is not set"):
        await pleat.start()
    assert await pleat.process.wait() == 1
