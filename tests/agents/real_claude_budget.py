"""Real Claude Code on its default model, which has no price, with nothing set but a budget.

The file's name keeps it out of the default suite. To run it:

    tests/agents/install-node-agents .agents
    NODE_AGENTS=.agents pytest tests/agents/real_claude_budget.py
"""

import json
import os
from decimal import Decimal
from pathlib import Path

import pytest

from tests.agents.claude_harness import ClaudeCode, long_steps
from tests.agents.real_claude_code import PROGRAM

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


async def test_it_is_warned_about_compacted_and_stopped(tmp_path):
    if not os.environ.get("NODE_AGENTS"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("NODE_AGENTS names no folder")
    program = Path(os.environ["NODE_AGENTS"]).absolute() / PROGRAM
    async with ClaudeCode(program, tmp_path, window_tokens=10**6) as claude:
        (tmp_path / "pleat.toml").write_text("[budgets.cap]\nusd = 0.50")
        await claude.pleat("prices", "--from", claude.write("../list.json", [PRICE_LIST]))
        claude.model.replies += long_steps(range(3), lines=500) + long_steps(range(3, 150), lines=1)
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
