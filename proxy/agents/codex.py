"""Codex CLI. It sends each change of its settings as a new tagged message, which replaces the last."""

import tomllib
from itertools import takewhile
from pathlib import Path

from proxy import jsonio
from proxy.agents.agent import (
    Agent,
    Changes,
    Command,
    Helper,
    Keys,
    LaunchConfig,
    Launcher,
    Sessions,
    SettingsFile,
    UrlSetting,
)
from proxy.errors import UserError
from proxy.history.sources import MODE, Place, Rule, Source
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.textfile import read_text

_SETTINGS = {
    "permissions instructions": "the permissions",
    "skills_instructions": "the skills on offer",
    "apps_instructions": "the apps on offer",
    "plugins_instructions": "the plugins on offer",
    "model_switch": "the model's instructions",
    "personality_spec": "the personality",
    "multi_agent_role": "the agent's role",
    "multi_agent_mode": "the rule on sub-agents",
}
_NOTES = (
    "turn_aborted",
    "user_shell_command",
    "hook_prompt",
    "current_time_reminder",
    "context_window_reminder",
    "image_resize_notice",
    "agent_message_board_notification",
)
_REPORT = "a sub-agent's report"
# It has no tool that reads a file. The command must print that file and nothing else.
_PRINTS_RULES = (
    r"""(?s)\A(?!.*\btools\..*\btools\.).{0,300}?(?:\b(?:cmd|command)"?\s*:|"-l?c",)\s*(?P<quote>["'`])"""
    r"(?:cat|sed -n '?\d+,\d+p'?|head -n \d+) '?"
    r"(?P<name>[\w./~$@+-]{0,300}\b(?:SKILL|AGENTS(?:\.override)?)\.md)'?(?P=quote).{0,300}\Z"
)
_PRINTED = (
    r"(?:(?:Script completed|Exit code: 0|Process exited with code 0"
    r"|(?:Chunk ID|Wall time|Original token count)[^\n]*)\n)+Output:\n+"
    r'(?!\n|(?:cat|sed|head): |\{[^\n]{0,200}"exit_code":[1-9])(?P<text>.+)'
)

_SESSIONS = Sessions(
    id_header="thread-id",
    parent_header="x-codex-parent-thread-id",
    subagent_name=("x-codex-turn-metadata", r'"agent_name":\s*"/root/(?P<name>[^"]+)'),
    helpers=(Helper("side summary", header=("x-codex-turn-metadata", r'"request_kind":\s*"compaction"')),),
    folder="<cwd>(?P<folder>[^<\n]+)</cwd>",
)


# The Codex CLI ignores OPENAI_BASE_URL. It takes its base URL from its own settings, or from `-c`.
_FLAGS = ("-c", "--config")


def _hook_up(command: Command) -> LaunchConfig | None:
    arguments = command.arguments
    # Ours follows the user's last `-c`: later flags win, and a subcommand's can replace earlier ones.
    values, flag_at = _from_file(command), 0
    for at, word in enumerate(takewhile(lambda word: word != "--", arguments)):
        if (at and arguments[at - 1] in _FLAGS) or word.startswith("--config="):
            key, _, value = word.removeprefix("--config=").partition("=")
            values |= _flattened({key.strip(): _value(value)})
            flag_at = at + 1
    if not (key := ".".join(_url_keys(values))):
        return None

    def changes(url: str, scratch: Path) -> Changes:
        return Changes(
            [*arguments[:flag_at], "-c", f"{key}={jsonio.dumps_spaced(url)}", *arguments[flag_at:]]
        )

    return LaunchConfig(changes, as_text(values.get(key)), f"Codex's {key}")


def _url_keys(values: JsonObject) -> Keys:
    """Where these flattened settings have their base URL."""
    if (provider := as_text(values.get("model_provider")) or "openai") == "openai":
        return ("openai_base_url",)
    # Its built-in local providers have no such setting, and a provider without one is not ours to guess.
    keys = ("model_providers", provider, "base_url")
    return keys if ".".join(keys) in values else ()


def _url_settings(settings: JsonObject) -> list[UrlSetting]:
    if not (keys := _url_keys(_flattened(settings))):
        raise UserError("Codex's model_provider has no base_url; give it one, or choose another provider.")
    return [UrlSetting(keys)]


