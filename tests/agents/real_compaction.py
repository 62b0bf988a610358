"""Real Codex and real Claude Code compact a history of three times the window themselves, and go on.

The file's name keeps it out of the default suite. To run it:

    tests/agents/install-node-agents .agents
    NODE_AGENTS=.agents pytest tests/agents/real_compaction.py
"""

import asyncio
import json
import re
import sys

import pytest

from proxy.history.message import ToolCall
from proxy.ledger.write_queue import open_ledger
from proxy.settings import Settings
from proxy.simulator import ScriptedReply, Simulator
from proxy.simulator.messages import UNBOUND
from proxy.store import Scope
from tests.agents.claude_harness import ClaudeCode, long_steps
from tests.agents.real_node_agents import installs  # noqa: F401 (a fixture)
from tests.support.node_agents import Codex

CLAUDE = "npm/claude/node_modules/@anthropic-ai/claude-code-linux-x64/claude"
REQUEST = "Check every batch of ticket ZX-4471."
FOLLOW_UP = "Check the remaining batches too."
SUMMARY = "The first batches of ZX-4471 are in order, by the agent's own account."
LINES = 400
STEPS_BEFORE, STEPS_AFTER = 26, 9


@pytest.fixture
async def provider():
    async with Simulator(window_tokens=36_000) as simulator:
        yield simulator


def check(provider, rows, project):
    """`rows` are the ledger's, in order. The client's compaction is the call that SUMMARY answered."""
    calls = [call for call in provider.calls if not call.error]
    assert (project / "steps.txt").read_text().split() == list(map(str, range(STEPS_BEFORE + STEPS_AFTER)))
    ((at, asked),) = [(at, call) for at, call in enumerate(calls) if SUMMARY in call.reply.text]
    row, last = rows[at], provider.calls[-1].prompt.text
    print(f"compacted {row.tokens_original:,} tokens as {asked.tokens:,}: {row.compaction}")
    assert row.tokens_original > 3 * provider.window_tokens and row.checkpoint_id
    assert REQUEST in asked.prompt.text and f"batch {STEPS_BEFORE - 1} was checked" in asked.prompt.text
    assert SUMMARY in last and FOLLOW_UP in last
    assert rows[at + 1].tokens_original < provider.window_tokens < rows[-1].tokens_original
    return asked


async def compact_in_codex(codex, thread, flags):
    """Do what `/compact` does in Codex's terminal, which is a client of this same server."""
    process = await asyncio.create_subprocess_exec(
        *(codex.installed("codex", ".bin/codex"), *flags, "app-server"),
        cwd=codex.project,
        env=codex.environment(),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=2**26,
    )

    async def heard(wanted):
        while line := await process.stdout.readline():
            message = json.loads(line)
            assert "error" not in message and message.get("method") != "error", message
            if wanted in (message.get("id"), message.get("method")):
                return message
        raise AssertionError("Codex has stopped")

    requests = {
        "initialize": {"clientInfo": {"name": "test", "version": "1"}},
        "thread/resume": {"threadId": thread},
        "thread/compact/start": {"threadId": thread},
    }
    try:
        async with asyncio.timeout(200):
            for number, (method, params) in enumerate(requests.items(), 1):
                process.stdin.write(
                    json.dumps({"id": number, "method": method, "params": params}).encode() + b"\n"
                )
                await heard(number)
            assert (await heard("turn/completed"))["params"]["turn"]["status"] == "completed"
            process.stdin.close()
            await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()


class CodexUnderRun(Codex):
    async def execute(self, *command, **variables):
        settings = {"PLEAT_CONTEXT_WINDOW": "36000", "PLEAT_DOWNLOAD_VOCABULARY": "false"}
        return await super().execute(sys.executable, "-m", "proxy", "run", "--", *command, **settings)


