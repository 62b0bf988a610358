"""Gemini CLI."""

from proxy.agents.agent import Agent
from proxy.agents.gemini_cli.launch import LAUNCHER
from proxy.agents.sessions import Helper, Sessions
from proxy.history.sources import MODE, Place, Rule, Source

_FILE_TOOLS = "read_file|read_many_files|list_directory|write_file|replace"
_FOLDER_RULES = ("folder_context", "--- Newly Discovered Project Context ---", "--- End Project Context ---")
_SESSIONS = Sessions(
    helpers=(
        Helper("side routing", "You are a (?:specialized )?Task Routing AI"),
        Helper("side progress", "You are a diagnostic agent that determines whether"),
        Helper("side summary", "You are a specialized system component responsible for distilling"),
        Helper("side memory", "You are an Auto Memory Extraction Agent"),
        Helper("side edit", "You are an expert code-editing assistant"),
        Helper("subagent", r"You are \*\*(?:Codebase Investigator|CLI Help Agent)"),
    ),
    folder=r"Workspace Directories:\*\*\s+- (?P<folder>[^\n]+)",
    own_summary="<state_snapshot>",
    stock_replies=("Got it. Thanks for the additional context!",),
)

AGENT = Agent(
    name="gemini-cli",
    headers={"user-agent": "GeminiCLI"},
    system_text="You are Gemini CLI",
    sessions=_SESSIONS,
    wrappers=("session_context", "hook_context"),
    end_markers=(_FOLDER_RULES,),
    rules=(
        Rule(Source.INSTRUCTION, Place.USER, wrapper="session_context", origin="the session's context"),
        Rule(
            Source.INSTRUCTION,
            Place.RESULT_END,
            r"(?:--- Context from: (?P<name>[^\n]{1,500}?) ---)?",
            _FOLDER_RULES[0],
            tools=_FILE_TOOLS,
            origin="the folder's rules {name}",
        ),
        Rule(
            Source.USER,
            Place.USER,
            r"User (?:steering update|hints):\n<user_input>\n(?P<text>.+)\n</user_input>"
            r"\s+Internal instruction",
        ),
        Rule(Source.NOTE, Place.RESULT, "User dismissed ask_user dialog", tools="ask_user"),
        Rule(
            Source.USER,
            Place.RESULT,
            r"Plan rejected\. User feedback: (?P<text>.+?)(?:\n\nThe plan is stored at: .*)?$",
            tools="exit_plan_mode",
        ),
        Rule(
            Source.USER,
            Place.RESULT,
            r"Plan approved\.",
            tools="exit_plan_mode",
            origin="an approved plan",
            ends=MODE,
        ),
        Rule(Source.NOTE, Place.USER, r"User has manually exited Plan Mode\.[^\n]*$", ends=MODE),
        Rule(
            Source.INSTRUCTION,
            Place.RESULT,
            "Switching to Plan mode",
            tools="enter_plan_mode",
            origin="plan mode",
            slot=MODE,
        ),
        Rule(
            Source.AGENT,
            Place.RESULT,
            r"(?:Subagent '[^\n]*' finished\.\nTermination Reason: GOAL\nResult:\n)?(?P<text>.+)",
            tools="invoke_agent",
            origin="a sub-agent's report",
        ),
        Rule(Source.NOTE, Place.RESULT, r"\[Operation Cancelled\]", failed=True, says="interrupted"),
        Rule(Source.NOTE, Place.USER, r"Background execution update:\n<background_output>"),
        Rule(Source.NOTE, Place.USER, r"Here is (?:a summary of changes in )?the user's editor context"),
    ),
    # It sends these words itself, when it judges that the model has stopped too early.
    rules_if_recognised=(Rule(Source.NOTE, Place.USER, r"Please continue\.$"),),
    launcher=LAUNCHER,
)
