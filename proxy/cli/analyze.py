"""`pleat analyze`: what finished runs did and cost, step by step, and the runs of one task side by side."""

import asyncio
import contextlib
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import click
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from proxy.cli import output
from proxy.cli.analyze_account import RunReviewer, reviewing
from proxy.cli.options import STORE, UPSTREAM, json_flag, with_settings
from proxy.errors import UserError
from proxy.faults import contained
from proxy.history.facts import StepFact, facts_of_actions
from proxy.history.findings import Loop, find_loops, find_skills
from proxy.history.turn import Turn
from proxy.jsonio import JsonObject
from proxy.ledger.money import marked_cost, usd
from proxy.ledger.transcripts import Recorded, file_stem, load_recorded
from proxy.ledger.write_queue import open_ledger
from proxy.logs import log_errors_only
from proxy.reports.figures import fields_of, to_json
from proxy.settings import Settings
from proxy.store import Reader, Scope, Store, StoreUnavailable
from proxy.store.records import CallRecord
from proxy.text import (
    markdown_block,
    markdown_bullets,
    markdown_code,
    markdown_document,
    one_line,
    short_paths,
)
from proxy.textfile import printable, write_output

_SAID_CHARS = 400
_COST_FIELDS = ("cost_usd", "estimated_calls", "unpriced_calls", "subscription_calls")
_MOST_FOR_MODEL = 10
Quote = Callable[[str], str]
"""Sets the conversation's own text apart."""
OnProgress = Callable[[int, int], None]
"""Hears how many runs are finished, and of how many."""
_FIGURES_COLUMNS = 26
_LEAST_TEXT_COLUMNS = 16
_MOST_LINES = 20


def _trajectory_of(
    recorded: Recorded, calls: Sequence[CallRecord], call_scores: Mapping[str, float]
) -> JsonObject:
    """`calls` are all the conversation's ledger rows. Each is counted once: in a turn, or beside them."""
    actions = [action for turn in recorded.turns for action in turn.actions]
    facts = facts_of_actions(actions)
    steps_of: dict[int, list[StepFact]] = {}
    for step in facts.steps:
        steps_of.setdefault(step.turn, []).append(step)
    calls_of: dict[int, list[CallRecord]] = {}
    for call in calls:
        turn = recorded.call_turns.get(call.id, 0)
        calls_of.setdefault(turn if turn < len(recorded.turns) else 0, []).append(call)
    beside = calls_of.get(0, [])
    return {
        "trajectory": [
            _turn(turn, steps_of.get(turn.number, []), calls_of.get(turn.number, []), call_scores)
            for turn in recorded.turns[1:]
        ],
        "summaries": _spend_of([call for call in beside if call.purpose == "summary"]),
        "other_calls": _spend_of([call for call in beside if call.purpose != "summary"]),
        "tools": _tools(facts.steps),
        "tool_errors": [asdict(step) for step in facts.steps if step.failed],
        "loops": [_loop(loop, facts.steps, calls_of) for loop in find_loops(actions)],
        "skills": [asdict(use) for use in find_skills(actions)],
        "files_changed": facts.files_changed,
    }


def _spend_of(calls: Sequence[CallRecord]) -> JsonObject:
    """Under the names that reports use."""
    return {
        "calls": len(calls),
        "input_tokens": sum(c.input_tokens for c in calls),
        "cached_tokens": sum(call.cache_read_tokens for call in calls),
        "output_tokens": sum(call.output_tokens for call in calls),
        "cost_usd": usd(sum(call.cost_nanos or 0 for call in calls)),
        "estimated_calls": sum(call.usage_source == "estimated" for call in calls),
        "subscription_calls": sum(bool(call.subscription) for call in calls),
        "unpriced_calls": sum(call.is_unpriced for call in calls),
    }


