"""Codex CLI."""

from proxy.agents.agent import Agent
from proxy.history.sources import MODE, Place, Rule, Source

AGENT = Agent(
    name="codex",
    headers={"originator": "codex", "user-agent": "codex"},
    system_text="You are Codex",
    wrappers=("environment_context", "turn_aborted", "collaboration_mode", "skill"),
    rules=(
        Rule(Source.INSTRUCTION, Place.MESSAGE, wrapper="environment_context", origin="the environment"),
        Rule(Source.INSTRUCTION, Place.MESSAGE, wrapper="collaboration_mode", origin="the mode", slot=MODE),
        Rule(Source.INSTRUCTION, Place.USER, r"<name>(?P<name>[^<]*)", "skill", origin="the skill {name}"),
        Rule(Source.INSTRUCTION, Place.SYSTEM, "<permissions instructions>", origin="the permissions"),
        Rule(
            Source.INSTRUCTION,
            Place.USER,
            r"# AGENTS\.md instructions for (?P<name>[^\n]*)",
            origin="the AGENTS.md of {name}",
        ),
    ),
)
