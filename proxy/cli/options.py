"""Flags that several commands share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from proxy.locations import FILE_NAME, ConfigNames, settings_files, user_file

Command = Callable[..., Any]
_FLAGS: dict[str, dict[str, Any]] = {
    "host": {"metavar": "HOST", "help": "The address to listen on."},
    "port": {"metavar": "PORT", "help": "The port to listen on."},
    "workers": {"metavar": "N", "help": "Server processes that share the port."},
    "data_dir": {"metavar": "DIR", "help": "The folder for the ledger and checkpoints."},
    "database": {"metavar": "URL", "help": "A postgresql:// URL to use in place of SQLite."},
    "upstream": {"metavar": "URL", "help": "What OPENAI_BASE_URL was before, with its /v1."},
    "anthropic_upstream": {"metavar": "URL", "help": "What ANTHROPIC_BASE_URL was before."},
    "gemini_upstream": {"metavar": "URL", "help": "The origin for Gemini's own API."},
    "bedrock_upstream": {"metavar": "URL", "help": "The origin of Bedrock's runtime."},
    "vertex_upstream": {"metavar": "URL", "help": "The base URL for Claude on Vertex."},
    "context_window": {"metavar": "TOKENS", "help": "The model's input limit."},
    "threshold": {"metavar": "auto|off|TOKENS|PERCENT%", "help": "Where compaction must happen."},
    "keep_turns": {"metavar": "N", "help": "The latest turns that a compaction keeps in full."},
    "flatten_tool_calls": {"metavar": "completed|all|none", "help": "Which kept tool turns become text."},
    "summarizer": {"metavar": "same|none|MODEL", "help": "The model that writes summaries."},
    "shadow": {"is_flag": True, "default": None, "help": "Change nothing; report what would be saved."},
}
STORE = ("data_dir", "database")
UPSTREAM = ("upstream", "anthropic_upstream", "gemini_upstream", "bedrock_upstream", "vertex_upstream")
COMPACTION = ("context_window", "threshold", "keep_turns", "flatten_tool_calls", "summarizer", "shadow")
SERVER = ("host", "port", "workers", *STORE, *UPSTREAM, *COMPACTION)

json_flag = click.option("--json", "as_json", is_flag=True, help="Write JSON in place of tables.")
out_flag = click.option(
    "--out", "-o", type=click.Path(path_type=Path), metavar="FILE", help="Default: standard output."
)


def name_unread_file(config: ConfigNames) -> None:
    """Say so if the working folder has a settings file that nobody named.

    Such a file is never read, since one in a cloned folder could send a key elsewhere.
    """
    here = os.path.realpath(FILE_NAME) if os.path.lexists(FILE_NAME) else None
    if here and here not in map(os.path.realpath, settings_files(config, os.environ)):
        advice = f"give --config {FILE_NAME}, or move it to {user_file(os.environ)}"
        click.echo(f"pleat: ./{FILE_NAME} is not read; to use it, {advice}.", err=True)


def setting_flags(*names: str, notice: bool = True) -> Callable[[Command], Command]:
    """Add `--config` and a flag for each named setting. The command gets them as they were typed.

    With `notice`, a settings file that is left unread is named.
    """

    def on_config(_context: click.Context, _option: click.Parameter, config: ConfigNames) -> ConfigNames:
        if notice:
            name_unread_file(config)
        return config

    def decorate(command: Command) -> Command:
        for name in reversed(names):
            click.option("--" + name.replace("_", "-"), **_FLAGS[name])(command)
        file = click.Path(path_type=Path)
        text = "A TOML file of settings, or a preset: frugal or careful. Of several, the later wins."
        option = click.option(
            "--config", type=file, multiple=True, callback=on_config, metavar="FILE", help=text
        )
        return option(command)

    return decorate


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Add `--config` and a flag for each named setting. The command gets them as one `settings` argument."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def loaded(config: ConfigNames, **arguments: Any) -> Any:
            from proxy.settings import load_settings  # slow, and `pleat reload` does without

            flags = {name: arguments.pop(name) for name in names}
            return command(settings=load_settings(config, flags), **arguments)

        return setting_flags(*names)(loaded)

    return decorate