def _turn(
    turn: Turn, steps: Sequence[StepFact], calls: Sequence[CallRecord], call_scores: Mapping[str, float]
) -> JsonObject:
    return {
        "turn": turn.number,
        "said": one_line(turn.prose, _SAID_CHARS),
        "steps": [{k: v for k, v in asdict(step).items() if k != "turn"} for step in steps],
        "cancelled_steps": len(turn.all_steps) - len(turn.steps),
        "user_said": one_line(turn.user_text, _SAID_CHARS),
        "call_ids": [call.id for call in calls],
        "score": next((call_scores[call.id] for call in reversed(calls) if call.id in call_scores), None),
    } | _spend_of(calls)


def _tools(steps: Sequence[StepFact]) -> list[JsonObject]:
    tools: dict[str, JsonObject] = {}
    for step in steps:
        tally = tools.setdefault(step.tool, {"tool": step.tool, "steps": 0, "failed": 0})
        tally["steps"] += 1
        if step.failed:
            tally["failed"] += 1
    return sorted(tools.values(), key=lambda tally: -tally["steps"])


def _loop(loop: Loop, steps: Sequence[StepFact], calls_of: Mapping[int, list[CallRecord]]) -> JsonObject:
    first, last = steps[loop.steps[0]].turn, steps[loop.last_step].turn
    return {
        "kind": loop.kind,
        "first_turn": first,
        "last_turn": last,
        "times": loop.times,
        "steps": [f"{steps[at].tool} {steps[at].argument}".strip() for at in loop.steps],
    } | _spend_of([call for turn in range(first, last + 1) for call in calls_of.get(turn, [])])


def _metadata_of(reader: Reader, name: str) -> JsonObject:
    """It needs no transcript."""
    conversation = reader.conversation(name)
    assert conversation  # its name came from the same reader
    scores = reader.scores(name)
    whole = next((score for score in scores if not score.call_id), None)
    return fields_of(conversation) | {
        "score": whole.score if whole else None,
        "success": whole.success if whole else None,
        "call_scores": {s.call_id: s.score for s in scores if s.call_id and s.score is not None},
        "totals": fields_of(reader.totals(Scope(conversation=name))),
    }


def _group_by_task(reader: Reader, runs: Sequence[JsonObject]) -> list[JsonObject]:
    """Given the runs' metadata. A group can be of one run."""
    by_task: dict[str, list[JsonObject]] = {}
    for run in runs:
        if run["task"]:
            by_task.setdefault(run["task"], []).append(run)
    return [
        {"task": task, "runs_left_out": max(0, len(reader.runs_of(task)) - len(alike))} | _compared(alike)
        for task, alike in by_task.items()
    ]


def _compared(runs: Sequence[JsonObject]) -> JsonObject:
    """A run without a score or a success flag is left out of that figure; it does not count as 0."""
    scores = [run["score"] for run in runs if run["score"] is not None]
    flags = [run["success"] for run in runs if run["success"] is not None]
    spend = {name: sum(run["totals"][name] for run in runs) for name in _COST_FIELDS}
    return {
        "conversations": [run["conversation"] for run in runs],
        "scored_runs": len(scores),
        "mean_score": statistics.mean(scores) if scores else None,
        "score_deviation": statistics.pstdev(scores) if scores else None,
        "min_score": min(scores, default=None),
        "max_score": max(scores, default=None),
        "judged_runs": len(flags),
        "successes": sum(flags),
        **spend,
        "mean_cost_usd": round(spend["cost_usd"] / len(runs), 9),
    }


def _finding_lines(run: JsonObject, quote: Quote = str) -> dict[str, list[str]]:
    return {
        "Tool errors": [
            f"Turn {step['turn']}: {quote(step['tool'] + ' ' + step['argument'])}: {quote(step['outcome'])}"
            for step in run["tool_errors"]
        ],
        "Loops": [_loop_line(loop, quote) for loop in run["loops"]],
        "Skills": [
            f"Turn {use['turn']}: {use['use']} {quote(use['skill'])}"
            + (f" ({quote(use['path'])})" if use["path"] else "")
            for use in run["skills"]
        ],
        "Files changed": [quote(path) for path in run["files_changed"]],
    }


def _verdict(run: JsonObject) -> str:
    """What the evaluation harness said, if anything."""
    said = [] if run["score"] is None else [f"score {run['score']:g}"]
    return ", ".join(said + {None: [], True: ["succeeded"], False: ["failed"]}[run["success"]])


