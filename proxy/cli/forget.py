"""`pleat forget`"""

import sys

import click

from proxy.cli import output
from proxy.cli.options import STORE, with_settings
from proxy.errors import UserError
from proxy.ledger.retention import forget, wait_for_journal
from proxy.ledger.write_queue import open_ledger
from proxy.reports.periods import local, now_ms, parse_span
from proxy.settings import Settings
from proxy.store import Erasure, Scope


@click.command("forget")
@with_settings(*STORE)
@click.argument("conversation", required=False)
@click.option(
    "--before", "--older-than", metavar="WHEN", help="All that is older, such as 30d or 2025-06-16."
)
@click.option("--spend", is_flag=True, help="Take its spend out of reports and budgets too.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first. Only a terminal is asked.")
def command(settings: Settings, conversation: str | None, before: str | None, spend: bool, yes: bool) -> None:
    """Erase a conversation, or everything older than a date.

    Its text and names go. Its spend still counts in reports and against budgets, unless --spend is given.
    """
    if (conversation is None) == (before is None):
        raise UserError("Say what to forget: either a conversation, or --before with a date.")
    with open_ledger(settings) as store:
        with store.read() as reader:
            if conversation is not None:
                # A name that is erased already must not be taken for the start of another.
                name = conversation if reader.knows(conversation) else reader.resolve(conversation)
                erasure, what = Erasure("conversation", name, spend=spend), f"the conversation {name!r}"
                scope = Scope(conversation=name)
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
    click.echo(f"Forgot {what}: {rows} and {checkpoints}.")
    if not spend:
        click.echo("Its spend still counts in reports and budgets; --spend removes that too.")
    if not gone.scrubbed and settings.database:
        click.echo("PostgreSQL's files keep deleted text until their space is reused; so do its backups.")
    elif not gone.scrubbed:
        click.echo("The database is busy, so its write-ahead log keeps the text until Pleat next stops.")
