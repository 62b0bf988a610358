"""Qwen Code. It puts reminders before the user's words, and a folder's rules after a file tool's output."""

from proxy.agents.agent import Agent, Helper, Sessions
from proxy.history.sources import MODE, Place, Rule, Source

_FILE_TOOLS = "read_file|edit|write_file|notebook_edit|grep_search|glob|list_directory|lsp"
_STANDING = {
    "This is the Qwen Code": "the environment",
    "The current date is": "the date",
    "The following skills are available": "the skills on offer",
    "The following skills/commands became available": "skills added later",
    "The following tools are reachable": "the tools on offer",
    "The following MCP tools became available|The available MCP tools changed": "tools added later",
}
_PLANNING = "Plan mode is active"

_SESSIONS = Sessions(
    helpers=(
        Helper("side memory", "You are now acting as the managed memory"),
        Helper("side permission", "You are a security classifier"),
        Helper("side progress", "You are an assistant that rewrites raw coding-agent output"),
        Helper("side summary", "You are the component that summarizes"),
        Helper(
            "subagent",
            r"You are an? (?:general-purpose subagent|subagent spawned|file search specialist|forked worker"
            r"|web search agent|status line setup agent)",
        ),
    ),
    folder="I'm currently working in the directory: (?P<folder>.+)",
    own_summary="Resume the prior task|^<state_snapshot>",
)

AGENT = Agent(
    name="qwen-code",
    headers={"user-agent": "QwenCode/"},
    system_text="You are Qwen Code",
    sessions=_SESSIONS,
    wrappers=("qwen:user-prompt-submit-context",),
    rules=(
        Rule(Source.USER, Place.USER, r"\[User message received during tool execution\]:(?P<text>.*)"),
        Rule(
            Source.USER,
            Place.RESULT,
            "User has provided the following answers:(?P<text>.+)",
            tools="ask_user_question",
            asked_in=("question",),
        ),
        Rule(
            Source.NOTE,
            Place.RESULT,
            "User declined to answer|Cannot ask user questions",
            tools="ask_user_question",
        ),
        Rule(
            Source.USER,
            Place.RESULT,
            r"(?P<text>User approved\.)",
            tools="exit_plan_mode",
            origin="an approved plan",
            asked_in=("plan",),
            ends=MODE,
        ),
        Rule(Source.INSTRUCTION, Place.USER, _PLANNING, "system-reminder", origin="plan mode", slot=MODE),
        Rule(
            Source.INSTRUCTION,
            Place.RESULT_END,
            _PLANNING,
            tools="enter_plan_mode",
            origin="plan mode",
            slot=MODE,
        ),
        Rule(Source.NOTE, Place.USER, "The approval mode changed outside", "system-reminder", ends=MODE),
        *(
            Rule(Source.INSTRUCTION, Place.USER, opening, "system-reminder", origin=origin)
            for opening, origin in _STANDING.items()
        ),
        Rule(
            Source.INSTRUCTION,
            Place.RESULT_END,
            r"--- Rule from: (?P<name>[^\n]*) ---\n",
            tools=_FILE_TOOLS,
            origin="the file {name}",
        ),
        Rule(
            Source.NOTE,
            Place.RESULT,
            r'Skill "[^\n]*" is already loaded in context',
            tools="skill",
            says="unchanged",
        ),
        Rule(Source.OUTPUT, Place.RESULT, r'Skill "[^\n]*" not found', tools="skill"),
        Rule(Source.OUTPUT, Place.RESULT, r"\[Operation Cancelled\] Reason: User did not allow"),
        Rule(Source.NOTE, Place.RESULT, r"\[Operation Cancelled\] Reason: [^\n]*$", says="interrupted"),
        Rule(Source.OUTPUT, Place.RESULT, "Background agent launched", tools="agent"),
        Rule(
            Source.AGENT,
            Place.USER,
            r"<task-notification>.{0,2000}?<result>(?P<text>.+)</result>",
            origin="a sub-agent's report",
        ),
        Rule(Source.NOTE, Place.USER, r"<task-notification>|\(attached media from previous tool call\)$"),
        Rule(
            Source.NOTE,
            Place.USER,
            r"I ran the following shell command:\n```sh\n(?=.*\n```$).*?\n```\n\nThis produced "
            r"the following result:",
        ),
    ),
)