def _findings_for_model(run: JsonObject) -> str:
    lines = [f"It has {len(run['trajectory'])} turns. An evaluation says: {_verdict(run) or 'nothing'}."]
    for heading, found in _finding_lines(run).items():
        lines += [f"{heading} ({len(found)}):", *found[-_MOST_FOR_MODEL:]] if found else []
    return "\n".join(lines)


def _as_markdown(run: JsonObject) -> str:
    sections = {}
    if run["account"]:
        sections[f"Account by {markdown_code(run['account_model'])}"] = markdown_block(run["account"])
    sections |= {name: markdown_bullets(found) for name, found in _finding_lines(run, markdown_code).items()}
    facts = [f"Model {markdown_code(run['model'])}", f"{len(run['trajectory'])} turns", _verdict(run)]
    lead = ", ".join(filter(None, facts)) + "."
    return markdown_document(f"Analysis: {markdown_code(run['conversation'])}", lead, sections)


def _loop_line(loop: JsonObject, quote: Quote) -> str:
    steps = ", then ".join(map(quote, loop["steps"]))
    how = "ran {} times in a row to the same effect" if loop["kind"] == "cycle" else "failed alike {} times"
    return f"Turns {loop['first_turn']} to {loop['last_turn']}: {steps} {how.format(loop['times'])}"


@dataclass(frozen=True, slots=True)
class AnalyzeOptions:
    """What the user asked `pleat analyze` for."""

    typed_names: Sequence[str]
    all_runs: bool
    asks_model: bool
    model: str | None
    """None for each run's own."""
    out: Path | None
    parallel: int


class Analysis:
    def __init__(
        self, settings: Settings, store: Store, options: AnalyzeOptions, on_progress: OnProgress
    ) -> None:
        self._settings, self._store, self._options, self._on_progress = settings, store, options, on_progress
        self._failures: list[JsonObject] = []
        self._slots = asyncio.Semaphore(options.parallel)
        self._finished = 0

    async def run(self, environ: Mapping[str, str]) -> JsonObject:
        """Analyze the runs. An unreadable one has only its metadata. Raises UserError if none can start."""
        with self._store.read() as reader:
            runs = [_metadata_of(reader, name) for name in self._names(reader)]
            groups = _group_by_task(reader, runs)
        if runs and self._options.out:  # before any money is spent
            _make_folder(self._options.out)
            write_output(self._options.out / "tasks.json", [to_json(groups, indent=True) + b"\n"])
        self._on_progress(0, len(runs))
        asks = self._options.asks_model and runs
        async with (
            reviewing(self._settings, self._store, environ) if asks else contextlib.nullcontext() as reviewer
        ):
            await asyncio.gather(*(self._analyze(run, reviewer, len(runs)) for run in runs))
        spend = _spend_of(reviewer.rows if reviewer else [])
        return {"runs": runs, "tasks": groups, "failures": self._failures, "model_calls": spend}

    def _names(self, reader: Reader) -> list[str]:
        names = []
        for typed in self._options.typed_names:
            try:
                names.append(reader.resolve(typed))
            except UserError as fault:
                self._fail(typed, str(fault))
        if self._options.all_runs:
            tasks = dict.fromkeys(found.task for found in map(reader.conversation, names) if found)
            names += [name for task in tasks for name in reader.runs_of(task)]
        return list(dict.fromkeys(names))

    async def _analyze(self, run: JsonObject, reviewer: RunReviewer | None, total: int) -> None:
        async with self._slots:
            if failure := await self._try_to_analyze(run, reviewer):
                self._fail(run["conversation"], failure)
        self._finished += 1
        self._on_progress(self._finished, total)

    async def _try_to_analyze(self, run: JsonObject, reviewer: RunReviewer | None) -> str:
        """Fill in a run. Returns what went wrong, or nothing."""
        metadata = dict(run)
        with contained("an analysis"):
            try:
                recorded, calls = await asyncio.to_thread(self._trace, run)
                if reviewer:
                    await self._add_account(run, reviewer, recorded, calls)
                if self._options.out:
                    _keep(run, metadata, self._options.out / file_stem(run["conversation"]))
            except UserError as fault:
                return str(fault)
            except StoreUnavailable as fault:
                return f"Cannot read the ledger: {fault}; try again when that is over."
            return ""
        return "Pleat failed to analyze this run; please report the log line above."

    def _trace(self, run: JsonObject) -> tuple[Recorded, list[CallRecord]]:
        recorded = load_recorded(self._settings, run["conversation"])
        with self._store.read() as reader:
            calls = reader.calls(Scope(conversation=run["conversation"]))
        run |= _trajectory_of(recorded, calls, run["call_scores"]) | {"account": None, "account_model": None}
        main = [call for call in calls if call.id in recorded.call_turns]
        # The conversation's latest call may have been for a title, from a smaller model.
        run["model"] = main[-1].request_model if main else run["model"]
        return recorded, main or calls

    async def _add_account(
        self, run: JsonObject, reviewer: RunReviewer, recorded: Recorded, calls: Sequence[CallRecord]
    ) -> None:
        """Add a model's account. Without one, the rest of the analysis still stands."""
        model = self._options.model or run["model"]
        try:
            run["account"] = await reviewer.account(recorded, calls[-1], model, _findings_for_model(run))
            run["account_model"] = model
        except UserError as fault:
            self._fail(run["conversation"], str(fault))

    def _fail(self, conversation: str, error: str) -> None:
        self._failures.append({"conversation": conversation, "error": error})


