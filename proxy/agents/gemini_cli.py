"""Gemini CLI."""

import re
from pathlib import Path

from proxy.agents.agent import Agent, Changes, Command, Helper, LaunchConfig, Launcher, Sessions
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


_URL_VARIABLES = ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL")
_OTHER_LOGINS = ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_GCA")
_ASSIGNMENT = re.compile(r"""^\s*(?:export\s+)?(\w+)\s*=[ \t]*["']?([^\s"']*)""", re.MULTILINE)
_SAVED_LOGIN = re.compile(r'"selected(?:Auth)?Type"\s*:\s*"\w')  # its settings files may hold comments


def _hook_up(command: Command) -> LaunchConfig:
    home = Path(command.environment.get("GEMINI_CLI_HOME") or command.home)
    env_file = _env_file(command.folder, home)
    in_file = dict(_ASSIGNMENT.findall(_text(env_file))) if env_file else {}
    from_file = {name: value for name, value in in_file.items() if name not in command.environment}
    environment = from_file | dict(command.environment)
    earlier = [name for name in _URL_VARIABLES if environment.get(name)]

    def changes(url: str, scratch: Path) -> Changes:
        variables = dict.fromkeys(earlier or _URL_VARIABLES, url)
        saved = any(_SAVED_LOGIN.search(_text(f / ".gemini/settings.json")) for f in (home, command.folder))
        by_key = environment.get("GEMINI_API_KEY") and "true" not in map(environment.get, _OTHER_LOGINS)
        if by_key and not saved and "GEMINI_CLI_AUTH_OVERRIDE" not in environment:
            # With a base URL and no saved login, it picks a kind of login that it then refuses.
            variables["GEMINI_CLI_AUTH_OVERRIDE"] = "gemini-api-key"
        return Changes(command.arguments, variables)

    if not (env_file and earlier) or any(command.environment.get(name) for name in _URL_VARIABLES):
        return LaunchConfig(changes, own_variables=from_file)
    is_own = env_file.parent in (home, home / ".gemini")
    objection = "" if is_own else "a project's file does not choose where your key goes; export it yourself"
    return LaunchConfig(changes, in_file[earlier[0]], f"{earlier[0]} in {env_file}", objection, from_file)


def _env_file(folder: Path, home: Path) -> Path | None:
    """The one file from which it takes the variables that are not set."""
    places = (place / name for place in (folder, *folder.parents, home) for name in (".gemini/.env", ".env"))
    return next((path for path in places if _text(path)), None)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


LAUNCHER = Launcher(
    programs=("gemini", "gemini-cli"),
    upstream_setting="gemini_upstream",
    hook_up=_hook_up,
    hint="Gemini CLI comes through Pleat with an API key or on Vertex, but not with a Google login.",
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
