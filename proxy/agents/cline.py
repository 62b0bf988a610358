"""Cline."""

from proxy.agents.agent import Agent
from proxy.history.sources import Place, Rule, Source

AGENT = Agent(
    name="cline",
    system_text="You are Cline",
    wrappers=("environment_details",),
    rules=(
        Rule(
            Source.USER,
            Place.USER,
            r"\[(?:ask_followup_question|attempt_completion|plan_mode_respond)\b[^\n]*\] Result:",
        ),
        Rule(Source.OUTPUT, Place.USER, r"\[[a-z_]+(?: [^\n]{0,400})?\] Result:"),
    ),
)
