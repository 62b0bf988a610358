"""The flags that choose rows of the ledger."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import click

from proxy.cli.options import Command
from proxy.reports.periods import filtered, now_ms, parse_period
from proxy.store import Reader, Scope

_FLAGS = {
    "since": ("WHEN", "Such as 7d, yesterday or 2025-06-16, in the local time zone."),
    "until": ("WHEN", "A day that is named here is included."),
    "conversation": ("NAME", "Only this one. The start of its name will do, or last."),
    "tag": ("NAME", "Only calls with this tag."),
    "model": ("NAME", "Only calls that asked for this model."),
    "caller": ("NAME", "Only this caller's calls."),
    "project": ("FOLDER", "Only conversations in this folder: its path, its name, or a dot for here."),
    "search": ("WORDS", "Only conversations with these words in their title, project, agent or name."),
}


class Filters(NamedTuple):
    """What the flags chose."""

    rest: Scope
    """All but the conversation, whose name only the ledger can complete."""
    conversation: str | None

    @property
    def are_given(self) -> bool:
        return self != (Scope(), None)

    def scope(self, reader: Reader) -> Scope:
        """Raises UserError."""
        if self.conversation is None:
            return self.rest
        return self.rest._replace(conversation=reader.resolve(self.conversation))


def with_filters(command: Command) -> Command:
    """Add the flags. The command gets them as one `filters` argument."""

    @functools.wraps(command)
    def parsed(**arguments: Any) -> Any:
        typed = {name: arguments.pop(name) for name in _FLAGS}
        if (project := typed["project"]) and project.split("/")[0] in (".", ".."):
            typed["project"] = str(Path(project).resolve())
        scope = filtered(parse_period(typed["since"], typed["until"], now_ms()), typed, typed["search"])
        return command(filters=Filters(scope, typed["conversation"]), **arguments)

    for name, (metavar, text) in reversed(_FLAGS.items()):
        click.option(f"--{name}", metavar=metavar, help=text)(parsed)
    return parsed
