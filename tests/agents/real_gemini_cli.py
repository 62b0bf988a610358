"""Unchanged Gemini CLI through `pleat run`: two compactions, a resumed session, and the books.

The file's name keeps it out of the default suite. To run it:

    tests/agents/install-node-agents .agents
    NODE_AGENTS=.agents pytest tests/agents/real_gemini_cli.py
"""

import json
import sys
from decimal import Decimal

import pytest

from proxy.history.message import ToolCall
from proxy.ledger.write_queue import open_ledger
from proxy.settings import Settings
from proxy.simulator import ScriptedReply, Simulator, Tariff
from proxy.store import Scope
from proxy.wire.reply import NANOS_PER_USD
from tests.agents.real_node_agents import installs  # noqa: F401
from tests.support.node_agents import Program

REQUEST = "Work through every batch of ticket ZX-4471, and never touch the folder vendor."
FOLLOW_UP = "Check the remaining batches too, on staging only."
PROJECT_RULE = "Commit messages are written in the imperative."
FOLDER_RULE = "Amounts in billing are whole cents, never floats."
SKILL = "Tag the commit before publishing, and sign the tag with key R7."
STEPS_PER_TURN = 8
QUIET = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "model": {"disableLoopDetection": True},
    "tools": {"useRipgrep": False},  # it would download one
}
LOGINS = {
    "key": {"GEMINI_API_KEY": "made-up"},
    "vertex": {"GOOGLE_API_KEY": "made-up", "GOOGLE_GENAI_USE_VERTEXAI": "true"},
}


class GeminiCli(Program):
    async def run(self, provider, login, *arguments, flags=("--threshold", "19000")):
        """One run, with no login saved, as on a first use."""
        self.write(self.home / ".gemini/settings.json", QUIET)
        pleat = [sys.executable, "-m", "proxy", "run", "--data-dir", self.home / "data", *flags]
        pleat += ["--upstream", provider.url, "--gemini-upstream", provider.origin]
        gemini = [self.installed("gemini", ".bin/gemini"), "-m", "gemini-3.1-pro-preview", "--yolo"]
        variables = {"GEMINI_CLI_TRUST_WORKSPACE": "true", "PLEAT_DOWNLOAD_VOCABULARY": "false"}
        variables["METADATA_SERVER_DETECTION"] = "none"
        return await self.execute(*pleat, "--", *gemini, *arguments, **variables, **LOGINS[login])

    def books(self):
        with open_ledger(Settings(data_dir=self.home / "data")) as store, store.read() as reader:
            return list(reader.calls(Scope()))


class Model:
    """Makes the calls that it is given, one for each request, and then answers."""

    def __init__(self):
        self.pending = []

    def add_steps(self, first):
        for number in range(first, first + STEPS_PER_TURN):
            listing = f"seq -f 'record %g of batch {number} was checked and is in order' 110"
            self.pending.append(("run_shell_command", {"command": f"echo {number} >> steps.txt; {listing}"}))

    def __call__(self, received):
        if not self.pending:
            return ScriptedReply("All done.")
        tool, arguments = self.pending.pop(0)
        return ScriptedReply(
            "On to the next one.", (ToolCall(f"call_{received.number}", tool, json.dumps(arguments)),)
        )


@pytest.fixture
async def provider():
    prices = Tariff.of("2", "12", cache_read="0.2")  # as published, so that Pleat's price list is checked too
    async with Simulator(script=Model(), prices=prices, keys=["made-up"]) as simulator:
        yield simulator


@pytest.fixture
def gemini(installs, tmp_path):  # noqa: F811
    program = GeminiCli(installs, tmp_path / "home")
    program.write("GEMINI.md", PROJECT_RULE)
    program.write("billing/GEMINI.md", FOLDER_RULE)
    program.write("billing/rates.py", "RATE = 1\n")
    program.write(program.skill_file, f"---\nname: release\ndescription: How to release\n---\n{SKILL}\n")
    return program


@pytest.mark.parametrize("login", LOGINS)
async def test_a_session_is_compacted_resumed_and_booked(gemini, provider, login, tmp_path):
    # Its first message lists the folder anew on a resume. One session has a new file by then.
    if same_opening := login == "key":
        gemini.write("steps.txt", "")
    model = provider.script
    model.pending += [
        ("activate_skill", {"name": "release"}),
        ("read_file", {"file_path": "billing/rates.py"}),
    ]
    model.add_steps(1)
    await gemini.run(provider, login, "-p", REQUEST)
    earlier_rows, earlier_prompt = gemini.books(), provider.calls[-1].prompt
    model.add_steps(STEPS_PER_TURN + 1)
    model.pending.append(("run_shell_command", {"command": "echo pleat:unfold 3"}))
    await gemini.run(provider, login, "--resume", "latest", "-p", FOLLOW_UP)

    rows, last = gemini.books(), provider.calls[-1].prompt
    shown = "\n\n".join(f"[{b.role} {b.kind}]\n{b.text}" for b in last.blocks if b.kind != "tool")
    (tmp_path / "last-prompt.txt").write_text(shown)
    assert [received.error for received in provider.calls + provider.summaries if received.error] == []
    assert {received.cloud for received in provider.calls} == {"vertex" if login == "vertex" else ""}
    assert (gemini.project / "steps.txt").read_text().split() == [
        str(n + 1) for n in range(2 * STEPS_PER_TURN)
    ]
    assert sum(row.cost_nanos for row in rows) == provider.billed_usd * NANOS_PER_USD > Decimal(0)
    assert len({row.conversation for row in rows}) == 1

    before, after = (
        [r.checkpoint_id for r in found if r.purpose == "client"] for found in (earlier_rows, rows)
    )
    assert before[-1] and len(set(after) - {""}) >= 2
    assert (after[len(before)] == before[-1]) == same_opening
    orders = (REQUEST, FOLLOW_UP, PROJECT_RULE, FOLDER_RULE, SKILL)
    assert [order for order in orders if order not in last.text] == []
    assert "record 55 of batch 1 was" not in earlier_prompt.text
    assert "record 55 of batch 1 was checked" in last.blocks[-1].text
