"""The flags that choose rows of the ledger, or one subject."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import click

from proxy.cli.options import Command
from proxy.errors import UserError
from proxy.reports.periods import filtered, now_ms, parse_period
from proxy.store import Reader, Scope
from proxy.store.records import SUBJECTS, Per
from proxy.text import end_user_label, label

_FLAGS = {
    "since": ("WHEN", "Such as 7d, yesterday or 2025-06-16, in the local time zone."),
    "until": ("WHEN", "A day that is named here is included."),
    "conversation": ("NAME", "Only this one. The start of its name will do, or last."),
    "tag": ("NAME", "Only calls with this tag."),
    "model": ("NAME", "Only calls that asked for this model."),
    "caller": ("NAME", "Only this caller's calls."),
    "end_user": ("ID", "Only this end user's calls."),
    "project": ("NAME", "Only this project. For a folder: its path, its name, or a dot for here."),
    "search": ("WORDS", "Only conversations with these words in their title, name or labels."),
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
        click.option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)(parsed)
    return parsed


def with_subject(command: Command) -> Command:
    """Add the argument and the flags that `chosen_subject` takes."""
    for flag in (
        click.option("--caller", multiple=True, metavar="NAME", help="A caller, as reports name it."),
        click.option("--tag", multiple=True, metavar="NAME", help="The calls with this tag."),
        click.option("--end-user", multiple=True, metavar="ID", help="An end user's calls."),
        click.argument("conversation", required=False),
    ):
        command = flag(command)
    return command


def chosen_subject(
    conversation: str | None, everything: bool = False, **names: tuple[str, ...]
) -> tuple[Per, str] | None:
    """The one subject that the arguments name, if any. Raises UserError."""
    names["conversation"] = () if conversation is None else (conversation,)
    given = [(per, name) for per in SUBJECTS for name in names[per]]
    if len(given) + everything > 1:
        raise UserError("Name one at a time: a conversation, --end-user, --tag or --caller.")
    if not given:
        return ("total", "") if everything else None
    per, name = given[0]
    if not name.strip():
        raise UserError(f"The name is empty; `pleat report --by {per}` lists the names.")
    return per, end_user_label(name) if per == "end_user" else label(name.strip())
