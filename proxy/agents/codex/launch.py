"""Point the Codex CLI at Pleat.

The Codex CLI ignores OPENAI_BASE_URL. It takes its base URL from its own settings, or from `-c`.
"""

import tomllib
from itertools import takewhile
from pathlib import Path

from proxy import jsonio
from proxy.agents.launcher import Changes, Command, LaunchConfig, Launcher
from proxy.errors import UserError
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.textfile import read_text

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
    provider = as_text(values.get("model_provider")) or "openai"
    key = "openai_base_url" if provider == "openai" else f"model_providers.{provider}.base_url"
    # Its built-in local providers have no such setting, and a provider without one is not ours to guess.
    if provider != "openai" and key not in values:
        return None

    def changes(url: str, scratch: Path) -> Changes:
        return Changes(
            [*arguments[:flag_at], "-c", f"{key}={jsonio.dumps_spaced(url)}", *arguments[flag_at:]]
        )

    return LaunchConfig(changes, as_text(values.get(key)), f"Codex's {key}")


def _from_file(command: Command) -> JsonObject:
    home = command.environment.get("CODEX_HOME") or command.home / ".codex"
    path = Path(home) / "config.toml"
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
