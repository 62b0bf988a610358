"""`pleat analyze`"""

import asyncio
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from proxy.analysis.findings import finding_lines, verdict
from proxy.analysis.runner import Analysis, Options
from proxy.cli import output
from proxy.cli.options import STORE, UPSTREAM, json_flag, with_settings
from proxy.errors import UserError
from proxy.jsonio import JsonObject
from proxy.logs import log_errors_only
from proxy.settings import Settings
from proxy.spend.ledger import open_ledger
from proxy.text.lines import short_paths
from proxy.textfile import printable

_FIGURES_COLUMNS = 26
_LEAST_TEXT_COLUMNS = 16
_MOST_LINES = 20


@click.command("analyze", short_help="Explain and compare runs, from their transcripts.")
@with_settings(*STORE, *UPSTREAM)
@click.argument("conversations", nargs=-1, metavar="CONVERSATION...")
@click.option("--all-runs", is_flag=True, help="Also take every other run of the same tasks.")
@click.option("--no-model", is_flag=True, help="Leave out the model's account. Nothing is sent or spent.")
@click.option("--model", metavar="MODEL", help="The model that writes the account. Default: the run's own.")
@click.option("--parallel", type=click.IntRange(1), default=4, metavar="N", help="Runs at once. Default: 4.")
@click.option(
    "--out",
    "-o",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Keep each run's trajectory, analysis and metadata as files.",
)
@json_flag
def command(
    settings: Settings,
    conversations: tuple[str, ...],
    all_runs: bool,
    no_model: bool,
    model: str | None,
    parallel: int,
    out: Path | None,
    as_json: bool,
) -> None:
    """Explain runs from their transcripts, and compare runs of one task.

    For each run: every step with its outcome and cost, tool errors, loops, skills read or changed, and a
    model's account of the goal, the turning points and the result.

    The account is a paid call, recorded under the tag pleat-analyze. Give this command the proxy's --config
    or --upstream. The key comes from the upstream's key variable, else from OPENAI_API_KEY or
    ANTHROPIC_API_KEY.

    CONVERSATION is a name, the start of one, or last. The exit status is 1 if any of them failed.
    """
    if no_model and model:
        raise UserError("--model and --no-model contradict each other; leave one out.")
    order = Options(conversations or ["last"], all_runs, not no_model, model, out, parallel)
    columns = ("Analyzing", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with open_ledger(settings) as store, bar:
        log_errors_only(settings)
        task = bar.add_task("", total=None)
        analysis = Analysis(settings, store, order, lambda n, of: bar.update(task, completed=n, total=of))
        result = asyncio.run(analysis.run(os.environ))
    if as_json:
        output.print_json(result)
    else:
        _print(output.console(), result, out)
    for failure in result["failures"]:
        click.echo(output.one_line(f"Error: {failure['conversation']}: {failure['error']}"), err=True)
    sys.exit(1 if result["failures"] else 0)


def _print(console: Console, result: JsonObject, out: Path | None) -> None:
    traced = [run for run in result["runs"] if "trajectory" in run]
    for run in traced:
        _print_run(console, run, with_steps=out is None)
    runs = {run["conversation"]: run for run in result["runs"]}
    for group in result["tasks"]:
        if len(group["conversations"]) > 1:
            _print_group(console, group, [runs[name] for name in group["conversations"]])
        if left_out := group["runs_left_out"]:
            hint = f"Task {group['task']} has {output.count(left_out, 'more run')}; --all-runs compares them."
            console.print(hint, style="dim")
    if (spend := result["model_calls"])["calls"]:
        console.print(f"This analysis cost {output.cost(spend)}, in {output.count(spend['calls'], 'call')}.")
    if out and traced:
        console.print(output.one_line(f"The trajectories, analyses and metadata are in {out}."))


def _print_run(console: Console, run: JsonObject, *, with_steps: bool) -> None:
    facts = [run["model"], run["tag"] and f"tag {run['tag']}", output.count(len(run["trajectory"]), "turn")]
    facts += [output.cost(run["totals"]), verdict(run)]
    console.print(output.one_line(run["conversation"]), style="bold")
    console.print(output.one_line(", ".join(filter(None, facts))), style="dim")
    if with_steps:
        _print_steps(console, run)
    for heading, lines in finding_lines(run).items():
        console.print(f"\n{heading}: {len(lines) or 'none'}", style="bold", end="\n" if lines else "")
        for line in lines[:_MOST_LINES]:
            console.print(f"  {output.one_line(line)}")
        if lines[_MOST_LINES:]:
            console.print(f"  and {len(lines) - _MOST_LINES} more; --json and --out have all", style="dim")
    if run["account"]:
        console.print(printable(f"\nAccount by {run['account_model']}"), style="bold")
        console.print(printable(run["account"]))
    console.print("\n")


def _print_steps(console: Console, run: JsonObject) -> None:
    """A line for each step, so that a long run can be scanned."""
    headings = [">Turn", "Tool", "Step", "Outcome", ">Cost"] + [">Score"] * bool(run["call_scores"])
    rows = [row[: len(headings)] for row in _step_rows(run)]
    table = output.table(headings, rows)
    tool, step, outcome = table.columns[1:4]
    tool.max_width = min(console.width // 5, max((len(str(row[1])) for row in rows), default=1))
    room = console.width - tool.max_width - _FIGURES_COLUMNS
    step.max_width = outcome.max_width = max(_LEAST_TEXT_COLUMNS, room // 2)
    for column in (tool, step, outcome):
        column.no_wrap, column.overflow = True, "ellipsis"
    console.print(table)


def _step_rows(run: JsonObject) -> Iterator[list[object]]:
    """The table's rows for a run's steps.

    A call is paid for as a whole, so a turn's cost stands on its first row.
    """
    for turn in run["trajectory"]:
        rows = [
            [step["tool"], short_paths(step["argument"]), "FAILED: " * step["failed"] + step["outcome"]]
            for step in turn["steps"]
        ]
        rows += [["(cancelled)", "", ""]] * turn["cancelled_steps"]
        rows = rows or [["(reply)", turn["said"], ""]]
        rows += [["(user)", turn["user_said"], ""]] * bool(turn["user_said"])
        yield [turn["turn"], *rows[0], output.cost(turn) if turn["calls"] else "-", _score(turn["score"], "")]
        yield from (["", *row, "", ""] for row in rows[1:])
    for name, what in (("summaries", "Summaries"), ("other_calls", "Side branches, resends")):
        if run[name]["calls"]:
            yield ["", "", what, output.count(run[name]["calls"], "call"), output.cost(run[name]), ""]


def _print_group(console: Console, group: JsonObject, runs: list[JsonObject]) -> None:
    rows = (
        [
            *(run[name] for name in ("conversation", "model", "tag")),
            run["totals"]["calls"],
            *(len(run[name]) if name in run else "-" for name in ("tool_errors", "loops")),
            _score(run["score"], "-"),
            {None: "-", True: "yes", False: "no"}[run["success"]],
            output.cost(run["totals"]),
        ]
        for run in runs
    )
    headings = [
        "Conversation",
        "Model",
        "Tag",
        ">Calls",
        ">Tool errors",
        ">Loops",
        ">Score",
        "Success",
        ">Cost",
    ]
    console.print(f"Task {group['task']}, {len(runs)} runs", style="bold")
    console.print(output.table(headings, rows))
    if group["scored_runs"]:
        spread = "deviation {score_deviation:.3g}, from {min_score:g} to {max_score:g}".format(**group)
        console.print(f"Mean score {group['mean_score']:.4g} over {group['scored_runs']} ({spread})")
    if group["judged_runs"]:
        console.print(f"Successes {group['successes']} of {group['judged_runs']}")
    mean = output.cost(group | {"cost_usd": group["mean_cost_usd"]})
    console.print(f"Cost {output.cost(group)}, {mean} a run\n")


def _score(score: float | None, missing: str) -> str:
    return missing if score is None else f"{score:g}"
