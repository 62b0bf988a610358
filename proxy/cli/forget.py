"""`pleat forget`"""

import sys

import click

from proxy.cli import output
from proxy.cli.options import STORE, with_settings
from proxy.errors import UserError
from proxy.reports.periods import local, now_ms, parse_span
from proxy.retention import forget_before, forget_conversation, wait_for_journal
from proxy.settings import Settings
from proxy.spend.ledger import open_ledger
from proxy.store import Scope


@click.command("forget")
@with_settings(*STORE)
@click.argument("conversation", required=False)
@click.option(
    "--before", "--older-than", metavar="WHEN", help="All that is older, such as 30d or 2025-06-16."
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask first. Only a terminal is asked.")
def command(settings: Settings, conversation: str | None, before: str | None, yes: bool) -> None:
    """Delete a conversation, or everything older than a date.

    Its ledger rows go too, so they no longer count in reports or against budgets.
    """
    if (conversation is None) == (before is None):
        raise UserError("Say what to forget: either a conversation, or --before with a date.")
    with open_ledger(settings) as store:
        with store.read() as reader:
            if conversation is not None:
                scope = Scope(conversation=reader.resolve(conversation))
                what = f"the conversation {scope.conversation!r}"
            else:
                scope = Scope(until_ms=parse_span(before or "", now_ms())[0])
                what = f"everything before {local(scope.until_ms):%Y-%m-%d %H:%M}"
            calls = reader.totals(scope).calls
        if not yes and sys.stdin.isatty():
            click.confirm(f"Delete {what} ({output.count(calls, 'call')}) for good?", abort=True)
        wait_for_journal(settings)
        try:
            if scope.conversation is not None:
                gone = forget_conversation(store, settings.data_dir, scope.conversation)
            else:
                gone = forget_before(store, settings.data_dir, scope.until_ms)
        except OSError as fault:
            raise UserError(
                f"Cannot delete {fault.filename}: {fault.strerror}; run this as its owner."
            ) from None
    rows, checkpoints = output.count(gone.calls, "ledger row"), output.count(gone.checkpoints, "checkpoint")
    click.echo(f"Forgot {what}: {rows} and {checkpoints}.")
    if not gone.scrubbed and settings.database:
        click.echo("PostgreSQL's files keep deleted text until their space is reused; so do its backups.")
    elif not gone.scrubbed:
        click.echo("The database is busy, so its write-ahead log keeps the text until Pleat next stops.")
