"""`pleat replay`"""

import asyncio
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from proxy.cli import output
from proxy.cli.options import with_settings
from proxy.jsonio import JsonObject
from proxy.settings import Settings, Threshold, load_settings

_HEADINGS = (">Calls", ">Compactions", ">Without Pleat", ">With Pleat", ">Saved", ">Names", ">Lines")


def _thresholds(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> list[Threshold]:
    from proxy.trial.thresholds import parse_thresholds

    return parse_thresholds(given)


@click.command("replay")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@with_settings("data_dir", "context_window", "keep_turns", "summarizer")
@click.option(
    "--threshold",
    "thresholds",
    multiple=True,
    callback=_thresholds,
    metavar="auto|TOKENS|PERCENT%",
    help="Where compaction must happen. Give several to compare them.",
)
@click.option("--model", default="", metavar="MODEL", help="Price the logs as this model, not their own.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every compaction.")
def command(
    settings: Settings, files: Sequence[Path], thresholds: list[Threshold], model: str, as_json: bool
) -> None:
    """Show what Pleat would have done with your own logs. Offline, against a simulated provider."""
    from proxy.trial.replay import gather_logs, replay

    logs = gather_logs(files)
    with trial_progress(sum(len(log.replies) for log in logs) * (1 + max(1, len(thresholds)))) as advance:
        document = asyncio.run(replay(logs, settings, thresholds, model.strip(), advance))
    if as_json:
        output.print_json(document)
    else:
        _show(document)
    if any(result["totals"]["failed_calls"] for result in document["results"]):
        sys.exit(1)


@contextmanager
def trial_progress(calls: int) -> Iterator[Callable[[], None]]:
    """A progress bar on a terminal. Of the proxy's own log, only errors are shown."""
    from proxy.logs import log_errors_only

    log_errors_only(load_settings(environ={}))
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Replaying", total=calls)
        yield lambda: progress.advance(task)


def bills_table(result: JsonObject) -> Table:
    rows = [[row["log"], row["model"], *_figures(row)] for row in result["logs"]]
    total = [["All", "", *_figures(result["totals"])]] if len(rows) > 1 else []
    return output.table(["Log", "Model", *_HEADINGS], rows + total)


def compactions_table(logs: Sequence[JsonObject]) -> Table:
    fields = ("turn", "tokens_before", "tokens_after", "method", "reason")
    rows = [[log["log"], *map(made.get, fields)] for log in logs for made in log["checkpoints"]]
    return output.table(["Log", ">Turn", ">Tokens", ">After", "Method", "Why"], rows)


def _figures(row: JsonObject) -> list[object]:
    saved = None if row["bill_ratio"] is None else 1 - row["bill_ratio"]
    bills = map(output.dollars, (row["direct_usd"], row["pleat_usd"]))
    in_view = (
        "-" if share is None else f"{share:.1%}" for share in (row["names_in_view"], row["lines_in_view"])
    )
    return [row["calls"], row["compactions"], *bills, output.percent(saved), *in_view]


def _show(document: JsonObject) -> None:
    console, results = output.console(), document["results"]
    if len(results) == 1 and len(results[0]["logs"]) == 1 and results[0]["totals"]["compactions"]:
        console.print(compactions_table(results[0]["logs"]), "")
    if len(results) == 1:
        console.print(bills_table(results[0]))
    else:
        rows = [[result["threshold"], *_figures(result["totals"])] for result in results]
        console.print(output.table(["Threshold", *_HEADINGS], rows))
    estimated = " Tokens are estimated, since the vocabulary is not here." * (
        document["tokenizer"] == "estimate"
    )
    console.print(
        f"\nThe provider is simulated, and the bill with Pleat includes summaries.{estimated}\n"
        "Names, Lines: of those that the model took from its history, the share still in view.\n"
        "That shows what it could see, not whether it would have solved the task."
    )
    failures = [
        f"{row['log']}: {output.count(row['failed_calls'], 'call')} failed at threshold "
        f"{result['threshold']}, the first with: {row['first_error']}"
        for result in results
        for row in result["logs"]
        if row["failed_calls"]
    ]
    for note in [*document["notes"], *failures]:
        console.print(output.one_line(note))
