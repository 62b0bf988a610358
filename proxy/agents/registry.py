"""The known agents, and how a request is recognised as one's."""

import re
from collections.abc import Mapping
from functools import lru_cache

from proxy.agents import (
    aider,
    claude_code,
    cline,
    codex,
    gemini_cli,
    general,
    mini_swe_agent,
    opencode,
    pi,
    qwen_code,
)
from proxy.agents.agent import Agent
from proxy.history.attribution import Conventions
from proxy.history.sources import Rule

_SYSTEM_CHARS = 3000
_MODULES = (aider, claude_code, cline, codex, gemini_cli, mini_swe_agent, opencode, pi, qwen_code)
AGENTS: dict[str, Agent] = {module.AGENT.name: module.AGENT for module in _MODULES}
_MARKS = [
    (name, re.compile(value), agent) for agent in AGENTS.values() for name, value in agent.headers.items()
]


def agent_by_headers(headers: Mapping[str, str]) -> Agent | None:
    return next((a for name, value, a in _MARKS if name in headers and value.match(headers[name])), None)


def agent_by_system_text(text: str) -> Agent | None:
    start = text[:_SYSTEM_CHARS]
    return next((a for a in AGENTS.values() if a.system_text and re.search(a.system_text, start)), None)


@lru_cache(maxsize=64)
def conventions_for(
    agent: Agent | None = None, own_rules: tuple[Rule, ...] = (), output_patterns: tuple[str, ...] = ()
) -> Conventions:
    """The user's own rules, the agent's, and the general ones. An unknown client gets every agent's."""
    agents = [agent] if agent else list(AGENTS.values())
    wrappers = [*general.WRAPPERS, *(wrapper for known in agents for wrapper in known.wrappers)]
    rules = [*own_rules, *(rule for known in agents for rule in known.rules), *general.RULES]
    rules += agent.rules_if_recognised if agent else ()
    rules += general.UNKNOWN_REMINDERS
    sections = tuple(section for known in agents for section in known.sections)
    markers = tuple(marker for known in agents for marker in known.end_markers)
    return Conventions(
        tuple(dict.fromkeys(wrappers)), tuple(dict.fromkeys(rules)), output_patterns, sections, markers
    )
