"""Claude Code, from version 2.0 on.

Older versions and models put its own text in `<system-reminder>` tags. Newer ones send it as system messages.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from proxy import jsonio
from proxy.agents.agent import (
    Agent,
    Changes,
    Command,
    Helper,
    LaunchConfig,
    Launcher,
    Sessions,
    SettingsFile,
    UrlSetting,
)
from proxy.errors import UserError
from proxy.history.sources import MODE, Place, Rule, Source
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.textfile import read_text, write_privately

_OWN_TOOLS = "Read|Edit|MultiEdit|Write|NotebookEdit|Glob|Grep|Bash|TodoWrite|TaskCreate|TaskUpdate"
_TYPED_MID_TURN = (
    r"The user sent (?:a new|the following) message[^\n]{0,60}:\s*(?P<text>.*?)(?:\n+"
    r"(?:IMPORTANT: After completing|Please address this message|This is how Claude Code surfaces)[^\n]*)?$"
)
_FOLDER_RULES = r"Contents of (?P<name>[^\n]{1,500}?)(?: \([^\n()]*\))?:\n"
_REJECTED = r"(?:Error: )?The user doesn't want to "
_FEEDBACK = _REJECTED + r"[^\n]*the user said:\s*(?P<text>.+)"
_HOOK = r"[A-Z]\w+(?::\S+)? hook (?:success|additional context|blocking error|feedback|stopped continuation)"
_NOTIFICATION = r"(?:\[SYSTEM NOTIFICATION[^<]*)?<task-notification>"
_NAGS = "The user hasn't heard from you|The task tools haven't|The TodoWrite tool hasn't"
_PASSING = (
    r"Plan mode still active|Whenever you read a file, you should|Your todo list has changed"
    r"|This is a reminder that your todo list|Note: [^\n]{1,500}? was (?:modified|read before)"
    r"|Warning: the file exists"
    r"|The user (?:opened the file|selected the lines)|<new-diagnostics>|Token usage: |<total_tokens>"
)
_AUTO_MODE = "auto mode"
_REPORT = "a sub-agent's report"
_APPROVED = Rule(Source.USER, Place.RESULT, tools="ExitPlanMode", origin="an approved plan", ends=MODE)

_USER = (
    Rule(Source.USER, Place.MESSAGE, _TYPED_MID_TURN),
    Rule(Source.USER, Place.RESULT_END, _TYPED_MID_TURN, tools=_OWN_TOOLS),
    Rule(Source.USER, Place.USER, r"\[Tool call refused by user\]\s*(?P<text>.+)"),
    # A command can print these words too. One that fails has its exit code first.
    Rule(Source.USER, Place.RESULT, _FEEDBACK, tools="Bash", failed=True, asked_in=("command",)),
    Rule(Source.USER, Place.RESULT, _FEEDBACK, tools="(?!Web|mcp_).+", failed=True),
    Rule(Source.USER, Place.RESULT, _FEEDBACK, tools="Edit|MultiEdit|Write|NotebookEdit|ExitPlanMode"),
    # The plan in the result comes first, since the user may have edited the one in the call.
    replace(_APPROVED, pattern="User has approved.*?\n## Approved Plan"),
    replace(_APPROVED, pattern="User has approved", asked_in=("plan",)),
    replace(
        _APPROVED, pattern=f"(?!{_REJECTED}|(?:<tool_use_)?[Ee]rror)", arguments='"plan"', asked_in=("plan",)
    ),
)
_RULES_AND_SKILLS = (
    Rule(
        Source.INSTRUCTION,
        Place.MESSAGE,
        "(?P<name>Codebase and user instructions are shown below|As you answer the user's questions)",
        "system-reminder",
        origin="the project's rules and context",
        slot="{name}",
    ),
    Rule(Source.INSTRUCTION, Place.MESSAGE, _FOLDER_RULES, "system-reminder", origin="the file {name}"),
    Rule(Source.INSTRUCTION, Place.RESULT_END, _FOLDER_RULES, tools="Read", origin="the file {name}"),
    Rule(
        Source.INSTRUCTION,
        Place.MESSAGE,
        r"Base directory for this skill: (?P<name>[^\n]*)",
        origin="the skill in {name}",
    ),
    Rule(Source.NOTE, Place.RESULT, "Launching skill[^\n]*$", tools="Skill"),
    Rule(Source.NOTE, Place.USER, r"Skill /\S+ is already loaded above[^\n]*$|\(Re-invocation of /[^\n]*$"),
)
# Each is sent once, and later only what has changed. So a list's slot is the start of the list.
_LISTS = {
    "the deferred tools": r"The following deferred tools are (?:now|no longer) available",
    "the skills on offer": "The following skills are available",
    "the sub-agents on offer": r"(?:Available|New) agent types",
    "the MCP servers' instructions": "# MCP Server Instructions",
}
_STANDING = (
    Rule(Source.INSTRUCTION, Place.RESULT, tools="EnterPlanMode", origin="plan mode", slot=MODE),
    Rule(Source.INSTRUCTION, Place.MESSAGE, "Plan mode is active\\. ", origin="plan mode", slot=MODE),
    Rule(Source.NOTE, Place.MESSAGE, "## Exited Plan Mode", ends=MODE),
    Rule(
        Source.INSTRUCTION, Place.SYSTEM, "While auto mode is active:|## Auto Mode Active", origin=_AUTO_MODE
    ),
    Rule(Source.NOTE, Place.MESSAGE, "## Exited Auto Mode", ends=_AUTO_MODE),
    Rule(Source.INSTRUCTION, Place.SYSTEM, "# Environment\nYou have been invoked", origin="the environment"),
    Rule(
        Source.INSTRUCTION,
        Place.SYSTEM,
        r"(?:The date has changed\. )?Today's date is [^\n]*",
        origin="the date",
    ),
    Rule(
        Source.INSTRUCTION, Place.MESSAGE, "Attribution for git commits and pull", origin="the commit rules"
    ),
    Rule(
        Source.INSTRUCTION,
        Place.MESSAGE,
        r"SessionStart(?::\w+)? hook (?:success|additional context): (?P<name>[^\n]{0,40})",
        origin="a session's start hook",
        slot="start hook {name}",
    ),
    *(
        Rule(
            Source.INSTRUCTION,
            Place.MESSAGE,
            rf"{start}[^\n]*\s*(?P<name>.*)",
            origin=what,
            slot=what + " {name}",
        )
        for what, start in _LISTS.items()
    ),
)
_REPORTS = (
    Rule(Source.NOTE, Place.RESULT, "Async agent launched", tools="Agent|Task"),
    Rule(
        Source.AGENT,
        Place.RESULT,
        r"(?:.{0,2000}?The report follows:\n)?(?P<text>.+?)"
        r"(?:\nagentId: [^\n]*(?:\n<usage>[^<]*</usage>)?)?$",
        tools="Agent|Task",
        origin=_REPORT,
    ),
    Rule(Source.AGENT, Place.RESULT, r"Skill [^\n]* completed \(forked", tools="Skill", origin=_REPORT),
    Rule(
        Source.AGENT,
        Place.MESSAGE,
        _NOTIFICATION + r".{0,2000}?<result>(?P<text>.+)</result>",
        origin=_REPORT,
    ),
)
_NOTES = (
    Rule(Source.NOTE, Place.RESULT, _REJECTED),
    Rule(Source.NOTE, Place.MESSAGE, _NOTIFICATION),
    Rule(Source.NOTE, Place.MESSAGE, _HOOK),
    Rule(Source.NOTE, Place.SYSTEM, f"{_NAGS}|{_PASSING}"),
    Rule(Source.NOTE, Place.USER | Place.RESULT_END, f"{_NAGS}|{_PASSING}", "system-reminder"),
    Rule(Source.NOTE, Place.USER, r"\[(?:Request interrupted|Tool call refused) by user[^\n\]]*\]$"),
    Rule(Source.NOTE, Place.USER, r"Tool loaded\.$", tools="ToolSearch"),
    Rule(Source.NOTE, Place.USER, r"Caveat: The messages below were generated by the user while[^\n]*$"),
    # A built-in command with no words of the user's, such as /context.
    Rule(Source.NOTE, Place.USER, r"<command-name>.{0,200}<command-args></command-args>$"),
)
# A command file that the model runs as a skill has no mark but its place.
_COMMAND = Rule(
    Source.INSTRUCTION,
    Place.USER,
    tools="Skill",
    arguments=r'"(?:skill|command)"\s*:\s*"(?P<name>[^"]+)',
    origin="the skill {name}",
)

_SESSIONS = Sessions(
    id_header="x-claude-code-session-id",
    subagent_header="x-claude-code-agent-id",
    helpers=(
        Helper(
            "side title", r"(?:Generate|You are (?:coming up with|naming))[^\n]{0,80}\b(?:title|session)\b"
        ),
        Helper("side title", "Analyze if this message indicates a new conversation topic"),
        Helper("side suggestion", last_message=r"\[SUGGESTION MODE"),
        Helper("side summary", last_message="Your task is to create a detailed summary of the conversation"),
        Helper("side quota", last_message=r"\Aquota\Z"),
    ),
    folder=r"(?m)^(?: - Primary working|Working) directory: (?P<folder>.+)",
)


# The `env` of its settings files beats the environment, and `--settings` beats those files.
_URL = "ANTHROPIC_BASE_URL"
_OFF_BEHIND_A_BASE_URL = {
    "ENABLE_TOOL_SEARCH": "true",
    "CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING": "1",
    "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
}


@dataclass(frozen=True)
class _Layer:
    """The settings from one source."""

    source: str
    values: JsonObject
    of_project: bool = False

    @property
    def variables(self) -> JsonObject:
        return as_object(self.values.get("env"))


def _hook_up(command: Command) -> LaunchConfig:
    flagged, others = _take_flag(command.arguments, "--settings")
    given = _flag_layer(flagged, command.folder)
    layers = [*_file_layers(command), given]
    chosen = {*command.environment, *(name for layer in layers for name in layer.variables)}
    restored = {name: value for name, value in _OFF_BEHIND_A_BASE_URL.items() if name not in chosen}
    naming = next((layer for layer in reversed(layers) if _URL in layer.variables), None)
    own = {name: str(value) for layer in layers for name, value in layer.variables.items()}
    if naming is None:
        return LaunchConfig(lambda url, scratch: Changes(command.arguments, restored), own_variables=own)

    def changes(url: str, scratch: Path) -> Changes:
        # In a file, since the user's own `--settings` may hold a key and others can read a command line.
        path = scratch / "claude-settings.json"
        write_privately(path, jsonio.dumps(given.values | {"env": given.variables | {_URL: url}}))
        return Changes(["--settings", str(path), *others], restored)

    objection = ""
    if naming.of_project and not _is_trusted(command):
        objection = "Claude Code has not been told to trust this folder; run it here once without Pleat"
    return LaunchConfig(
        changes, as_text(naming.variables[_URL]), f"{_URL} in {naming.source}", objection, own
    )


def _take_flag(arguments: Sequence[str], flag: str) -> tuple[str | None, list[str]]:
    """The flag's last value, and the arguments without the flag."""
    value, others, words = None, [], iter(arguments)
    for word in words:
        if word == "--":
            others += [word, *words]
        elif word == flag:
            value = next(words, "")
        elif word.startswith(f"{flag}="):
            value = word.partition("=")[2]
        else:
            others.append(word)
    return value, others


