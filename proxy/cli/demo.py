"""`pleat demo`"""

import sys
from contextlib import AsyncExitStack

import click

from proxy.cli import output
from proxy.cli.replay import NET_SAVING_NOTE, bills_table, compactions_table, progress_bar
from proxy.jsonio import JsonObject


@click.command("demo")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The dashboard's port. Default: any.")
def command(port: int) -> None:
    """Watch Pleat compact scripted agent runs. Needs no key and no network.

    On a terminal the dashboard then stays up until Ctrl-C.
    """
    from proxy.replay import run_cancellably

    sys.exit(run_cancellably(_demonstrate(port)))


async def _demonstrate(port: int) -> int:
    from proxy.replay import running_demo, until_stopped

    console = output.console()
    console.print(
        "Scripted coding agents call the real proxy, with its default settings.\n"
        "The provider is simulated: it has a prompt cache and list prices, and nothing is spent.\n"
    )
    async with AsyncExitStack() as stack:
        with progress_bar() as progress:
            demo = await stack.enter_async_context(running_demo(port, progress))
        _show(demo)
        if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
            console.print(
                f"\nThe dashboard is at {demo['dashboard_url']} until you press Ctrl-C.", style="bold"
            )
            await until_stopped()
    return 1 if demo["totals"]["failed_calls"] else 0


def _show(result: JsonObject) -> None:
    console, totals = output.console(), result["totals"]
    console.print(compactions_table(result["logs"]), "", bills_table(result), "")
    if totals["failed_calls"]:
        console.print(f"{output.count(totals['failed_calls'], 'call')} failed: {totals['first_error']}")
    for row in result["logs"]:
        if row["summary_calls"] and not row["compactions"]:
            console.print(f"{row['log']} ended before it needed the summary that Pleat had bought for it.")
    console.print(
        f"Largest prompt: {totals['direct_largest_prompt_tokens']:,} tokens without Pleat, "
        f"{totals['pleat_largest_prompt_tokens']:,} with it.\n"
        f"The provider billed ${totals['pleat_usd']:.6f}, summaries included. "
        f"Pleat's ledger says ${result['ledger_usd']:.6f}.\n"
        f"{NET_SAVING_NOTE}\n"
        "These runs are made up. For figures on your own logs: pleat replay"
    )
