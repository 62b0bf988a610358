"""Point the Codex CLI at Pleat.

The Codex CLI ignores OPENAI_BASE_URL. It takes its base URL from its own settings, or from `-c`.
"""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from proxy import jsonio
from proxy.errors import UserError
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.textfile import read_text

_RUNNERS = ("npx", "bunx", "pnpx")
_FLAGS = ("-c", "--config")


@dataclass(frozen=True)
class CodexCommand:
    """A command line that runs Codex, and where its base URL is set."""

    words: Sequence[str]
    flag_at: int
    """After the user's last `-c`: later flags win, and those of a subcommand can replace earlier ones."""
    url_key: str
    earlier_url: str
    """The base URL that it would use without Pleat. Empty for its default."""

    def pointed_at(self, url: str) -> list[str]:
        flag = ["-c", f"{self.url_key}={jsonio.dumps_spaced(url)}"]
        return [*self.words[: self.flag_at], *flag, *self.words[self.flag_at :]]


def recognise(words: Sequence[str], environment: Mapping[str, str]) -> CodexCommand | None:
    """The command as a run of Codex. None for another program, or a provider that has no base URL."""
    at = 0
    if Path(words[0]).name in _RUNNERS:
        at = next((at for at, word in enumerate(words) if at and not word.startswith("-")), 0)
    if Path(words[at]).name.partition("@")[0] != "codex":
        return None
    values, flag_at = _from_file(environment), at + 1
    codex_words = list(takewhile(lambda word: word != "--", words[at:]))
    for position, word in enumerate(codex_words[1:], 1):
        if codex_words[position - 1] in _FLAGS or word.startswith("--config="):
            key, _, value = word.removeprefix("--config=").partition("=")
            values |= _flattened({key.strip(): _value(value)})
            flag_at = at + position + 1
    provider = as_text(values.get("model_provider")) or "openai"
    key = "openai_base_url" if provider == "openai" else f"model_providers.{provider}.base_url"
    # Its built-in local providers have no such setting, and a provider without one is not ours to guess.
    if provider != "openai" and key not in values:
        return None
    return CodexCommand(words, flag_at, key, as_text(values.get(key)))


def _from_file(environment: Mapping[str, str]) -> JsonObject:
    home = environment.get("CODEX_HOME") or Path(environment.get("HOME") or Path.home()) / ".codex"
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
