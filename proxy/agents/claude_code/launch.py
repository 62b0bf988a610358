"""Point Claude Code at Pleat.

The `env` of its settings files beats the environment, and `--settings` beats those files.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from proxy import jsonio
from proxy.agents.launcher import Changes, Command, LaunchConfig, Launcher
from proxy.errors import UserError
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.textfile import read_text, write_privately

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
    own = Path(command.environment.get("CLAUDE_CONFIG_DIR") or command.home / ".claude")
    folder = command.folder
    repository = next((parent for parent in folder.parents if (parent / ".git").exists()), folder)
    files = [
        ("user", own / "settings.json"),
        ("project", folder / ".claude/settings.json"),
        ("local", folder / ".claude/settings.local.json"),
        ("local", (folder if (folder / ".git").exists() else repository) / ".claude/settings.local.json"),
    ]
    yield _Layer(str(_state_file(command)), _read(_state_file(command)))
    for source, path in files:
        if source in sources and "--restricted" not in command.arguments:
            yield _Layer(str(path), _read(path), of_project=path != own / "settings.json")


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
