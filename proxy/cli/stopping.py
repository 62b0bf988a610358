"""What `pleat stop` and `pleat resume` share."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from proxy.cli import output
from proxy.cli.options import Command
from proxy.errors import UserError
from proxy.reports.periods import local
from proxy.settings import Settings
from proxy.spend.labels import label
from proxy.spend.ledger import open_ledger
from proxy.spend.stops import described
from proxy.store import Store
from proxy.store.records import StopKind


def subject_flags(all_help: str) -> Command:
    """The argument and the flags that say whose calls are meant."""

    def decorate(command: Command) -> Command:
        for flag in (
            click.option("--all", "everything", is_flag=True, help=all_help),
            click.option("--caller", multiple=True, metavar="NAME", help="A caller, as reports name it."),
            click.option("--tag", multiple=True, metavar="NAME", help="The calls with this tag."),
            click.argument("conversation", required=False),
        ):
            command = flag(command)
        return command

    return decorate


def chosen(
    conversation: str | None, tag: tuple[str, ...], caller: tuple[str, ...], everything: bool
) -> tuple[StopKind, str] | None:
    """The one subject that the arguments name, if any. Raises UserError."""
    given: list[tuple[StopKind, str]] = [] if conversation is None else [("conversation", conversation)]
    given += [("tag", name) for name in tag]
    given += [("caller", name) for name in caller]
    if len(given) > 1 or (given and everything):
        raise UserError("Name one at a time: a conversation, --tag, --caller or --all.")
    if not given:
        return ("total", "") if everything else None
    per, name = given[0]
    if not name.strip():
        raise UserError(f"The name of the {per} is empty; `pleat report --by {per}` lists the names.")
    return per, label(name.strip())


@contextmanager
def servers_ledger(settings: Settings) -> Iterator[Store]:
    """The ledger, which must exist: a stop in a new one would reach no server."""
    with open_ledger(settings) as store:
        if not store.exists:
            raise UserError(
                f"There is no ledger at {store.database.location}; "
                "give this command the --config, --data-dir or --database of the server."
            )
        yield store


def print_stops(store: Store) -> None:
    stops = store.stops()
    click.echo("In force:" if stops else "Nothing is stopped.")
    for stop in stops:
        what = output.one_line(described(stop.per, stop.subject))
        click.echo(f"  {what}, stopped since {local(stop.at_ms):%Y-%m-%d %H:%M}")