def _flag_layer(value: str | None, folder: Path) -> _Layer:
    text = "{}" if value is None else value if value.lstrip().startswith("{") else read_text(folder / value)
    try:
        return _Layer("--settings", as_object(jsonio.loads_exact(text)))
    except ValueError:
        raise UserError(
            "Cannot tell Claude Code's base URL, since its --settings is not JSON; mend it."
        ) from None


def _file_layers(command: Command) -> Iterator[_Layer]:
    """The settings files that this command loads, weakest first."""
    listed = _take_flag(command.arguments, "--setting-sources")[0]
    sources = ["user", "project", "local"] if listed is None else listed.replace(",", " ").split()
    own = _user_file(command)
    folder = command.folder
    repository = next((parent for parent in folder.parents if (parent / ".git").exists()), folder)
    files = [
        ("user", own),
        ("project", folder / ".claude/settings.json"),
        ("local", folder / ".claude/settings.local.json"),
        ("local", (folder if (folder / ".git").exists() else repository) / ".claude/settings.local.json"),
    ]
    yield _Layer(str(_state_file(command)), _read(_state_file(command)))
    for source, path in files:
        if source in sources and "--restricted" not in command.arguments:
            yield _Layer(str(path), _read(path), of_project=path != own)


def _user_file(command: Command) -> Path:
    return command.own_folder("CLAUDE_CONFIG_DIR", ".claude") / "settings.json"


