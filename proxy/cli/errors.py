"""`pleat errors`"""

import click

from proxy.cli import output
from proxy.cli.filters import Filters, with_filters
from proxy.cli.options import STORE, json_flag, with_settings
from proxy.ledger.write_queue import open_ledger
from proxy.reports.failures import failed_calls
from proxy.reports.figures import LedgerRow
from proxy.settings import Settings
from proxy.store import ALL


@click.command("errors")
@with_settings(*STORE)
@with_filters
@click.option("--own", is_flag=True, help="Also Pleat's own calls, and attempts that it sent again.")
@click.option("--refused", is_flag=True, help="Also the calls that a budget or a stop held back.")
@click.option(
    "--limit", type=click.IntRange(0, ALL), default=20, metavar="N", help="Default: 20. 0 lists them all."
)
@json_flag
def command(
    settings: Settings,
    filters: Filters,
    own: bool,
    refused: bool,
    limit: int,
    as_json: bool,
) -> None:
    """List the calls that failed, latest first."""
    limit = limit or ALL
    with open_ledger(settings) as store, store.read() as reader:
        found = failed_calls(reader, filters.scope(reader), limit + 1, own=own, refused=refused)
    output.warn_if_missing(store)
    if as_json:
        return output.print_json({"items": found[:limit], "truncated": len(found) > limit})
    console = output.console()
    for failed in found[:limit]:
        console.print(output.one_line(_heading(failed.row)), style="bold")
        if message := failed.row.call.error_message:
            console.print(f"  {output.one_line(message)}")
        console.print(f"  Advice: {failed.advice}\n")
    if not found:
        console.print("No call failed.")
    elif len(found) > limit:
        console.print("For the rest: --limit 0", style="dim")
    return None


def _heading(row: LedgerRow) -> str:
    call = row.call
    parts = [
        row.time[:19].replace("T", " "),
        f"{call.error_class or call.outcome} {call.status or ''}".strip(),
        f"caller {call.caller}" if call.outcome == "refused" else f"upstream {call.upstream}",
        call.request_model,
        call.conversation and f"conversation {call.conversation}",
        "" if call.purpose == "client" else f"{call.purpose} call",
    ]
    return ", ".join(filter(None, parts))
