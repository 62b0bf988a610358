"""`pleat resume`"""

from typing import Any

import click

from proxy.cli.options import STORE, with_settings
from proxy.cli.stopping import chosen, print_stops, servers_ledger, subject_flags
from proxy.errors import UserError
from proxy.settings import Settings
from proxy.spend.stops import described, lifted_by
from proxy.store import Store


@click.command("resume")
@with_settings(*STORE)
@subject_flags("Lift every stop.")
def command(settings: Settings, **named: Any) -> None:
    """Let through again what `pleat stop` has stopped."""
    if not (target := chosen(**named)):
        raise UserError(
            "Say what to resume: a conversation, --tag, --caller or --all. `pleat stop` lists them."
        )
    per, subject = target
    with servers_ledger(settings) as store:
        subject = _conversation_meant(store, subject) if per == "conversation" else subject
        store.lift_stops(lifted := lifted_by(per, subject, store.stops()))
        for stop in lifted:
            click.echo(f"Lifted the stop on {described(stop.per, stop.subject)}.")
        if not lifted and per != "total":
            click.echo(f"There is no stop on {described(per, subject)}.")
        print_stops(store)


def _conversation_meant(store: Store, typed: str) -> str:
    """A stopped conversation is found by its whole name even if the ledger has forgotten it."""
    if lifted_by("conversation", typed, store.stops()):
        return typed
    with store.read() as reader:
        return reader.resolve(typed)
