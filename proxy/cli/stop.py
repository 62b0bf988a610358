"""`pleat stop`"""

from typing import Any

import click

from proxy.cli.options import STORE, with_settings
from proxy.cli.stopping import chosen, print_stops, servers_ledger, subject_flags
from proxy.reports.periods import now_ms
from proxy.settings import Settings
from proxy.spend.stops import described, resume_command
from proxy.store import Scope
from proxy.store.records import Stop


@click.command("stop")
@with_settings(*STORE)
@subject_flags("Every call.")
def command(settings: Settings, **named: Any) -> None:
    """Refuse the calls of a conversation, a tag, a caller or everyone.

    The start of a conversation's name will do, or last. With no argument, it lists what is stopped.
    The server itself keeps running.
    """
    target = chosen(**named)
    with servers_ledger(settings) as store:
        if target:
            per, subject = target
            with store.read() as reader:
                subject = reader.resolve(subject) if per == "conversation" else subject
                is_known = per == "total" or bool(reader.sums(per, Scope(), [subject]))
            store.add_stop(Stop(per, subject, now_ms()))
            click.echo(f"Stopped {described(per, subject)}. To go on: {resume_command(per, subject)}")
            if not is_known:
                click.echo(
                    f"No call has had that {per} yet; `pleat report --by {per}` lists the names.", err=True
                )
        print_stops(store)