def _state_file(command: Command) -> Path:
    return Path(command.environment.get("CLAUDE_CONFIG_DIR") or command.home) / ".claude.json"


def _read(path: Path) -> JsonObject:
    """A file's settings. Claude Code skips one that it cannot read, and says so itself."""
    try:
        return as_object(jsonio.loads_exact(read_text(path)))
    except (UserError, ValueError):
        return {}


def _is_trusted(command: Command) -> bool:
    """Whether Claude Code takes the project's settings without asking. A key goes to the URL in them."""
    flags = set(takewhile(lambda word: word != "--", command.arguments))
    if flags & {"-p", "--print"} or not command.on_terminal:
        return True
    projects = as_object(_read(_state_file(command)).get("projects"))
    folders = (command.folder, *command.folder.parents)
    return any(as_object(projects.get(str(folder))).get("hasTrustDialogAccepted") for folder in folders)


LAUNCHER = Launcher(
    programs=("claude", "claude-code"),
    upstream_setting="anthropic_upstream",
    hook_up=_hook_up,
    hint=f"Managed settings that name {_URL} bypass Pleat, and so does Bedrock without an API key; "
    "see docs/agents.md.",
)

AGENT = Agent(
    name="claude-code",
    headers={"x-claude-code-session-id": "", "user-agent": "claude-cli/"},
    system_text="You are Claude Code|x-anthropic-billing-header: cc_version=",
    launcher=LAUNCHER,
    settings_file=SettingsFile(
        program="claude",
        path=_user_file,
        urls=lambda _: [UrlSetting(("env", _URL), "", _URL)],
        defaults={("env", name): value for name, value in _OFF_BEHIND_A_BASE_URL.items()},
        parting_advice="To go on with a compacted session, first type /compact in `pleat run -- claude -r`.",
    ),
    sessions=_SESSIONS,
    wrappers=(
        *("local-command-caveat", "local-command-stdout", "local-command-stderr"),
        *("bash-stdout", "bash-stderr", "ide_opened_file"),
    ),
    sections=(
        _NOTIFICATION + "(?:.*?</task-notification>|.*)",
        _HOOK,
        *_LISTS.values(),
        "Plan mode (?:is|still) active|## (?:Exited|Re-entering) (?:Plan|Auto) Mode",
        "While auto mode is active:|## Auto Mode Active|# Environment\n|Attribution for git commits",
        "The date has changed|Today's date is",
        _NAGS,
    ),
    rules=(*_USER, *_RULES_AND_SKILLS, *_STANDING, *_REPORTS, *_NOTES, _COMMAND),
)
