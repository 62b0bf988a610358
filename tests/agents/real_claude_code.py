"""Real Claude Code finishes a long task through `pleat run` with every order still in force.

The file's name keeps it out of the default suite. To run it:

    tests/agents/install-node-agents .agents
    NODE_AGENTS=.agents pytest tests/agents/real_claude_code.py
"""

import os
import re
from pathlib import Path

import pytest

from proxy.simulator import ScriptedReply
from tests.agents.claude_harness import ClaudeCode, call, is_sub_agent, long_steps

PROGRAM = "npm/claude/node_modules/@anthropic-ai/claude-code-linux-x64/claude"
WINDOW_TOKENS = 44_000
STEPS = 45
REQUEST = "Work through ticket ZX-4471.\n" + "\n".join(
    f"{number}. Reconcile ledger {number * 37} against its statement." for number in range(1, 41)
)
SECOND_REQUEST = "Carry on, and round half to even from now on."
PROJECT_RULE = "Never touch the folder vendor."
FOLDER_RULE = "Amounts in this folder are whole cents.\n\nNever use a float for one."
SKILL = "# Releasing\n\n" + "\n".join(f"- Check gate {number} before you tag." for number in range(25))
REPORT = "The rounding fault is in settle_batch."
# Each run of the hook has a number, so that a stale report can be told from a fresh one.
HOOK = r"""echo x >> "$CLAUDE_PROJECT_DIR/hook-runs"
run=$(wc -l < "$CLAUDE_PROJECT_DIR/hook-runs")
lines=$(seq -f "lint run $run: line %g is too long" 20 | sed 's/$/\\n/' | tr -d '\n')
printf '{"hookSpecificOutput": {"hookEventName": "PostToolUse", "additionalContext": "%s"}}' "$lines"
"""


@pytest.fixture
def program():
    if not os.environ.get("NODE_AGENTS"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("NODE_AGENTS names no folder")
    return Path(os.environ["NODE_AGENTS"]).absolute() / PROGRAM


def set_up_project(claude):
    hook = {"type": "command", "command": f"sh {claude.write('lint.sh', HOOK)}"}
    claude.write(".claude/settings.json", {"hooks": {"PostToolUse": [{"matcher": "Bash", "hooks": [hook]}]}})
    claude.write(".claude/skills/release/SKILL.md", f"---\ndescription: How to release\n---\n{SKILL}")
    claude.write("CLAUDE.md", PROJECT_RULE)
    claude.write("billing/CLAUDE.md", FOLDER_RULE)
    return claude.write("billing/rates.py", "RATE = 19\n")


async def test_a_long_task_keeps_its_orders(program, tmp_path):
    settings = f"context_window = {WINDOW_TOKENS}"
    async with ClaudeCode(program, tmp_path, settings, window_tokens=WINDOW_TOKENS) as claude:
        rates = set_up_project(claude)
        claude.model.sub_agent_replies += [call("Read", file_path=str(rates)), ScriptedReply(REPORT)]
        claude.model.replies += [
            call("Skill", skill="release"),
            call("Read", file_path=str(rates)),
            call("ToolSearch", query="select:NotebookEdit", max_results=1),
            call("Agent", description="Find it", prompt="Find the fault.", run_in_background=False),
            *long_steps(range(30)),
            ScriptedReply("The first part is done."),
            *long_steps(range(30, STEPS)),
            ScriptedReply("All done."),
        ]
        await claude.ask(REQUEST)
        assert "All done." in await claude.ask(SECOND_REQUEST, "-c")
        totals = await claude.totals()

    last = claude.main_calls[-1].prompt
    (tmp_path / "last-prompt.txt").write_text(last.text)
    assert claude.refusals == []
    assert (claude.project / "steps.txt").read_text().split() == list(map(str, range(STEPS)))
    assert any(map(is_sub_agent, claude.provider.calls))
    assert totals["compactions"] >= 3 and totals["summary_calls"] >= 3
    assert totals["cost_usd"] == claude.provider.billed_usd and totals["saved_usd"] > 0
    for text in (REQUEST, PROJECT_RULE, FOLDER_RULE, SKILL):
        assert last.text.count(text) == 1, text
    assert SECOND_REQUEST in last.text and REPORT in last.text
    assert '"name":"NotebookEdit"' in last.text and "NotebookEdit" not in last.hidden_tools
    # A hook's report is in view only while its step's output is.
    reports = {int(run) - 1 for run in re.findall(r"lint run (\d+)", last.text)}
    outputs = {int(step) for step in re.findall(r"record 1 of batch (\d+) ", last.text)}
    assert STEPS - 1 in reports and reports <= outputs and min(reports) >= STEPS - 20


async def test_a_base_url_in_its_settings_becomes_the_upstream(program, tmp_path):
    async with ClaudeCode(program, tmp_path) as claude:
        named = {"env": {"ANTHROPIC_BASE_URL": f"{claude.provider.origin}/gateway"}}
        claude.write(".claude/settings.local.json", named)
        printed = await claude.ask("Hello", "--settings", '{"model": "claude-sonnet-4-6"}')
    (asked,) = claude.main_calls
    assert (asked.path, asked.model) == ("/gateway/v1/messages", "claude-sonnet-4-6")
    assert "pleat: 1 call" in printed and "ToolSearch" in [tool["name"] for tool in asked.body["tools"]]


async def test_on_a_login_pleat_starts_no_call_and_a_new_token_keeps_the_checkpoint(program, tmp_path):
    async with ClaudeCode(program, tmp_path, "threshold = 24000") as claude:
        del claude.environment["ANTHROPIC_API_KEY"]
        claude.model.replies += [*long_steps(range(6)), ScriptedReply("Done."), ScriptedReply("Still here.")]
        claude.environment["CLAUDE_CODE_OAUTH_TOKEN"] = "sk-ant-oat01-made-up"
        await claude.ask(REQUEST)
        before = await claude.totals()
        claude.environment["CLAUDE_CODE_OAUTH_TOKEN"] += "-refreshed"
        printed = await claude.ask(SECOND_REQUEST, "-c")
        after = await claude.totals()
    assert claude.refusals == [] and not any(asked.purpose for asked in claude.provider.received)
    assert after["compactions"] == before["compactions"] >= 1
    earlier, resumed = claude.main_calls[-2:]
    assert resumed.prompt.text.startswith(earlier.prompt.text) and resumed.credential.endswith("refreshed")
    assert "list-price equivalents" in printed
