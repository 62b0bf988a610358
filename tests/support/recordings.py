import asyncio
import json

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator import ScriptedRun, Tool


@pytest.fixture
def pleat(tmp_path):
    """`await pleat(*arguments, status=0)`, in a thread, so that this test's servers keep answering."""

    async def run(command, *arguments, status=0, **environ):
        words = [command, "--data-dir", str(tmp_path / "data"), *map(str, arguments)]
        result = await asyncio.to_thread(CliRunner().invoke, main, words, env=environ, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def play(provider):
    """Send a run through a proxy call by call. Returns the answers."""

    async def send(proxy, run, name=None, api="chat", **options):
        provider.script, client, answers = run.script, await proxy.client(api, **options), []
        for history in run.histories():
            headers = {"x-pleat-conversation": name} if name else {}
            answers.append(await client.send(history, run.tools, headers=headers))
            assert not answers[-1].error
            await proxy.summaries_done()
        return answers

    return send


@pytest.fixture
def run_of():
    """A run from its steps: (tool, arguments, output), or a string for something that the user says."""

    def make(*steps, task="Fix the rounding bug.", last_words="All done."):
        messages = [Message(Role.SYSTEM, ("You are an agent.",)), Message(Role.USER, (task,))]
        for number, step in enumerate(steps):
            if isinstance(step, str):
                messages += [Message(Role.ASSISTANT, ("Shall I go on?",)), Message(Role.USER, (step,))]
                continue
            call = ToolCall(f"call_{number}", step[0], json.dumps(step[1]))
            result = ToolResult(call.id, step[2])
            messages += [Message(Role.ASSISTANT, calls=(call,)), Message(Role.TOOL, results=(result,))]
        tools = [Tool(name) for name in dict.fromkeys(s[0] for s in steps if not isinstance(s, str))]
        return ScriptedRun([*messages, Message(Role.ASSISTANT, (last_words,))], tools)

    return make
