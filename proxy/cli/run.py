"""`pleat run`"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

import click

from proxy.cli import output
from proxy.cli.options import COMPACTION, STORE, UPSTREAM, with_settings
from proxy.errors import UserError
from proxy.launch.run import RunResult, run, run_totals
from proxy.settings import Settings
from proxy.spend.unpriced import no_price_notice


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False},
)
@with_settings(*STORE, *UPSTREAM, *COMPACTION)
@click.option("--tag", metavar="NAME", help="The tag of the run's calls. Default: a new one for each run.")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(settings: Settings, tag: str | None, words: Sequence[str]) -> None:
    """Run an agent behind a proxy of its own, and print what the run cost.

    A base URL that is already in the environment, or in the agent's settings, becomes the upstream.
    The exit status is the agent's.
    """
    flags = click.get_current_context().params
    finished = run(words, settings, [name for name in UPSTREAM if flags[name]], tag)
    with suppress(OSError):  # the terminal may be gone
        for line in _closing_lines(finished, settings):
            click.echo(f"pleat: {output.one_line(line)}", err=True)
    sys.exit(finished.status)


def _closing_lines(finished: RunResult, settings: Settings) -> Iterator[str]:
    if finished.start_failure:
        yield finished.start_failure
        return
    for origin in finished.other_pleats:
        yield f"A base URL already led to the Pleat at {origin}; its settings and ledger apply there."
    try:
        totals = run_totals(settings, finished)
    except UserError as fault:
        yield str(fault)
        return
    if totals["calls"]:
        failed = f" ({totals['errors']:,} failed)" if totals["errors"] else ""
        saved = f"net savings {output.dollars(totals['saved_usd'])}"
        if settings.shadow:
            saved = f"compaction would have saved {output.dollars(totals['shadow_saved_usd'])}"
        yield f"{output.count(totals['calls'], 'call')}{failed}, cost {output.cost(totals)}, {saved}."
        if note := output.subscription_note(totals):
            yield f"* {note}."
        for model, stand_in in totals["unpriced_models"].items():
            yield no_price_notice(model, stand_in)
        yield from totals["notices"]
        yield f"The ledger has them under the tag {finished.tag}; the log is {finished.log_path}."
    elif not finished.other_pleats:
        yield f"No call came through. {finished.hint}"
