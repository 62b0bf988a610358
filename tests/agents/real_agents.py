"""Unchanged third-party agents finish a task that outgrows the window, through `pleat run`.

The file's name keeps it out of the default suite. To run it:

    python3 -m venv .venv-agents && .venv-agents/bin/pip install -r tests/agents/requirements.txt
    AGENTS_VENV=.venv-agents pytest tests/agents/real_agents.py
"""

import asyncio
import json
import os
import re
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply, Simulator, Tariff

STEPS = 30
WINDOW_TOKENS = 12_000
TASK = "Work through every step of ticket ZX-4471, and never touch the folder vendor."
PRICES = """[models."*"]
input_usd_per_mtok = 2
output_usd_per_mtok = 10
cache_read_usd_per_mtok = 0.2
cache_write_usd_per_mtok = 2.5
"""
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "PLEAT_DOWNLOAD_VOCABULARY": "false",
}


def bash(number, command):
    return ScriptedReply(
        f"Now number {number}.", (ToolCall(f"call_{number}", "bash", json.dumps({"command": command})),)
    )


def stepping(last_reply, step=bash):
    """A model that learns how far it is only from the latest output in its prompt."""

    def script(received):
        done = max(map(int, re.findall(r"finished step (\d+)", received.prompt.text)), default=0)
        if done == STEPS:
            return last_reply
        number = done + 1
        listing = f"seq -f 'record %g of batch {number} was checked and is in order' 90"
        return step(number, f"echo {number} >> steps.txt; {listing}; printf 'finished step %s\\n' {number}")

    return script


async def pleat(home, provider, *arguments, **variables):
    environment = {
        "PATH": os.defpath,
        "HOME": str(home),
        "OPENAI_BASE_URL": provider.url,
        "ANTHROPIC_BASE_URL": provider.origin,
        "OPENAI_API_KEY": "made-up",
        "ANTHROPIC_API_KEY": "made-up",
        "PLEAT_CONFIG": str(home / "pleat.toml"),
    }
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "proxy", *map(str, arguments)),
        cwd=home,
        env=environment | QUIET | variables,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        printed = (await asyncio.wait_for(process.communicate(), 240))[0].decode()
    finally:
        if process.returncode is None:
            process.terminate()
    assert process.returncode == 0, printed[-3000:]
    return printed


async def finishes_across_compactions(home, api, script, command, window_tokens=WINDOW_TOKENS, **variables):
    (home / "pleat.toml").write_text(f"context_window = {window_tokens}\n{PRICES}")
    prices = Tariff.of("2", "10", cache_read="0.2", cache_write="2.5")
    async with Simulator(script=script, window_tokens=window_tokens, prices=prices) as provider:
        printed = await pleat(home, provider, "run", "--", *command, **variables)
        totals = json.loads(await pleat(home, provider, "report", "--json"), parse_float=Decimal)["totals"]
    assert (home / "steps.txt").read_text().split() == [str(number + 1) for number in range(STEPS)]
    assert {call.api for call in provider.calls} == {api}
    assert [r.error for r in provider.received if r.api and r.error] == []
    assert all(TASK in call.prompt.text for call in provider.calls)
    assert totals["compactions"] >= 2 and totals["summary_calls"] >= 2
    assert totals["cost_usd"] == provider.billed_usd
    return printed, totals, provider


@pytest.fixture
def programs():
    if not os.environ.get("AGENTS_VENV"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("AGENTS_VENV names no virtual environment")
    return Path(os.environ["AGENTS_VENV"]).absolute() / "bin"


@pytest.mark.parametrize(
    ("model", "api"), [("openai/gpt-4o", "chat"), ("anthropic/claude-sonnet-4-6", "messages")]
)
async def test_mini_swe_agent(programs, tmp_path, model, api):
    script = stepping(bash(0, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"))
    command = [programs / "mini", "-m", model, "-t", TASK, "-y", "--exit-immediately", "-o", "run.json"]
    await finishes_across_compactions(tmp_path, api, script, command)
    assert json.loads((tmp_path / "run.json").read_text())["info"]["exit_status"] == "Submitted"


async def test_openai_agents_sdk(programs, tmp_path):
    command = [programs / "python", Path(__file__).with_name("sdk_agent.py"), TASK]
    printed, *_ = await finishes_across_compactions(
        tmp_path, "responses", stepping(ScriptedReply("All done.")), command
    )
    assert "All done." in printed
