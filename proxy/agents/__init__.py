"""What Pleat knows about particular agents. Each module here with an `AGENT` is one."""

from proxy.agents.agent import Agent, Helper, Sessions
from proxy.agents.general import rules_in
from proxy.agents.registry import AGENTS, agent_by_headers, agent_by_system_text, conventions_for

__all__ = [
    "AGENTS",
    "Agent",
    "Helper",
    "Sessions",
    "agent_by_headers",
    "agent_by_system_text",
    "conventions_for",
    "rules_in",
]
