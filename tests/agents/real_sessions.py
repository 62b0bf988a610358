"""A session of an agent that sends no id is one conversation.

The file's name keeps it out of the default suite. It needs the agents from npm, and aider:

    python3 -m venv .venv-aider && .venv-aider/bin/pip install aider-chat==0.86.2
    NODE_AGENTS=.agents AIDER_VENV=.venv-aider pytest tests/agents/real_sessions.py
"""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply, Simulator
from tests.support.histories import prose
from tests.support.node_agents import Program, QwenCode

REQUEST = "Work through every batch of ticket ZX-4471."
EDITS = 8


def installed(variable):
    if not os.environ.get(variable):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{variable} names no folder")
    return Path(os.environ[variable]).absolute()


@pytest.fixture
async def provider():
    async with Simulator() as simulator:
        yield simulator


def the_only_conversation(proxy):
    (name,) = {row.conversation for row in proxy.rows()}
    return proxy.read(lambda reader: reader.conversation(name)), Counter(row.thread for row in proxy.rows())


@pytest.mark.parametrize("model", ["gpt-4o", "openai/some-local-model"])
async def test_aider(model, provider, start_proxy, tmp_path):
    def script(received):
        if "Act as an expert" not in received.prompt.text[:200]:
            return ScriptedReply(f"I asked you for change {received.number}.")
        line = f"STEP = {received.number}\n"
        edit = f"<<<<<<< SEARCH\n=======\n{line}>>>>>>> REPLACE\n" if model == "gpt-4o" else line
        return ScriptedReply(f"{prose(150, received.number)}\n\nsteps.py\n```python\n{edit}```\n")

    provider.script, proxy = script, await start_proxy()
    aider = Program(installed("AIDER_VENV"), tmp_path / "home", proxy.url)
    aider.write("steps.py", "STEP = 0\n")
    aider.write("rates.py", "def rate():\n    return 1\n")
    aider.write(aider.home / ".gitconfig", "[user]\nname = test\nemail = test@localhost\n")
    # With its list of models at hand, it does not try to fetch one.
    aider.write(aider.home / ".aider/caches/model_prices_and_context_window.json", {"none": {}})
    await aider.execute("sh", "-c", "git init -q && git add . && git commit -qm Start")
    aider.write(aider.home / "typed", "\n".join([REQUEST, *(f"Now batch {n}." for n in range(1, EDITS)), ""]))
    quiet = "--analytics-disable --no-check-update --no-show-model-warnings --no-show-release-notes"
    quiet += " --no-fancy-input --no-pretty"
    flags = f"--model {model} --yes-always --no-auto-lint --max-chat-history-tokens 500 {quiet}"
    await aider.execute(
        *("sh", "-c", f'exec "$0" {flags} steps.py < ~/typed', aider.installs / "bin/aider"),
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        OPENAI_API_BASE=proxy.url,
    )
    await proxy.stop()

    found, threads = the_only_conversation(proxy)
    assert (found.title, found.agent) == (REQUEST, "aider")
    assert threads["main"] == threads["side commit message"] == EDITS and threads["side summary"]


async def test_qwen_code_resumed_after_a_restart(provider, start_proxy, tmp_path):
    qwen, pending = QwenCode(installed("NODE_AGENTS"), tmp_path / "home"), []

    def script(received):
        if not pending or "You are Qwen Code" not in json.dumps(received.body["messages"][0])[:100]:
            return ScriptedReply("All done.")
        tool, arguments = pending.pop(0)
        return ScriptedReply("Next.", (ToolCall(f"call_{received.number}", tool, json.dumps(arguments)),))

    provider.script = script
    qwen.write("rates.py", "RATE = 1\n")
    subprocess.run(["git", "init", "--quiet"], cwd=qwen.project, check=True)
    delegating = (
        "agent",
        {"description": "look", "prompt": "Look around.", "subagent_type": "general-purpose"},
    )
    for message, calls in ((REQUEST, [qwen.shell("echo 1"), delegating]), ("Go on.", [qwen.shell("echo 2")])):
        proxy = await start_proxy()
        qwen.url = proxy.url
        pending += calls
        await qwen.say(message, resume=message != REQUEST)
        await proxy.stop()

    found, threads = the_only_conversation(proxy)
    assert (found.title, found.agent, found.project) == (REQUEST, "qwen-code", str(qwen.project))
    assert threads["main"] >= 5 and any(thread.startswith("subagent ") for thread in threads)
