"""`pleat analyze`"""

import asyncio
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from proxy.analysis.findings import finding_lines, verdict
from proxy.analysis.runner import Analysis, AnalyzeOptions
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


@click.command("analyze")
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
    order = AnalyzeOptions(conversations or ["last"], all_runs, not no_model, model, out, parallel)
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
    """Print a line for each step. Rich would take seconds to lay out a long run's table."""
    headings = ["Turn", "Tool", "Step", "Outcome", "Cost", *(["Score"] if run["call_scores"] else [])]
    rows = [[output.one_line(str(cell)) for cell in row[: len(headings)]] for row in _step_rows(run)]
    widths = [max(map(cell_len, column)) for column in zip(headings, *rows, strict=True)]
    widths[1] = min(widths[1], console.width // 5)
    room = max(_LEAST_TEXT_COLUMNS, (console.width - widths[1] - _FIGURES_COLUMNS) // 2)
    widths[2:4] = min(widths[2], room), min(widths[3], room)

    def line(row: list[str]) -> str:
        turn, tool, step, outcome, *figures = row
        texts = map(_fitted, (tool, step, outcome), widths[1:4])
        return "  ".join([turn.rjust(widths[0]), *texts, *map(str.rjust, figures, widths[4:])]).rstrip()

    console.print(line(headings), style="bold", soft_wrap=True)
    console.print(("-" if console.options.ascii_only else "─") * len(line(headings)), soft_wrap=True)
    console.file.writelines(f"{line(row)}\n" for row in rows)


def _fitted(text: str, columns: int) -> str:
    return (
        set_cell_size(text, columns) if cell_len(text) <= columns else set_cell_size(text, columns - 1) + "…"
    )


def _step_rows(run: JsonObject) -> Iterator[list[object]]:
    """The table's rows for a run's steps.

    A call is paid for as a whole, so a turn's cost stands on its first row.
    """
    for turn in run["trajectory"]:
        rows = []
        for step in turn["steps"]:
            outcome = f"FAILED: {step['outcome']}" if step["failed"] else step["outcome"]
            rows.append([step["tool"], short_paths(step["argument"]), outcome])
        rows += [["(cancelled)", "", ""]] * turn["cancelled_steps"]
        rows = rows or [["(reply)", turn["said"], ""]]
        if turn["user_said"]:
            rows.append(["(user)", turn["user_said"], ""])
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
