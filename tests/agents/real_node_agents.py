"""Unchanged agents from npm keep their orders across two compactions and a resumed session.

The file's name keeps it out of the default suite. To run it:

    tests/agents/install-node-agents .venv-node
    NODE_AGENTS=.venv-node pytest tests/agents/real_node_agents.py

opencode's skills need ripgrep in /usr/bin. Each run leaves `last-prompt.txt` in its temporary folder.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply, Simulator, Tariff
from tests.support.node_agents import Cline, Codex, Opencode, Pi, QwenCode

REQUEST = "Work through every batch of ticket ZX-4471, and never touch the folder vendor."
FOLLOW_UP = "Check the remaining batches too, on staging only."
RULE = "Amounts in billing are whole cents, never floats."
SKILL = "Tag the commit before publishing, and sign the tag with key R7."
STEPS_PER_TURN = 7
ROOM_TOKENS = 7_000
"""How far the threshold is above the agent's first request."""


class Model:
    """Makes the calls that it is given, one for each request, and then answers."""

    def __init__(self, program):
        self.program, self.pending, self.requests = program, [], []

    def add_steps(self, first):
        for number in range(first, first + STEPS_PER_TURN):
            listing = f"seq -f 'record %g of batch {number} was checked and is in order' 110"
            self.pending.append(self.program.shell(f"echo {number} >> steps.txt; {listing}"))

    def __call__(self, received):
        if (
            not any(block.kind == "tool" for block in received.prompt.blocks)
            or "Managed memory" in received.prompt.blocks[-1].text
        ):
            return ScriptedReply("Batches")  # a title, or Qwen Code's notes to itself
        self.requests.append(received)
        if not self.pending:
            if FOLLOW_UP in received.prompt.text:
                self.program.answered.set()
            return ScriptedReply("All done.")
        tool, arguments = self.pending.pop(0)
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return ScriptedReply("On to the next one.", (ToolCall(f"call_{received.number}", tool, arguments),))


@pytest.fixture
def installs():
    if not os.environ.get("NODE_AGENTS"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "NODE_AGENTS names no folder of installed agents"
        )
    return Path(os.environ["NODE_AGENTS"]).absolute()


@pytest.fixture
async def provider():
    async with Simulator(prices=Tariff.of("2", "10", cache_read="0.2", cache_write="2.5")) as simulator:
        yield simulator


@pytest.fixture
def program(request, installs, tmp_path):
    program = request.param(installs, tmp_path / "home")
    program.add_rule(RULE)
    program.write(program.skill_file, f"---\nname: release\ndescription: How to release\n---\n{SKILL}\n")
    program.write("billing/rates.py", "RATE = 1\n")
    subprocess.run(["git", "init", "--quiet"], cwd=program.project, check=True)
    return program


@pytest.mark.parametrize("program", [Codex, Opencode, Pi, QwenCode, Cline], indirect=True)
async def test_orders_stay_in_force(program, provider, start_proxy, tmp_path):
    threshold = program.opening_tokens + ROOM_TOKENS
    proxy = await start_proxy(threshold=threshold, anthropic_upstream=provider.origin)
    program.url = proxy.url
    provider.script = model = Model(program)

    model.pending += program.loading_calls()
    model.add_steps(1)
    await program.say(REQUEST)
    before_resume = len(proxy.checkpoints())
    model.add_steps(STEPS_PER_TURN + 1)
    await program.say(FOLLOW_UP, resume=True)
    await proxy.stop()

    last = model.requests[-1]
    (tmp_path / "last-prompt.txt").write_text(
        "\n\n".join(f"[{b.role} {b.kind}]\n{b.text}" for b in last.prompt.blocks if b.kind != "tool")
    )
    assert [received.error for received in provider.received if received.error] == []
    assert (program.project / "steps.txt").read_text().split() == [
        str(n + 1) for n in range(2 * STEPS_PER_TURN)
    ]
    assert 1 <= before_resume < len(proxy.checkpoints())
    assert [order for order in (REQUEST, FOLLOW_UP, RULE, SKILL) if order not in last.prompt.text] == []
    # They are there as orders: the results that brought them have been folded.
    results = "".join(block.text for block in last.prompt.blocks if block.kind == "result")
    assert SKILL not in results and RULE not in results
    assert "record 55 of batch 1 " not in last.prompt.text
