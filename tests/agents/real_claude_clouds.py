"""Real Claude Code on a simulated Bedrock and Vertex, through `pleat run`. It is told to seek no credentials.

The file's name keeps it out of the default suite. To run it:

    tests/agents/install-node-agents .agents
    NODE_AGENTS=.agents pytest tests/agents/real_claude_clouds.py
"""

import pytest

from proxy.simulator import ScriptedReply
from tests.agents.claude_harness import ClaudeCode, long_steps
from tests.agents.real_claude_code import program  # noqa: F401

STEPS = 14
MODELS = {"bedrock": "us.anthropic.claude-sonnet-4-6", "vertex": "claude-sonnet-4-6"}
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "METADATA_SERVER_DETECTION": "none"}


def variables(cloud, origin):
    name = cloud.upper()
    return NO_METADATA | {
        f"CLAUDE_CODE_USE_{name}": "1",
        f"CLAUDE_CODE_SKIP_{name}_AUTH": "1",
        f"ANTHROPIC_{name}_BASE_URL": origin if cloud == "bedrock" else f"{origin}/v1",
        "ANTHROPIC_MODEL": MODELS[cloud],
        "AWS_REGION": "us-east-1",
        "CLOUD_ML_REGION": "global",
        "ANTHROPIC_VERTEX_PROJECT_ID": "made-up",
    }


@pytest.mark.parametrize("cloud", MODELS)
async def test_a_task_is_compacted_and_booked(program, tmp_path, cloud):  # noqa: F811
    async with ClaudeCode(program, tmp_path, "threshold = 32000") as claude:
        claude.environment |= variables(cloud, claude.provider.origin)
        del claude.environment["ANTHROPIC_API_KEY"]
        replies = [*long_steps(range(STEPS)), ScriptedReply("All batches are in order.")]
        claude.provider.script = lambda r: replies.pop(0) if r.body.get("tools") else ScriptedReply("Batches")
        printed = await claude.ask("Check every batch.")
        totals = await claude.totals()
    assert "All batches are in order." in printed and claude.refusals == []
    assert {(call.cloud, call.model) for call in claude.provider.calls if call.body.get("tools")} == {
        (cloud, MODELS[cloud])
    }
    assert (claude.project / "steps.txt").read_text().split() == [str(n) for n in range(STEPS)]
    assert totals["cost_usd"] == claude.provider.billed_usd and totals["compactions"] >= 2
