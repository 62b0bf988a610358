"""Cline. Its project rules are in the system text. Older versions and forks write tool calls as prose."""

from proxy.agents.agent import Agent, Sessions
from proxy.history.sources import MODE, Place, Rule, Source

_SESSIONS = Sessions(
    folder=r"Working Directory(?:: | \()(?P<folder>[^\n)]+)",
    request=r"<(task|user_input)\b[^>]*>(?P<text>.+?)</\1>",
)

AGENT = Agent(
    name="cline",
    system_text="You are Cline",
    sessions=_SESSIONS,
    wrappers=("environment_details", "hook_context", "mode_notice"),
    rules=(
        Rule(
            Source.USER,
            Place.USER,
            r"\[(?:ask_followup_question|attempt_completion|plan_mode_respond)\b[^\n]*\] Result:",
        ),
        Rule(Source.OUTPUT, Place.USER, r"\[[a-z_]+(?: [^\n]{0,400})?\] Result:"),
        Rule(Source.NOTE, Place.RESULT, r'(?:\{"error":")?The user did not answer\.', tools="ask_question"),
        Rule(
            Source.USER,
            Place.USER,
            "(?P<text>The user switched from plan mode to act mode)",
            "mode_notice",
            origin="a change of mode",
            ends=MODE,
            answers_reply=True,
        ),
        Rule(Source.INSTRUCTION, Place.USER, wrapper="mode_notice", origin="the mode", slot=MODE),
        Rule(
            Source.USER,
            Place.USER,
            r"The user approved switching to act mode\.",
            origin="an approved plan",
            ends=MODE,
        ),
        Rule(
            Source.AGENT,
            Place.RESULT,
            r'\{"text":"(?P<text>.*)","iterations":\d',
            tools="spawn_agent",
            origin="a sub-agent's report",
        ),
        Rule(
            Source.NOTE,
            Place.USER,
            r"\[SYSTEM\] (?:This run is not complete|You still have team obligations)",
        ),
    ),
)
