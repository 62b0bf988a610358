"""`pleat replay`"""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn
from rich.table import Table

from proxy.cli import output
from proxy.cli.options import with_settings
from proxy.cli.replay_sessions import problems, show_sessions
from proxy.errors import UserError
from proxy.jsonio import JsonObject
from proxy.reports.periods import now_ms, parse_period
from proxy.settings import Settings, Threshold, load_settings
from proxy.settings.values import parse_threshold

_TIME_LIMIT_SECONDS = 50
# The comma in 40k,64k parts two values. The one in 64,000 does not.
_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d{3}(?![\dkKmM%]))")
_HEADINGS = (">Calls", ">Compactions", ">Without Pleat", ">With Pleat", ">Saved", ">Names", ">Lines")


def _thresholds(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> list[Threshold]:
    thresholds = []
    for text in filter(str.strip, (piece for value in given for piece in _SEPARATOR.split(value))):
        try:
            thresholds.append(parse_threshold(text))
        except ValueError as fault:
            raise UserError(f"--threshold: {text!r} will not do; {fault}.") from None
    return list(dict.fromkeys(thresholds))


@click.command("replay")
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.Path(path_type=Path))
@with_settings("data_dir", "context_window", "keep_turns", "summarizer")
@click.option("--since", metavar="WHEN", help="Such as 30d or 2025-06-16. Without FILE, the default is 7d.")
@click.option("--until", metavar="WHEN", help="A day that is named here is included.")
@click.option(
    "--agent", "agents", multiple=True, metavar="NAME", help="Only this one, such as claude or codex."
)
@click.option(
    "--threshold",
    "thresholds",
    multiple=True,
    callback=_thresholds,
    metavar="auto|TOKENS|PERCENT%",
    help="Where compaction must happen. Give several to compare them.",
)
@click.option("--model", default="", metavar="MODEL", help="Price the logs as this model, not their own.")
@click.option(
    "--time-limit",
    type=click.IntRange(0, 10**6),
    default=_TIME_LIMIT_SECONDS,
    metavar="SECONDS",
    help=f"Sample agents' logs if they need longer. Default: {_TIME_LIMIT_SECONDS}. 0 replays them all.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every compaction.")
def command(
    settings: Settings,
    files: Sequence[Path],
    since: str | None,
    until: str | None,
    agents: Sequence[str],
    thresholds: list[Threshold],
    model: str,
    time_limit: int,
    as_json: bool,
) -> None:
    """Show what Pleat would have saved on your own sessions. Offline, and nothing is changed.

    Without FILE, it finds the last week's logs of your coding agents.
    """
    from proxy.replay import Replay, ReplayOptions, run_cancellably

    options = ReplayOptions(
        home=Path.home(),
        environ=os.environ,
        paths=files,
        agents=agents,
        period=parse_period(since or (None if files or until else "7d"), until, now_ms()),
        thresholds=thresholds,
        model=model.strip(),
        time_limit_seconds=time_limit or math.inf,
    )
    with progress_bar() as progress:
        document = run_cancellably(Replay(options, settings, progress).play())
    if as_json:
        output.print_json(document)
    else:
        _show(document, options.home)
    if any(result["totals"]["failed_calls"] for result in document["results"]):
        sys.exit(1)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """A progress bar on a terminal, which is told what is being done and the share that is done.

    Of the proxy's own log, only errors are shown.
    """
    from proxy.logs import log_errors_only

    log_errors_only(load_settings(environ={}))
    columns = (SpinnerColumn(), "{task.description}", BarColumn(30), TaskProgressColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Starting", total=1)
        yield lambda doing, done: bar.update(task, description=doing, completed=min(done, 0.99))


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


def _show(document: JsonObject, home: Path) -> None:
    has_saved = document["found"]["saved_conversations"]
    if has_saved:
        _show_each_log(document)
    if document["agents"] or not has_saved:
        return show_sessions(document, home)
    for note in problems(document, home):
        output.console().print(output.one_line(note))
    return None


def _show_each_log(document: JsonObject) -> None:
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
