"""`pleat connect` and `pleat disconnect`"""

import os
import sys
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import click

from proxy.agents import AGENTS
from proxy.agents.agent import Command, SettingsFile, UrlSetting
from proxy.cli import output
from proxy.cli.options import with_settings
from proxy.connecting import records
from proxy.connecting.files import EditedFile
from proxy.connecting.records import Edit, FileChange
from proxy.errors import UserError
from proxy.locations import user_file
from proxy.server.sockets import announced_origins, ask_to_reload, is_own_address
from proxy.settings import Settings
from proxy.settings.values import checked_base_url

_FILES = {
    agent.settings_file.program: agent.settings_file for agent in AGENTS.values() if agent.settings_file
}
_RELOAD_WAIT_SECONDS = 30
_agent_argument = click.argument("agent", type=click.Choice(sorted(_FILES), case_sensitive=False))


@click.command("connect")
@with_settings("data_dir")
@_agent_argument
@click.option("--yes", "-y", is_flag=True, help="Do not ask first. Only a terminal is asked.")
def connect(settings: Settings, agent: str, yes: bool) -> None:
    """Point an agent's own settings at the running Pleat.

    A base URL that the agent had becomes an upstream in your pleat.toml, for that agent alone.
    """
    if not (origins := announced_origins(settings.data_dir, only_lasting=True)):
        raise UserError(
            f"No `pleat serve` is running on {settings.data_dir}, so nothing was changed. Start one, as with "
            "`pleat service install`, or give this command the server's --config or --data-dir."
        )
    if agent in (connections := records.load()):
        raise UserError(f"{agent} has been connected already; to start over, run `pleat disconnect {agent}`.")
    if not (files := _edited(_FILES[agent], origins[0])):
        click.echo(f"{agent} points at {origins[0]} already.")
        return
    for file in files:
        click.echo(output.one_line(f"In {file.path}:"))
        for edit in file.edits:
            was = f", in place of {edit.old.partition('?')[0]}" if edit.old else ""
            click.echo("  " + output.one_line(f"{'.'.join(edit.keys)} = {edit.new.partition('?')[0]}{was}"))
    if not yes and sys.stdin.isatty():
        click.confirm("Change that?", default=True, abort=True)
    changes = [file.change() for file in files]
    records.save(connections | {agent: changes})
    try:
        *pleats, agents = files
        for file in pleats:
            file.save()
            _have_server_read(settings, file.path)
        agents.save()
    except UserError:
        _undo(agent, changes)
        raise
    click.echo(f"Connected {agent} to {origins[0]}. Sessions that are open keep their address.")
    click.echo(
        f"While Pleat is not running, {agent}'s calls fail. `pleat service install` keeps it running, "
        f"and `pleat disconnect {agent}` undoes this."
    )
    if settings.client_keys:
        click.echo(f"This Pleat has client_keys, so {agent} needs one of them; see docs/privacy.md.")


def _edited(recipe: SettingsFile, origin: str) -> list[EditedFile]:
    """The files that need a change: Pleat's settings, for an upstream, and then the agent's."""
    agents = EditedFile(
        recipe.path(Command((), os.environ, Path.cwd())), allows_comments=recipe.allows_comments
    )
    pleats, urls = EditedFile(user_file(os.environ)), recipe.urls(agents.settings)
    for url in urls:
        base = origin
        if earlier := _earlier_url(agents, url):
            if is_own_address(earlier, urlsplit(origin).hostname or "", urlsplit(origin).port or 80):
                base = earlier.removesuffix(url.version)
            else:
                name = recipe.program if len(urls) == 1 else f"{recipe.program}-{url.keys[1]}"
                keys, upstream = (
                    ("upstreams", name, "url"),
                    earlier if url.version else _with_version(earlier),
                )
                if pleats.value(keys) not in (None, upstream):
                    raise UserError(f"{pleats.path} has another upstream named {name}; rename it.")
                pleats.set(keys, upstream)
                base = f"{origin}/u/{name}"
        agents.set(url.keys, base + url.version)
    for way, value in recipe.defaults.items():
        if agents.value(way) is None and way[-1] not in os.environ:
            agents.set(way, value)
    return [file for file in (pleats, agents) if file.edits]


def _earlier_url(file: EditedFile, url: UrlSetting) -> str:
    if written := file.value(url.keys):
        return checked_base_url(str(written), f"{'.'.join(url.keys)} in {file.path}")
    exported = os.environ.get(url.variable, "").strip()
    return exported and checked_base_url(exported, url.variable)


def _with_version(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=parts.path.removesuffix("/v1") + "/v1").geturl()


def _have_server_read(settings: Settings, path: Path) -> None:
    results = ask_to_reload(settings.data_dir, _RELOAD_WAIT_SECONDS)
    if not any(result and "upstreams" in result.applied for result in results):
        why = next(
            (result.error for result in results if result and result.error), "It may be another user's."
        )
        raise UserError(f"The server did not take the upstream from {path}, so nothing was changed. {why}")


@click.command("disconnect")
@with_settings("data_dir")
@_agent_argument
def disconnect(settings: Settings, agent: str) -> None:
    """Undo `pleat connect`. What you have changed since stays."""
    if not (changes := records.load().get(agent)):
        raise UserError(f"`pleat connect` has not connected {agent}, so there is nothing to undo.")
    for path, keys in _undo(agent, changes):
        click.echo(output.one_line(f"{keys} in {path} stays, because of what you have changed."))
    if changes[1:]:
        ask_to_reload(settings.data_dir, _RELOAD_WAIT_SECONDS)
    click.echo(f"Disconnected {agent}. {_FILES[agent].parting_advice}".strip())


def _undo(agent: str, changes: list[FileChange]) -> list[tuple[str, str]]:
    """Returns the files and keys whose values were not Pleat's any more."""
    *pleats, own = changes
    agents = EditedFile(Path(own.path))
    kept = [(own.path, ".".join(edit.keys)) for edit in agents.undo(own)]
    for change in pleats:
        file = EditedFile(Path(change.path))
        edits = file.undo(change, partial(_is_in_use, agents, file))
        kept += [(change.path, ".".join(edit.keys)) for edit in edits]
    records.save({name: files for name, files in records.load().items() if name != agent})
    return kept


def _is_in_use(agents: EditedFile, pleats: EditedFile, upstream: Edit) -> bool:
    """Whether the agent still names an upstream, or the user has added to it."""
    is_named = f"/u/{upstream.keys[1]}" in str(agents.settings)
    return is_named or pleats.value(upstream.keys[:2]) != {"url": upstream.new}
