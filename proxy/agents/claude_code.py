"""Claude Code."""

from proxy.agents.agent import Agent
from proxy.history.sources import MODE, Place, Rule, Source

_OWN_TOOLS = "Read|Edit|MultiEdit|Write|NotebookEdit|Glob|Grep|Bash|TodoWrite|TaskCreate|TaskUpdate"
_TYPED_MID_TURN = (
    r"The user sent (?:a new|the following) message[^\n]{0,60}:\s*(?P<text>.*?)"
    r"(?:\s+(?:IMPORTANT: After completing|Please address this message)[^\n]*)?$"
)
_FOLDER_RULES = r"Contents of (?P<name>[^\n]{1,300}?\.md)\b[^\n]*:\n"
_REJECTED = r"(?:Error: )?The user doesn't want to "

AGENT = Agent(
    name="claude-code",
    headers={"x-claude-code-session-id": "", "user-agent": "claude-cli/"},
    system_text="You are Claude Code",
    wrappers=("local-command-caveat", "local-command-stdout", "bash-stdout", "bash-stderr"),
    rules=(
        Rule(Source.USER, Place.MESSAGE, _TYPED_MID_TURN),
        Rule(Source.USER, Place.RESULT_END, _TYPED_MID_TURN, tools=_OWN_TOOLS),
        Rule(
            Source.USER,
            Place.RESULT,
            _REJECTED + r"[^\n]*the user said:\s*(?P<text>.+)",
            tools="(?!Web|mcp_).+",
        ),
        Rule(Source.NOTE, Place.RESULT, _REJECTED),
        Rule(
            Source.USER,
            Place.RESULT,
            r"User has approved",
            tools="ExitPlanMode",
            origin="an approved plan",
            asked_in=("plan",),
            ends=MODE,
        ),
        Rule(Source.INSTRUCTION, Place.RESULT, tools="EnterPlanMode", origin="plan mode", slot=MODE),
        Rule(Source.INSTRUCTION, Place.MESSAGE, "Plan mode is active", origin="plan mode", slot=MODE),
        Rule(Source.NOTE, Place.MESSAGE, r"#* ?Exited Plan Mode", ends=MODE),
        Rule(Source.NOTE, Place.RESULT, "Launching skill:[^\n]*$", tools="Skill"),
        Rule(
            Source.INSTRUCTION,
            Place.MESSAGE,
            r"Base directory for this skill: (?P<name>[^\n]*)",
            origin="the skill in {name}",
        ),
        Rule(Source.INSTRUCTION, Place.MESSAGE, _FOLDER_RULES, "system-reminder", origin="the file {name}"),
        Rule(Source.INSTRUCTION, Place.RESULT_END, _FOLDER_RULES, tools="Read", origin="the file {name}"),
        Rule(
            Source.AGENT,
            Place.MESSAGE,
            r"<task-notification>.{0,2000}?<result>(?P<text>.+)</result>",
            origin="a sub-agent's report",
        ),
        Rule(Source.NOTE, Place.MESSAGE, r"<task-notification>|\[Request interrupted by user[^\n]*\]$"),
        Rule(Source.NOTE, Place.MESSAGE, r"\w+(?::\w+)? hook (?:success|additional context|blocking error)"),
    ),
    rules_if_recognised=(Rule(Source.NOTE, Place.SYSTEM),),
)