def _keep(run: JsonObject, metadata: JsonObject, folder: Path) -> None:
    traced = {name: value for name, value in run.items() if name not in metadata}
    metadata = {name: run[name] for name in metadata} | {"account_model": traced.pop("account_model")}
    del traced["account"]
    _make_folder(folder)
    write_output(folder / "metadata.json", [to_json(metadata, indent=True) + b"\n"])
    write_output(folder / "trajectory.json", [to_json(traced, indent=True) + b"\n"])
    write_output(folder / "analysis.md", [_as_markdown(run).encode()])


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as fault:
        reason = "it is not a folder" if isinstance(fault, FileExistsError) else fault.strerror
        raise UserError(f"Cannot write into {path}: {reason}; choose another --out.") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write into {path}: it is read-only; choose another --out.")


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
        console.print(f"This analysis cost {marked_cost(spend)}, in {output.count(spend['calls'], 'call')}.")
    if out and traced:
        console.print(output.one_line(f"The trajectories, analyses and metadata are in {out}."))


def _print_run(console: Console, run: JsonObject, *, with_steps: bool) -> None:
    facts = [run["model"], run["tag"] and f"tag {run['tag']}", output.count(len(run["trajectory"]), "turn")]
    facts += [marked_cost(run["totals"]), _verdict(run)]
    console.print(output.one_line(run["conversation"]), style="bold")
    console.print(output.one_line(", ".join(filter(None, facts))), style="dim")
    if with_steps:
        _print_steps(console, run)
    for heading, lines in _finding_lines(run).items():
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
        yield [turn["turn"], *rows[0], marked_cost(turn) if turn["calls"] else "-", _score(turn["score"], "")]
        yield from (["", *row, "", ""] for row in rows[1:])
    for name, what in (("summaries", "Summaries"), ("other_calls", "Side branches, resends")):
        if run[name]["calls"]:
            yield ["", "", what, output.count(run[name]["calls"], "call"), marked_cost(run[name]), ""]


def _print_group(console: Console, group: JsonObject, runs: list[JsonObject]) -> None:
    rows = (
        [
            *(run[name] for name in ("conversation", "model", "tag")),
            run["totals"]["calls"],
            *(len(run[name]) if name in run else "-" for name in ("tool_errors", "loops")),
            _score(run["score"], "-"),
            {None: "-", True: "yes", False: "no"}[run["success"]],
            marked_cost(run["totals"]),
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
    mean = marked_cost(group | {"cost_usd": group["mean_cost_usd"]})
    console.print(f"Cost {marked_cost(group)}, {mean} a run\n")


def _score(score: float | None, missing: str) -> str:
    return missing if score is None else f"{score:g}"
