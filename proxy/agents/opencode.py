"""opencode."""

from proxy.agents.agent import Agent
from proxy.history.sources import MODE, Place, Rule, Source

AGENT = Agent(
    name="opencode",
    headers={"x-opencode-session-id": "", "user-agent": "opencode/"},
    system_text="You are [Oo]pen[Cc]ode",
    rules=(
        Rule(
            Source.INSTRUCTION,
            Place.RESULT_END,
            r"Instructions from: (?P<name>[^\n]*)",
            tools="read",
            origin="the file {name}",
        ),
        Rule(Source.INSTRUCTION, Place.USER, "# Plan Mode", "system-reminder", origin="plan mode", slot=MODE),
        Rule(Source.NOTE, Place.USER, "Your operational mode has changed", "system-reminder", ends=MODE),
    ),
)