async def test_codex_resumes_under_pleat_run_with_its_checkpoint(installs, provider, tmp_path):  # noqa: F811
    codex, pending = CodexUnderRun(installs, tmp_path / "home", provider.url), list(range(8))
    codex.add_rule("Be careful.")

    def script(received):
        if not pending:
            return ScriptedReply("All done.")
        command = f"seq -f 'record %g of batch {(n := pending.pop(0))} was checked and is in order' {LINES}"
        return ScriptedReply(calls=(ToolCall(f"call_{n}", *codex.shell(command)),))

    provider.script = script
    await codex.say(REQUEST)
    await codex.say(FOLLOW_UP, resume=True)
    with open_ledger(Settings(data_dir=codex.home / ".local/share/pleat")) as store, store.read() as reader:
        *_, before, resumed = [row for row in reader.calls(Scope()) if row.purpose == "client"]
        assert reader.checkpoints(resumed.conversation)[-1].method == "summary"
    assert before.tag != resumed.tag and before.conversation == resumed.conversation
    assert before.checkpoint_id == resumed.checkpoint_id and resumed.compaction.startswith("reused")
    assert not any(call.error for call in provider.calls)


# With OpenAI, Codex has the provider compact. With any other, it asks the model for a summary.
@pytest.mark.parametrize("provider_name", ["OpenAI", "other"])
async def test_codex(installs, provider, start_proxy, tmp_path, provider_name):  # noqa: F811
    proxy = await start_proxy(context_window=provider.window_tokens)
    codex, flags = (
        Codex(installs, tmp_path / "home", proxy.url),
        ("-c", f'model_providers.pleat.name="{provider_name}"'),
    )
    codex.add_rule("Be careful.")
    pending = []

    def script(received):
        if '"compaction"' in received.headers.get("x-codex-turn-metadata", ""):
            return ScriptedReply(SUMMARY)
        if not pending:
            return ScriptedReply("All done.")
        n = pending.pop(0)
        command = (
            f"echo {n} >> steps.txt; seq -f 'record %g of batch {n} was checked and is in order' {LINES}"
        )
        return ScriptedReply(calls=(ToolCall(f"call_{n}", *codex.shell(command)),))

    provider.script = script
    pending += range(STEPS_BEFORE)
    printed = await codex.say(REQUEST, *flags)
    await compact_in_codex(codex, re.search(r"session id: (\S+)", printed)[1], flags)
    pending += range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER)
    await codex.say(FOLLOW_UP, *flags, resume=True)
    await proxy.stop()
    assert [received.error for received in provider.received if received.api and received.error] == []
    asked = check(provider, proxy.rows("client"), codex.project)
    assert asked.reply.compacts == (provider_name == "OpenAI")


async def test_claude_code(installs, tmp_path):  # noqa: F811
    settings = f"context_window = 40000\ndata_dir = {json.dumps(str(tmp_path / 'data'))}"
    async with ClaudeCode(installs / CLAUDE, tmp_path, settings, window_tokens=40_000) as claude:

        def script(received):
            if received.headers.get("x-claude-code-request-class") == "compaction":
                return ScriptedReply(f"<summary>{SUMMARY}</summary>")
            return claude.model(received)

        claude.provider.script = script
        claude.model.replies += [
            *long_steps(range(STEPS_BEFORE), LINES),
            ScriptedReply("The first part is done."),
        ]
        await claude.ask(REQUEST)
        await claude.ask("/compact", "-c")
        claude.model.replies += [
            *long_steps(range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER), LINES),
            ScriptedReply("All done."),
        ]
        assert "All done." in await claude.ask(FOLLOW_UP, "-c")
    # Claude Code keeps its last reply after the summary, with thinking that is now void. Pleat repairs that.
    assert claude.refusals in ([], [UNBOUND])
    with open_ledger(Settings(data_dir=tmp_path / "data")) as store, store.read() as reader:
        rows = [row for row in reader.calls(Scope()) if row.purpose == "client"]
    check(claude.provider, rows, claude.project)
