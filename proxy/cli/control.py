"""The commands for a running server: `pleat stop`, `resume`, `reload` and `dashboard`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from proxy.cli import output
from proxy.cli.filters import chosen_subject, with_subject
from proxy.cli.options import STORE, setting_flags, with_settings
from proxy.errors import UserError
from proxy.ledger.money import described
from proxy.ledger.stops import lifted_by, resume_command
from proxy.ledger.write_queue import open_ledger
from proxy.locations import ConfigNames, find_store
from proxy.reports.periods import local, now_ms
from proxy.server.sockets import ReloadResult, ask_to_reload
from proxy.settings import Settings, load_settings
from proxy.store import Scope, Store
from proxy.store.records import Stop

_RELOAD_WAIT_SECONDS = 30


@click.command("stop")
@with_settings(*STORE)
@with_subject
@click.option("--all", "everything", is_flag=True, help="Every call.")
def stop(settings: Settings, **named: Any) -> None:
    """Refuse the calls of a conversation, an end user, a tag, a caller or everyone.

    The start of a conversation's name will do, or last. With no argument, it lists what is stopped.
    The server itself keeps running.
    """
    target = chosen_subject(**named)
    with _servers_ledger(settings) as store:
        if target:
            per, subject = target
            with store.read() as reader:
                subject = reader.resolve(subject) if per == "conversation" else subject
                is_known = per == "total" or bool(reader.sums(per, Scope(), [subject]))
            store.add_stop(Stop(per, subject, now_ms()))
            click.echo(f"Stopped {described(per, subject)}. To go on: {resume_command(per, subject)}")
            if not is_known:
                click.echo(
                    f"No call has had that name yet; `pleat report --by {per}` lists the names.", err=True
                )
        _print_stops(store)


@click.command("resume")
@with_settings(*STORE)
@with_subject
@click.option("--all", "everything", is_flag=True, help="Lift every stop.")
def resume(settings: Settings, **named: Any) -> None:
    """Let through again what `pleat stop` has stopped."""
    if not (target := chosen_subject(**named)):
        raise UserError(
            "Say what to resume: a conversation, --end-user, --tag, --caller or --all. See `pleat stop`."
        )
    per, subject = target
    with _servers_ledger(settings) as store:
        subject = _conversation_meant(store, subject) if per == "conversation" else subject
        store.lift_stops(lifted := lifted_by(per, subject, store.stops()))
        for stop in lifted:
            click.echo(f"Lifted the stop on {described(stop.per, stop.subject)}.")
        if not lifted and per != "total":
            click.echo(f"There is no stop on {described(per, subject)}.")
        _print_stops(store)


def _conversation_meant(store: Store, typed: str) -> str:
    """A stopped conversation is found by its whole name even if the ledger has forgotten it."""
    if lifted_by("conversation", typed, store.stops()):
        return typed
    with store.read() as reader:
        return reader.resolve(typed)


@contextmanager
def _servers_ledger(settings: Settings) -> Iterator[Store]:
    """The ledger, which must exist: a stop in a new one would reach no server."""
    with open_ledger(settings) as store:
        if not store.exists:
            raise UserError(
                f"There is no ledger at {store.database.location}; "
                "give this command the --config, --data-dir or --database of the server."
            )
        yield store


def _print_stops(store: Store) -> None:
    stops = store.stops()
    click.echo("In force:" if stops else "Nothing is stopped.")
    for stop in stops:
        what = output.one_line(described(stop.per, stop.subject))
        click.echo(f"  {what}, stopped since {local(stop.at_ms):%Y-%m-%d %H:%M}")


@click.command("reload")
@setting_flags("data_dir")
def reload(config: ConfigNames, data_dir: str | None) -> None:
    """Have the running server read its settings files again, as SIGHUP does.

    No call is dropped, and a bad file changes nothing. The flags here only say which server is meant:
    each one that uses this data folder.
    """
    folder = find_store(config, data_dir, None).data_dir
    results = ask_to_reload(folder, _RELOAD_WAIT_SECONDS)
    if not results:
        load_settings(config, {"data_dir": data_dir})  # a bad file may be what hides the folder
        raise UserError(
            f"No `pleat serve` is running on {folder}; give this command the server's --config or --data-dir."
        )
    for result in results:
        click.echo(_told(result), err=not result or bool(result.error))
    if not all(result and not result.error for result in results):
        sys.exit(1)


def _told(result: ReloadResult | None) -> str:
    if result is None:
        return f"Error: A server did not answer in {_RELOAD_WAIT_SECONDS} seconds; see its log."
    if result.error:
        return f"Error: {result.origin}: {result.error}"
    changes = f"Applied: {', '.join(result.applied)}." if result.applied else "There was nothing to apply."
    waiting = f" These need a restart: {', '.join(result.need_restart)}." if result.need_restart else ""
    winning = "".join(
        f" {source} wins over {name} in the file." for name, source in result.overridden.items()
    )
    return f"Reloaded {result.origin}. {changes}{waiting}{winning}"


@click.command("dashboard")
@click.option("--print", "prints", is_flag=True, help="Print the address, and open no browser.")
@with_settings("data_dir")
def dashboard(settings: Settings, prints: bool) -> None:
    """Open the running server's dashboard in a browser, which then stays signed in.

    Without a browser or a terminal it prints the address. That holds the token, so keep it to yourself.
    """
    from proxy.cli.signing_in import find_dashboard, open_in_browser  # it loads aiohttp

    address = find_dashboard(settings)
    if not prints and sys.stdout.isatty() and open_in_browser(address, settings.data_dir):
        click.echo(f"Opened {address.partition('#')[0]}. If it does not show, run this again with --print.")
    else:
        click.echo(address)
