"""A simulated provider, and the real proxy in front of it: in this process, or in one of its own."""

import asyncio
import contextlib
import io
import json
import re
import sys
import time
from dataclasses import dataclass, field

import aiohttp
import pytest

from proxy.ledger.write_queue import open_ledger
from proxy.logs import configure_logging
from proxy.server.app import serving_on
from proxy.server.services import Services
from proxy.server.sockets import listen, origin_of
from proxy.settings import Settings
from proxy.simulator import Client, Simulator
from proxy.store import Scope

KEY = {"authorization": "Bearer made-up-key"}


async def eventually(check, seconds=20):
    """Wait until `check` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        found = check()
        found = await found if asyncio.iscoroutine(found) else found
        if found:
            return found
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.02)


@dataclass
class Proxy:
    settings: Settings
    origin: str
    services: Services
    http: aiohttp.ClientSession
    log: io.StringIO = field(repr=False)
    stack: contextlib.AsyncExitStack = field(repr=False)

    @property
    def url(self):
        return f"{self.origin}/v1"

    async def client(self, api="chat", **options):
        return await self.stack.enter_async_context(Client(self.url, api=api, **options))

    async def post(self, body, path="/v1/chat/completions", headers=None):
        """Returns the response with its body read into `.data`."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json", **KEY, **(headers or {})}
        if "/messages" in path:
            headers.setdefault("anthropic-version", "2023-06-01")
        async with self.http.post(
            self.origin + path, data=aiohttp.BytesPayload(data), headers=headers
        ) as response:
            response.data = await response.read()
            return response

    async def chat(self, messages, headers=None, **fields):
        return await self.post({"model": "gpt-4o", "messages": messages, **fields}, headers=headers)

    async def health(self):
        async with self.http.get(f"{self.origin}/healthz") as response:
            return await response.json()

    def read(self, query):
        with open_ledger(self.settings) as store, store.read() as reader:
            return query(reader)

    def rows(self, purpose=None):
        rows = self.read(lambda reader: list(reader.calls(Scope())))
        return [row for row in rows if purpose in (None, row.purpose)]

    def checkpoints(self):
        names = {row.conversation for row in self.rows()}
        return self.read(
            lambda reader: [
                found for name in names for found in reader.checkpoints(name) if found.conversation == name
            ]
        )

    def logged(self, text=""):
        """The lines of the last few milliseconds' calls may still be to come."""
        return [line for line in map(json.loads, self.log.getvalue().splitlines()) if text in line["event"]]

    async def summaries_done(self):
        await self.services.engine.summaries_done()

    async def stop(self):
        await self.stack.aclose()


@pytest.fixture
async def provider():
    async with Simulator(strict_template=True) as simulator:
        yield simulator


@pytest.fixture
async def start_proxy(provider, tmp_path):
    """`await start_proxy(**settings)`. A test fails if Pleat logs a fault, unless `faults=True`."""
    log, started, tolerant = io.StringIO(), [], []

    async def start(*, clock=time.time, faults=False, **overrides):
        usual = {"upstream": provider.url, "data_dir": tmp_path / "data", "port": 0, "log_format": "json"}
        quiet = {"download_vocabulary": False, "discover_window": False, "shutdown_grace_seconds": 0.2}
        settings = Settings(**usual | quiet | overrides)
        configure_logging(settings, log)
        stack = contextlib.AsyncExitStack()
        origin = origin_of(sock := listen(settings)[0])
        services = await stack.enter_async_context(serving_on(sock, settings, clock))
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        started.append(proxy := Proxy(settings, origin, services, http, log, stack))
        tolerant.append(faults)

        async def loaded():
            return (await proxy.health())["loaded"]

        await eventually(loaded)
        return proxy

    yield start
    for proxy in reversed(started):
        await proxy.stop()
    if started and not any(tolerant):
        assert not [line for line in started[0].logged() if "fault" in line or "exception" in line]


@pytest.fixture
async def spawn_proxy(provider, tmp_path):
    """`process, origin = await spawn_proxy(*flags)`: `pleat serve`, with its log in tmp_path / "log"."""
    processes = []

    async def spawn(*flags):
        usual = ["--port", "0", "--upstream", provider.url, "--data-dir", str(tmp_path / "data")]
        with (tmp_path / "log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-m",
                "proxy",
                "serve",
                *usual,
                *flags,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        processes.append(process)
        while line := await process.stdout.readline():
            if found := re.search(rb"export OPENAI_BASE_URL=(\S+)/v1", line):
                return process, found[1].decode()
        raise AssertionError((tmp_path / "log").read_text())

    yield spawn
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
