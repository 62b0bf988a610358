"""Real Claude Code under a budget.

The file's name keeps it out of the default suite. To run it:

    tests/agents/install-node-agents .agents
    NODE_AGENTS=.agents pytest tests/agents/real_claude_budget.py
"""

import asyncio
import json
from dataclasses import replace
from decimal import Decimal

from proxy.simulator import ScriptedReply
from tests.agents.claude_harness import ClaudeCode, call, is_sub_agent, long_steps
from tests.agents.real_claude_code import program  # noqa: F401 (a fixture)

# The list as it was just before that model, so that a newer genai-prices changes nothing here.
PREDECESSOR = "claude-opus-5-5"
RATES = {"input_mtok": 4, "cache_write_mtok": 5, "cache_read_mtok": 0.2, "output_mtok": 20}
PRICE_LIST = {
    "id": "anthropic",
    "name": "Anthropic",
    "api_pattern": "https://api\\.anthropic\\.com",
    "model_match": {"contains": "claude"},
    "models": [
        {"id": PREDECESSOR, "match": {"equals": PREDECESSOR}, "prices": RATES, "context_window": 10**6}
    ],
}


async def test_it_is_warned_about_compacted_and_stopped(program, tmp_path):  # noqa: F811
    async with ClaudeCode(program, tmp_path, window_tokens=10**6) as claude:
        (tmp_path / "pleat.toml").write_text("[budgets.cap]\nusd = 0.50")
        await claude.pleat("prices", "--from", claude.write("../list.json", [PRICE_LIST]))
        claude.model.replies += long_steps(range(5), lines=500) + long_steps(range(5, 150), lines=1)
        printed = await claude.ask("Check every batch.", status=1)
        rows = [
            json.loads(line, parse_float=Decimal)
            for line in (await claude.pleat("export", "--format", "jsonl")).splitlines()
        ]

    model, log = claude.main_calls[0].model, next(tmp_path.rglob("run.log")).read_text()
    assert model != PREDECESSOR and not claude.refusals
    notice = f"{model} has no price, so its cost is unknown"
    assert printed.count(notice) == log.count(notice) == log.count('"budget_warning"') == 1

    compacted = [row for row in rows if row["compaction"].startswith("compacted")]
    assert compacted and f"at the prices of {PREDECESSOR}" in compacted[0]["compaction"]

    assert "budget 'cap'" in printed and claude.model.replies and rows[-1]["outcome"] == "refused"
    assert {row["cost_usd"] for row in rows if row["outcome"] == "ok"} == {None}
    counted = [row["stand_in_usd"] for row in rows]
    assert Decimal("0.5") <= sum(counted) < Decimal("0.5") + max(counted)


async def test_eight_sub_agents_finish_under_the_cap_and_a_spent_cap_stops_it(program, tmp_path):  # noqa: F811
    at_once = []

    async def slow(request, received):
        if is_sub_agent(received):
            at_once.append(sum(is_sub_agent(other) and not other.status for other in claude.provider.calls))
            await asyncio.sleep(2)

    settings = 'summarizer = "none"\n[budgets.each-run]\nusd = 5\nper = "conversation"'
    async with ClaudeCode(program, tmp_path, settings, intercept=slow) as claude:
        task = {"description": "Check", "subagent_type": "general-purpose", "run_in_background": False}
        starts = [call("Agent", prompt=f"Check batch {n}.", **task).calls[0] for n in range(8)]
        claude.model.replies += [ScriptedReply(calls=tuple(starts)), ScriptedReply("All eight are checked.")]
        claude.model.sub_agent_replies += [ScriptedReply(f"Report {n} is in order.") for n in range(8)]
        assert "All eight are checked." in await claude.ask("Check the batches.")
        assert all(f"Report {n} is" in claude.main_calls[-1].prompt.text for n in range(8))
        assert len(at_once) == 8 and 1 < max(at_once) < 8  # their reply limits together are over the cap
        assert not (await claude.totals())["refused"]

        claude.provider.revise_usage = lambda _, usage: replace(usage, output_tokens=30_000)
        claude.model.replies += long_steps(range(20), lines=1)
        assert "budget 'each-run'" in await claude.ask("Check the rest.", "--continue", status=1)
    assert 5 <= claude.provider.billed_usd < 5 + claude.main_calls[-1].cost_usd
