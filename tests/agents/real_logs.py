"""`pleat replay` on logs of real Claude Code and Codex: against the bill, `ccusage` and Pleat live.

The file's name keeps it out of the default suite. To run it:

    tests/agents/install-node-agents .agents
    NODE_AGENTS=.agents pytest -s tests/agents/real_logs.py
"""

import asyncio
import json
import re
from functools import partial

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply
from tests.agents.claude_harness import ALLOWED, QUIET, Model, call, long_steps
from tests.agents.real_compaction import CLAUDE, compact_in_codex
from tests.agents.real_node_agents import installs  # noqa: F401 (a fixture)
from tests.support.node_agents import Codex, Program
from tests.support.real_logs import run_twice

REQUEST = "Check every batch of ticket ZX-4471."
SUMMARY = "The first batches of ZX-4471 are in order."
STEPS, LINES = 50, 160
COUNTS = {
    "uncached_tokens": "inputTokens",
    "cache_read_tokens": "cacheReadTokens",
    "cache_write_tokens": "cacheCreationTokens",
    "output_tokens": "outputTokens",
}


def is_claudes_compaction(received):
    return received.headers.get("x-claude-code-request-class") == "compaction"


def is_codexs_compaction(received):
    return '"compaction"' in received.headers.get("x-codex-turn-metadata", "")


async def claude_works(installs, home, provider, url):  # noqa: F811
    """A long turn with a sub-agent and calls side by side, a resume, a fork, and `/compact`."""
    claude, model = Program(installs, home), Model()
    claude.write("rates.py", "RATE = 1\n")
    variables = QUIET | {"ANTHROPIC_BASE_URL": url.removesuffix("/v1"), "ANTHROPIC_API_KEY": "made-up"}
    variables |= {"CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1"}

    async def ask(prompt, *flags, replies=()):
        model.replies += replies
        command = (installs / CLAUDE, *ALLOWED, *flags, "-p", prompt)
        await claude.execute(*command, TMPDIR=str(home), **variables)

    provider.script = lambda r: (
        ScriptedReply(f"<summary>{SUMMARY}</summary>") if is_claudes_compaction(r) else model(r)
    )
    model.sub_agent_replies += [*long_steps(range(2), 20), ScriptedReply("The fault is in rates.py.")]
    three_at_once = ScriptedReply("Three at once.", tuple(step.calls[0] for step in long_steps(range(3), 20)))
    delegating = call("Agent", description="Find it", prompt="Find the fault.", run_in_background=False)
    await ask(
        REQUEST, replies=[delegating, three_at_once, *long_steps(range(STEPS), LINES), ScriptedReply("Done.")]
    )
    await ask("Two more.", "-c", replies=[*long_steps(range(2), LINES), ScriptedReply("Done too.")])
    await ask(
        "Try another way.", "-c", "--fork-session", replies=[*long_steps([7], LINES), ScriptedReply("Tried.")]
    )
    await ask("/compact", "-c")
    await ask("The last one.", "-c", replies=[*long_steps([8], LINES), ScriptedReply("All done.")])


async def codex_works(installs, home, provider, url):  # noqa: F811
    """A long turn with a sub-agent that inherits the history, a resume, a fork, and `/compact`."""
    codex, pending = Codex(installs, home, url), {"main": [], "sub-agent": []}
    codex.add_rule("Be careful.")

    def steps(numbers, lines=LINES):
        listing = "seq -f 'record %g of batch {} was checked and is in order' {}"
        return [codex.shell(listing.format(number, lines)) for number in numbers]

    async def script(received):
        if received.headers["thread-id"] != provider.calls[0].headers["thread-id"]:
            await asyncio.sleep(1.1)  # ccusage takes a fork's quicker calls for copies of its parent's
        if is_codexs_compaction(received):
            return ScriptedReply(SUMMARY)
        queue = pending["sub-agent" if "x-codex-parent-thread-id" in received.headers else "main"]
        if not queue:
            return ScriptedReply("Done.", thinking="Nothing is left.")
        return ScriptedReply("Next.", (ToolCall(f"call_{received.number}", *queue.pop(0)),), "One more step.")

    provider.script = script
    task = {"task_name": "finder", "message": "Find the fault.", "fork_turns": "all"}
    pending["sub-agent"] += steps(range(2), 20)
    pending["main"] += [*steps([0], 20), ("spawn_agent", json.dumps(task)), ("wait_agent", "{}")]
    pending["main"] += steps(range(STEPS))
    thread = re.search(r"session id: (\S+)", await codex.say(REQUEST))[1]
    pending["main"] += steps(range(2))
    await codex.say("Two more.", "resume", thread)
    pending["main"] += steps([7])
    fork = re.search(r"session id: (\S+)", await codex.say("Try another way.", "fork", thread))[1]
    await compact_in_codex(codex, fork, ())
    pending["main"] += steps([8])
    await codex.say("The last one.", "resume", fork)


async def ccusage(installs, home, agent):  # noqa: F811
    program = Program(installs, home)
    command = (program.installed("ccusage", ".bin/ccusage"), agent, "daily", "--offline", "--json")
    totals = json.loads(await program.execute(*command, LOG_LEVEL="0"))["totals"]
    return {ours: totals[theirs] for ours, theirs in COUNTS.items()}


async def test_claude_code(installs, tmp_path):  # noqa: F811
    runs = await run_twice(partial(claude_works, installs), tmp_path)
    runs.check_books("claude-code")
    runs.check_saving()
    # ccusage does not open calls.jsonl.record, where the call for a compaction is logged.
    (compaction,) = filter(is_claudes_compaction, runs.direct.calls)
    others = {name: runs.replay["totals"][name] - getattr(compaction.usage, name) for name in COUNTS}
    assert others == await ccusage(installs, runs.home, "claude")


async def test_codex(installs, tmp_path):  # noqa: F811
    runs = await run_twice(partial(codex_works, installs), tmp_path)
    runs.check_books("codex")
    runs.check_saving()
    assert {name: runs.replay["totals"][name] for name in COUNTS} == await ccusage(
        installs, runs.home, "codex"
    )