def _user_file(command: Command) -> Path:
    return command.own_folder("CODEX_HOME", ".codex") / "config.toml"


def _from_file(command: Command) -> JsonObject:
    path = _user_file(command)
    try:
        return _flattened(tomllib.loads(read_text(path))) if path.is_file() else {}
    except tomllib.TOMLDecodeError as fault:
        raise UserError(
            f"Cannot tell Codex's provider, since {path} is not valid TOML: {fault}; mend it."
        ) from None


def _value(text: str) -> object:
    """The value of a `-c` flag, as Codex reads it: TOML if it is, else plain text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def _flattened(table: JsonObject, prefix: str = "") -> JsonObject:
    flat: JsonObject = {}
    for key, value in table.items():
        flat |= _flattened(value, f"{prefix}{key}.") if as_object(value) else {prefix + key: value}
    return flat


LAUNCHER = Launcher(
    programs=("codex",),
    upstream_setting="upstream",
    hook_up=_hook_up,
    hint="A profile, --oss or a provider without a base_url bypasses Pleat; see docs/agents.md.",
)

AGENT = Agent(
    name="codex",
    headers={"originator": "codex", "user-agent": "codex"},
    system_text="You are Codex|You are [^\n]{0,60}running in the Codex CLI",
    launcher=LAUNCHER,
    settings_file=SettingsFile(program="codex", path=_user_file, urls=_url_settings),
    sessions=_SESSIONS,
    wrappers=(
        *_SETTINGS,
        *_NOTES,
        "collaboration_mode",
        "environment_context",
        "skill",
        "subagent_notification",
    ),
    rules=(
        *(
            Rule(Source.INSTRUCTION, Place.SYSTEM, wrapper=tag, origin=what)
            for tag, what in _SETTINGS.items()
        ),
        Rule(Source.INSTRUCTION, Place.SYSTEM, wrapper="collaboration_mode", origin="the mode", slot=MODE),
        Rule(Source.INSTRUCTION, Place.MESSAGE, ".*<cwd>", "environment_context", origin="the environment"),
        # A later one says only what has changed, so it must not replace the first.
        Rule(
            Source.INSTRUCTION, Place.MESSAGE, "", "environment_context", origin="the environment's changes"
        ),
        Rule(
            Source.INSTRUCTION,
            Place.USER,
            r"# AGENTS\.md instructions\b|<user_instructions>",
            origin="AGENTS.md",
        ),
        Rule(Source.INSTRUCTION, Place.USER, r"<name>(?P<name>[^<]*)", "skill", origin="the skill {name}"),
        Rule(
            Source.INSTRUCTION,
            Place.RESULT,
            _PRINTED,
            tools="exec|exec_command|shell|shell_command",
            arguments=_PRINTS_RULES,
            origin="the file {name}",
            slot="file {arguments}",
        ),
        Rule(
            Source.INSTRUCTION,
            Place.MESSAGE,
            r'<codex_internal_context source="\w*goal\w*">',
            origin="the goal",
        ),
        Rule(Source.NOTE, Place.MESSAGE, "<codex_internal_context|Warning: apply_patch was requested via "),
        Rule(
            Source.NOTE,
            Place.RESULT,
            "request_user_input (?:is unavailable|was cancelled)",
            tools="request_user_input",
        ),
        Rule(
            Source.NOTE,
            Place.RESULT,
            r"(?:Wall time: [\d.]+ seconds\n)?aborted by user(?: after [\d.]+s)?$",
            says="interrupted",
        ),
        Rule(
            Source.AGENT,
            Place.ITEM,
            r"Message Type: (?:FINAL_ANSWER|MESSAGE)\nTask name: /root\n"
            r"Sender: (?P<name>[^\n]*)\nPayload:(?P<text>.*)",
            origin="a report of the sub-agent {name}",
        ),
        Rule(Source.AGENT, Place.USER, wrapper="subagent_notification", origin=_REPORT),
        Rule(
            Source.AGENT,
            Place.RESULT,
            r'\{"status":\{.*"completed":',
            tools="wait|wait_agent",
            origin=_REPORT,
        ),
    ),
    rules_if_recognised=(
        Rule(
            Source.USER, Place.USER, r"Implement the plan\.$", origin="an approved plan", answers_reply=True
        ),
    ),
)
