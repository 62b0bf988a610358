"""opencode. It adds its own texts to the user's message as parts, and a folder's rules to a read."""

from pathlib import Path

from proxy.agents.agent import Agent, Command, Helper, Sessions, SettingsFile, UrlSetting
from proxy.history.sources import MODE, Place, Rule, Source

_OWN_TOOLS = "bash|read|edit|write|multiedit|patch|apply_patch|glob|grep|list|task|skill|todowrite"
_REJECTED = r"(?:Error: )?The user rejected permission to use this specific tool call"
_FEEDBACK = _REJECTED + " with the following feedback: (?P<text>.+)"
_FILE = r"<path>(?P<name>[^\n]{0,500}%s)</path>\n<type>\w+</type>\n"
_REPORT = r'(?:<task id="[^\n]*>|task_id: [^\n]*)\n.{0,500}?<task_result>(?P<text>.*)</task_result>'

_SESSIONS = Sessions(
    id_header="x-opencode-session-id",
    parent_header="x-parent-session-id",
    helpers=(
        Helper("side title", "You are a title generator"),
        Helper("side summary", r"You are an? [^\n]{0,60}summariz"),
    ),
    folder=r"<env>\s*Working directory: (?P<folder>.+)",
)


def _user_file(command: Command) -> Path:
    plain = command.own_folder("XDG_CONFIG_HOME", ".config") / "opencode" / "opencode.json"
    return commented if (commented := plain.with_suffix(".jsonc")).exists() else plain


AGENT = Agent(
    name="opencode",
    headers={"x-opencode-session-id": "", "user-agent": "opencode/"},
    system_text="You are [Oo]pen[Cc]ode",
    settings_file=SettingsFile(
        program="opencode",
        path=_user_file,
        urls=lambda _: [
            UrlSetting(("provider", name, "options", "baseURL"), variable=f"{name.upper()}_BASE_URL")
            for name in ("openai", "anthropic")
        ],
        allows_comments=True,
    ),
    sessions=_SESSIONS,
    rules=(
        Rule(
            Source.USER,
            Place.USER,
            r"The user sent the following message:(?P<text>.*?)(?:\nPlease address this message[^\n]*)?$",
            "system-reminder",
        ),
        Rule(
            Source.USER,
            Place.RESULT,
            r"User has answered your questions: (?P<text>.+)\. You can now continue with the user's answers",
            tools="question",
            asked_in=("question",),
        ),
        Rule(Source.NOTE, Place.RESULT, "(?:Error: )?The user dismissed this question", tools="question"),
        Rule(
            Source.USER,
            Place.RESULT,
            _FEEDBACK,
            failed=True,
            tools=_OWN_TOOLS + "|webfetch|websearch",
            origin="a refusal of the call",
        ),
        Rule(Source.USER, Place.RESULT, _FEEDBACK, tools=_OWN_TOOLS, origin="a refusal of the call"),
        Rule(Source.OUTPUT, Place.RESULT, _REJECTED + "|The user has specified a rule which prevents you"),
        Rule(
            Source.INSTRUCTION,
            Place.USER,
            "# Plan Mode|Plan mode is active",
            "system-reminder",
            origin="plan mode",
            slot=MODE,
        ),
        Rule(
            Source.USER,
            Place.USER,
            r"(?P<text>Your operational mode has changed from plan to build\.)",
            "system-reminder",
            origin="a change of mode",
            ends=MODE,
            answers_reply=True,
        ),
        Rule(
            Source.USER,
            Place.USER,
            r"The plan at [^\n]* has been approved, you can now edit files",
            origin="an approved plan",
            ends=MODE,
        ),
        Rule(
            Source.INSTRUCTION,
            Place.USER,
            "The user has changed the current working directory",
            "system-reminder",
            origin="the working folder",
        ),
        Rule(
            Source.INSTRUCTION,
            Place.RESULT_END,
            r"Instructions from: (?P<name>[^\n]*)",
            tools="read",
            origin="the file {name}",
        ),
        Rule(
            Source.OUTPUT,
            Place.RESULT,
            r'Skill "[^\n]*" not found|Unable to load skill |ripgrep execution failed|File not found: ',
            tools="skill|read",
        ),
        Rule(Source.AGENT, Place.RESULT, _REPORT, tools="task", origin="a sub-agent's report"),
        Rule(Source.AGENT, Place.USER, _REPORT, origin="a sub-agent's report"),
        # A document that the user attaches is likely to say what is wanted. Code can be read again.
        Rule(Source.INSTRUCTION, Place.USER, _FILE % r"\.(?:md|txt|rst)", origin="the attached file {name}"),
        Rule(Source.NOTE, Place.USER, _FILE % ""),
        Rule(
            Source.NOTE,
            Place.USER,
            r"(?:Called the Read tool with the following input: [^\n]*|Attached media from tool result:"
            r"|The following tool was executed by the user"
            r"|Summarize the task tool output above and continue with your task\."
            r"|Continue if you have next steps, or stop and ask for clarification[^\n]*)$",
        ),
    ),
)
