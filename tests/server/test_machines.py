"""Middleboxes, the shipped nginx, and systems other than Linux."""

import asyncio
import os
import re
import shutil
import socket
import sys
import textwrap
from pathlib import Path

import aiohttp
import pytest
from yarl import URL

from proxy.errors import UserError
from proxy.server.sockets import listen
from proxy.settings import Settings
from proxy.upstream import client
from tests.support.histories import user
from tests.support.proxy import KEY, eventually

COMPOSE = (Path(__file__).parents[2] / "config" / "compose.yaml").read_text()


async def test_a_connection_that_a_middlebox_has_dropped_is_not_used_again(
    start_proxy, provider, monkeypatch
):
    """Each second stands for thirty."""
    assert client._IDLE_SECONDS < 30
    monkeypatch.setattr(client, "_IDLE_SECONDS", 1)
    writers = []

    async def copy(reader, writer):
        while data := await asyncio.wait_for(reader.read(2**16), 1.5):
            writer.write(data)

    async def middlebox(reader, writer):
        from_provider, to_provider = await asyncio.open_connection("127.0.0.1", provider.port)
        writers.extend((writer, to_provider))
        await asyncio.gather(copy(reader, to_provider), copy(from_provider, writer), return_exceptions=True)

    async with await asyncio.start_server(middlebox, "127.0.0.1") as server:
        proxy = await start_proxy(upstream=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1")
        try:
            await proxy.chat([user("Hi")])
            await asyncio.sleep(2)
            assert (await asyncio.wait_for(proxy.chat([user("Hi again")]), 10)).status == 200
        finally:
            for writer in writers:
                writer.transport.abort()


@pytest.mark.parametrize("path", ["/", "/t/run/", "/v1"])
async def test_a_post_to_the_bare_root_goes_nowhere(start_proxy, provider, path):
    response = await (await start_proxy()).post({"contents": [{"parts": [{"text": "Private."}]}]}, path)
    assert response.status == 404 and not provider.received


def test_workers_are_refused_where_they_could_not_share_the_port(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UserError, match="--workers"):
        listen(Settings(port=0), 4)


@pytest.fixture
async def behind_nginx(tmp_path):
    """`await behind_nginx(origin)`: the origin of compose.yaml's nginx, with that for its one replica."""
    if not (nginx := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nginx is not installed")
    processes = []

    async def start(origin):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        site = textwrap.dedent(re.search(r"(?s)content: \|\n(.*?)\n\nvolumes:", COMPOSE)[1]).replace(
            "$$", "$"
        )
        site = re.sub(r"resolver .*|server replica-2.*", "", site).replace(
            "listen 8787", f"listen 127.0.0.1:{port}"
        )
        site = site.replace("replica-1:8787 resolve", f"127.0.0.1:{URL(origin).port}")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        folders = "".join(f"{kind}_temp_path {tmp_path / kind};" for kind in kinds)
        main = (
            f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{ {folders}\n{site}\n}}"
        )
        (tmp_path / "nginx.conf").write_text(main)
        processes.append(
            await asyncio.create_subprocess_exec(nginx, "-e", "stderr", "-c", tmp_path / "nginx.conf")
        )
        await eventually((tmp_path / "pid").exists)
        return f"http://127.0.0.1:{port}"

    yield start
    for process in processes:
        process.terminate()
        await process.wait()


async def test_the_shipped_nginx_passes_session_ids_and_upgrades(start_proxy, behind_nginx):
    proxy = await start_proxy()
    origin, body = await behind_nginx(proxy.origin), {"model": "gpt-4o", "messages": [user("Hi")]}
    async with proxy.http.post(
        f"{origin}/v1/chat/completions", json=body, headers=KEY | {"session_id": "s1"}
    ) as reply:
        assert reply.headers["x-pleat-conversation"] == "s1"
    with pytest.raises(aiohttp.WSServerHandshakeError, match="426"):
        await proxy.http.ws_connect(f"{origin}/v1/realtime", headers=KEY)
