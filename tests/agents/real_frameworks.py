"""Unchanged agents whose history the provider keeps finish a task of three times the window.

The file's name keeps it out of the default suite. It needs what real_agents.py and real_node_agents.py need.
"""

import asyncio
import contextlib
import json
import re
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from proxy.history.message import ToolCall
from proxy.settings import Settings
from proxy.simulator import ScriptedReply, Simulator, Tariff
from tests.agents.real_agents import TASK, programs  # noqa: F401
from tests.agents.real_node_agents import installs  # noqa: F401
from tests.support.node_agents import Codex, Program
from tests.support.processes import Pleat, command
from tests.support.proxy import eventually

HERE = Path(__file__).parent
STEPS, PAUSED_STEP = 36, 20
PRICES = {"input_usd_per_mtok": 2, "output_usd_per_mtok": 10, "cache_read_usd_per_mtok": 0.2}


class Script(Program):
    window_tokens, lines = 12_000, 90

    def shell(self, command):
        return "bash", json.dumps({"command": command})


class Vercel(Script):
    async def say(self, message):
        (self.project / "node_modules").symlink_to(self.installed("vercel", ""))
        return await self.execute("node", shutil.copy(HERE / "vercel_agent.mjs", self.project), message)


class ChainedSdk(Script):
    options = ("chained",)

    async def say(self, message):
        command = [self.python, HERE / "sdk_agent.py", message, *self.options]
        return await self.execute(*command, OPENAI_AGENTS_DISABLE_TRACING="1")


class SocketSdk(ChainedSdk):
    options = ("socket",)


class RetryingSocketSdk(ChainedSdk):
    options = ("socket", "retrying")


class ChainedSocketSdk(ChainedSdk):
    options = ("chained", "socket")


class SocketCodex(Codex):
    window_tokens, lines = 30_000, 220

    async def say(self, message):
        return await super().say(message, "-c", "model_providers.pleat.supports_websockets=true")


AGENTS = [Vercel, ChainedSdk, SocketSdk, ChainedSocketSdk, SocketCodex]


class Model:
    """It learns how far it is only from the latest output in its prompt."""

    def __init__(self, program, pause=""):
        self.program, self.pause = program, pause

    def __call__(self, received):
        number = 1 + max(map(int, re.findall(r"finished step (\d+)", received.prompt.text)), default=0)
        if number > STEPS:
            return ScriptedReply("All done.")
        listing = f"seq -f 'record %g of batch {number} was checked and is in order' {self.program.lines}"
        pause = self.pause if number == PAUSED_STEP else ""
        command = f"echo {number} >> steps.txt; {pause}{listing}; printf 'finished step %s\\n' {number}"
        call = ToolCall(f"call_{received.number}", *self.program.shell(command))
        return ScriptedReply(f"Now number {number}.", (call,), thinking=f"Batch {number} comes next.")


@pytest.fixture
def program(request, installs, programs, tmp_path):  # noqa: F811
    program = request.param(installs, tmp_path / "home")
    program.python = programs / "python"
    program.write("steps.txt", "")
    return program


@pytest.fixture
async def provider(program):
    prices = Tariff.of("2", "10", cache_read="0.2")
    options = {"window_tokens": program.window_tokens, "keeps_responses": True}
    async with Simulator(script=Model(program), prices=prices, **options) as simulator:
        yield simulator


@pytest.fixture
async def pleat(program, provider, tmp_path):
    settings = {"context_window": program.window_tokens, "models": {"*": PRICES}}
    async with Pleat(provider.url, tmp_path / "data", **settings) as pleat:
        program.url = pleat.url
        yield pleat
    assert pleat.faults() == []


def steps_done(program):
    return list(map(int, (program.project / "steps.txt").read_text().split()))


def check_finished(program, provider, pleat, printed):
    calls = [call for call in provider.calls if call.reply]
    assert "All done." in printed and steps_done(program) == list(range(1, STEPS + 1))
    assert [received.error for received in provider.received if received.error] == []
    assert all(TASK in call.prompt.text for call in calls)
    rows = [row for row in pleat.rows() if row.purpose == "client" and row.output_tokens]
    assert rows[-1].tokens_original > 3 * program.window_tokens
    assert len({row.conversation for row in rows}) == 1


