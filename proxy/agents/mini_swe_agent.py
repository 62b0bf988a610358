"""mini-swe-agent."""

from proxy.agents.agent import Agent
from proxy.history.sources import Place, Rule, Source

AGENT = Agent(
    name="mini-swe-agent",
    rules=(
        Rule(Source.OUTPUT, Place.USER, r"<(?:returncode|exception)>|The last command <command>"),
        Rule(Source.OUTPUT, Place.USER, "Please always provide EXACTLY ONE action"),
    ),
)
