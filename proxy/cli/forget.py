"""`pleat forget`"""

import sys
from typing import Any

import click

from proxy.cli import output
from proxy.cli.filters import chosen_subject, with_subject
from proxy.cli.options import STORE, with_settings
from proxy.errors import UserError
from proxy.ledger.money import described
from proxy.ledger.retention import forget, wait_for_journal
from proxy.ledger.write_queue import open_ledger
from proxy.reports.periods import local, now_ms, parse_span
from proxy.settings import Settings
from proxy.store import Erasure, Scope


@click.command("forget")
@with_settings(*STORE)
@with_subject
@click.option(
    "--before", "--older-than", metavar="WHEN", help="All that is older, such as 30d or 2025-06-16."
)
@click.option("--spend", is_flag=True, help="Take its spend out of reports and budgets too.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first. Only a terminal is asked.")
def command(settings: Settings, before: str | None, spend: bool, yes: bool, **named: Any) -> None:
    """Erase a conversation, an end user, a tag, a caller, or everything older than a date.

    Its text and names go. Its spend still counts in reports and against budgets, unless --spend is given.
    """
    subject = chosen_subject(**named)
    if (subject is None) == (before is None):
        raise UserError(
            "Say what to forget: a conversation, --end-user, --tag, --caller, or --before with a date."
        )
    with open_ledger(settings) as store:
        with store.read() as reader:
            if subject:
                per, name = subject
                # A name that is erased already must not be taken for the start of another.
                name = reader.resolve(name) if per == "conversation" and not reader.knows(name) else name
                erasure, what = Erasure(per, name, spend=spend), described(per, name)
                scope = Scope()._replace(**{per: name})  # type: ignore[arg-type]
            else:
                scope = Scope(until_ms=parse_span(before or "", now_ms())[0])
                erasure = Erasure("total", "", scope.until_ms, spend)
                what = f"everything before {local(scope.until_ms):%Y-%m-%d %H:%M}"
            calls = output.count(reader.totals(scope).calls, "call")
        if not yes and sys.stdin.isatty():
            with_spend = ", and all its spend," if spend else ""
            click.confirm(f"Erase {what} ({calls}){with_spend} for good?", abort=True)
        try:
            gone = forget(store, settings.data_dir, erasure)
        except OSError as fault:
            raise UserError(
                f"Cannot delete {fault.filename}: {fault.strerror}; run this as its owner."
            ) from None
    wait_for_journal(settings)
    rows, checkpoints = output.count(gone.calls, "ledger row"), output.count(gone.checkpoints, "checkpoint")
    if subject and subject[0] != "conversation" and not (gone.calls or gone.checkpoints):
        click.echo(f"No row has {what}; `pleat report --by {subject[0]}` lists the names.")
        return
    click.echo(f"Forgot {what}: {rows} and {checkpoints}.")
    if not spend:
        click.echo("Its spend still counts in reports and budgets; --spend removes that too.")
    if not gone.scrubbed and settings.database:
        click.echo("PostgreSQL's files keep deleted text until their space is reused; so do its backups.")
    elif not gone.scrubbed:
        click.echo("The database is busy, so its write-ahead log keeps the text until Pleat next stops.")