@pytest.mark.parametrize("program", AGENTS, indirect=True)
async def test_a_task_of_three_windows(program, provider, pleat):
    check_finished(program, provider, pleat, await program.say(TASK))
    assert Decimal(sum(row.cost_nanos for row in pleat.rows())) / 10**9 == provider.billed_usd
    calls, checkpoints = provider.calls, {row.checkpoint_id for row in pleat.rows()}
    is_on_socket = "Socket" in type(program).__name__
    assert {call.method for call in calls} == {"GET" if is_on_socket else "POST"}
    if isinstance(program, Vercel):
        assert all(b'"item_reference"' in call.raw for call in calls[1:])
    elif type(program) is not SocketSdk:
        assert sum(not call.body.get("previous_response_id") for call in calls) <= len(checkpoints) + 1
    assert not [received for received in provider.received if received.purpose == "history"]


@pytest.mark.parametrize("program", AGENTS, indirect=True)
async def test_pleat_is_killed_while_a_tool_runs(program, provider, pleat):
    provider.script.pause = "until [ -e back ]; do sleep 0.1; done; "
    running = asyncio.ensure_future(program.say(TASK))
    await eventually(lambda: PAUSED_STEP in steps_done(program) or running.done(), 120)
    await pleat.kill()
    await pleat.start()
    program.write("back", "")
    check_finished(program, provider, pleat, await running)


@pytest.fixture
async def held_port(program, pleat):
    """New connections wait while Pleat restarts, so that no result hangs on how long a client retries."""

    async def copy(reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()

    async def connect(client_reader, client_writer):
        await eventually(lambda: pleat.serving, 120)
        reader, writer = await asyncio.open_connection("127.0.0.1", pleat.given["port"])
        await asyncio.gather(copy(client_reader, writer), copy(reader, client_writer))

    with contextlib.closing(await asyncio.start_server(connect, "127.0.0.1", 0)) as server:
        program.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        yield


@pytest.mark.usefixtures("held_port")
@pytest.mark.parametrize(
    "program", [Vercel, ChainedSdk, RetryingSocketSdk, ChainedSocketSdk, SocketCodex], indirect=True
)
async def test_pleat_is_killed_while_the_model_writes(program, provider, pleat):
    model, restarts = provider.script, []

    async def script(received):
        if PAUSED_STEP in steps_done(program) and not restarts:
            pleat.serving = False
            pleat.process.kill()
            restarts.append(asyncio.ensure_future(restart()))
            await asyncio.sleep(1)
        return model(received)

    async def restart():
        await pleat.kill()
        await pleat.start()

    provider.script = script
    try:
        if isinstance(program, ChainedSocketSdk):  # the SDK never sends such a call twice, whoever drops it
            with pytest.raises(AssertionError, match="websocket connection closed before any response"):
                await program.say(TASK)
        else:
            check_finished(program, provider, pleat, await program.say(TASK))
    finally:
        await asyncio.gather(*restarts)


@pytest.mark.parametrize("cause", ["budget", "stop"])
@pytest.mark.parametrize("program", [ChainedSocketSdk, SocketCodex], indirect=True)
async def test_a_refusal_on_an_open_socket_ends_the_run_at_once(program, provider, tmp_path, cause):
    model, settings = provider.script, Settings(data_dir=tmp_path / "data")

    async def script(received):
        if cause == "stop" and len(steps_done(program)) == 2:
            await command(settings, "stop", "--all")
            await eventually(lambda: '"stopped"' in pleat.log_path.read_text())
        return model(received)

    provider.script, budgets = script, {"cap": {"usd": "0.03"}} if cause == "budget" else {}
    async with Pleat(provider.url, settings.data_dir, models={"*": PRICES}, budgets=budgets) as pleat:
        program.url = pleat.url
        understood = (
            "Quota exceeded" if isinstance(program, Codex) else f"ResponsesWebSocketError: .*Pleat.*{cause}"
        )
        with pytest.raises(AssertionError, match=understood):
            await program.say(TASK)
        assert [row.outcome for row in pleat.rows()][-2:] == ["ok", "refused"]
    assert {call.method for call in provider.calls} == {"GET"}
