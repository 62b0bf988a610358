"""Find the agents' modules, and recognise an agent in a request."""

import importlib
import pkgutil
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from proxy.agents import general
from proxy.agents.agent import Agent
from proxy.history.attribution import Conventions
from proxy.history.sources import Rule

_SYSTEM_CHARS = 3000


def _load() -> dict[str, Agent]:
    found = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = [module.name for module in found if module.name not in ("registry", "logs", "senders")]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    return {module.AGENT.name: module.AGENT for module in modules if hasattr(module, "AGENT")}


AGENTS = _load()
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
    wrappers = [*general.WRAPPERS, *(wrapper for one in agents for wrapper in one.wrappers)]
    rules = [*own_rules, *(rule for one in agents for rule in one.rules), *general.RULES]
    rules += agent.rules_if_recognised if agent else ()
    rules += general.UNKNOWN_REMINDERS
    sections = tuple(section for one in agents for section in one.sections)
    markers = tuple(marker for one in agents for marker in one.end_markers)
    return Conventions(
        tuple(dict.fromkeys(wrappers)), tuple(dict.fromkeys(rules)), output_patterns, sections, markers
    )
