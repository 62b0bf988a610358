"""`pleat replay`"""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn
from rich.table import Table
from rich.text import Text

from proxy.cli import output
from proxy.cli.options import with_settings
from proxy.cli.output import count, one_line, percent
from proxy.errors import UserError
from proxy.jsonio import JsonObject
from proxy.ledger.money import dollars
from proxy.reports.periods import now_ms, parse_period
from proxy.settings import Settings, Threshold, load_settings
from proxy.settings.values import parse_threshold

_TIME_LIMIT_SECONDS = 50
# The comma in 40k,64k parts two values. The one in 64,000 does not.
_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d{3}(?![\dkKmM%]))")
_BILL_HEADINGS = (">Calls", ">Compactions", ">Without Pleat", ">With Pleat", ">Re-reads", ">Net saved")
_COLUMNS = 80
_NAME_COLUMNS = 26
_SHOWN_PROJECTS = 5
_SHOWN_FILES = 3
_SESSION_HEADINGS = (">Sessions", ">Calls", ">Cost", ">Net saved", ">", ">Re-reads")
NET_SAVING_NOTE = (
    "Net saved is after summaries, lost caching and re-reads.\n"
    "A re-read is a call whose reply needs text that Pleat had folded. It costs one more call, and the text."
)
_SEEING_NOTE = "A replay shows what the model could see, not whether it would have done as well."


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
    rows = [[row["log"], row["model"], *_bill_cells(row)] for row in result["logs"]]
    total = [["All", "", *_bill_cells(result["totals"])]] if len(rows) > 1 else []
    return output.table(["Log", "Model", *_BILL_HEADINGS], rows + total)


def compactions_table(logs: Sequence[JsonObject]) -> Table:
    fields = ("turn", "tokens_before", "tokens_after", "method", "reason")
    headings = [">Turn", ">Tokens", ">After", "Method", "Why"]
    if len(logs) == 1:
        return output.table(headings, ([*map(made.get, fields)] for made in logs[0]["checkpoints"]))
    rows = [[log["log"], *map(made.get, fields)] for log in logs for made in log["checkpoints"]]
    return output.table(["Log", *headings], rows)


def _bill_cells(row: JsonObject) -> list[object]:
    bills = map(dollars, (row["direct_usd"], row["pleat_usd"]))
    return [row["calls"], row["compactions"], *bills, row["rereads"], percent(row["net_saved_share"])]


def _show(document: JsonObject, home: Path) -> None:
    has_saved = document["found"]["saved_conversations"]
    if has_saved:
        _show_each_log(document)
    if document["agents"] or not has_saved:
        show_sessions(document, home)
    else:
        for note in _problems(document, home):
            output.console().print(one_line(note))


def _show_each_log(document: JsonObject) -> None:
    console, results = output.console(), document["results"]
    if len(results) == 1 and len(results[0]["logs"]) == 1 and results[0]["totals"]["compactions"]:
        console.print(compactions_table(results[0]["logs"]), "")
    if len(results) == 1:
        console.print(bills_table(results[0]))
    else:
        rows = [[result["threshold"], *_bill_cells(result["totals"])] for result in results]
        console.print(output.table(["Threshold", *_BILL_HEADINGS], rows))
    console.print("\nThe provider is simulated, and the bill with Pleat includes summaries.")
    if document["tokenizer"] == "estimate":
        console.print("Tokens are estimated, since the vocabulary is not here.")
    console.print(NET_SAVING_NOTE, _SEEING_NOTE, sep="\n")


def show_sessions(document: JsonObject, home: Path) -> None:
    console = output.console()
    console.width = min(console.width, _COLUMNS)
    if not document["agents"]:
        _show_nothing_found(console, document, home)
        return
    totals, results = document["totals"], document["results"]
    console.print(f"Found {count(totals['sessions'], 'session')}{_period(document)}.")
    _print_folders(console, [place for place in document["found"]["looked_in"] if place["logs"]], home)
    console.print(f"\n{_headline(totals)}\n", style="bold")
    console.print(_agents_table(document, home))
    if len(results) > 1:
        rows = [[result["threshold"], *_session_cells(result["recorded"], totals)] for result in results]
        console.print("", output.table(["Threshold", *_SESSION_HEADINGS], rows))
    if len(results) == document["sample"]["stretches"] == 1 and results[0]["totals"]["compactions"]:
        console.print("", compactions_table(results[0]["logs"][:1]))
    console.print()
    _print_notes(console, [*_problems(document, home), *_caveats(document)])
    console.print(_next_step(document["agents"][0]))


def _next_step(agent: JsonObject) -> Text:
    start = "\nTo run your agent through Pleat: "
    if agent["own_setup"]:
        return Text.assemble(
            start, ("pleat serve", "bold"), f", and set the URL that it prints {agent['own_setup']}."
        )
    return Text.assemble(start, (f"pleat run -- {agent['command']}", "bold"))


def _problems(document: JsonObject, home: Path) -> Iterator[str]:
    """What the figures leave out, or only estimate."""
    found, totals, flaws = document["found"], document["totals"], document["read_in_part"]
    if found["unfinished_logs"]:
        yield (
            f"Time ran out with {found['unfinished_logs']:,} of {count(found['logs'], 'log')} not read to "
            "the end. All figures are of what was read. --time-limit 0 reads them all."
        )
    if totals and totals["estimated_usd"]:
        sample, margin = document["sample"], totals["net_margin_usd"]
        cost = dollars(totals["played_usd"], totals["recorded_usd"])
        spread = "roughly" if margin is None else f"give or take {dollars(margin, totals['recorded_usd'])}"
        rest = (
            "" if totals["sample_too_small"] else f" The saving on the rest is estimated from it, {spread}."
        )
        yield (
            f"~ There was time to replay only a random sample: {sample['played']:,} of "
            f"{sample['stretches']:,} histories, which cost {cost}.{rest} Re-reads are those of the sample. "
            "--time-limit 0 replays everything."
        )
    if totals and totals["unmatched_usd"]:
        yield (
            f"? For calls that cost {dollars(totals['unmatched_usd'], totals['recorded_usd'])}, the logged "
            "history is not what was sent, as when the agent or a proxy has shortened it. No saving is "
            "claimed for them."
        )
    if files := list({flaw["file"]: flaw for flaw in flaws}.values()):
        yield f"? {count(len(files), 'log')} could be read only in part, so calls may be missing:"
    for flaw in files[:_SHOWN_FILES]:
        where = f", {flaw['first']}" if flaw["first"] else ""
        yield f"? {_short(flaw['file'], home)}{where}: {flaw['problem']}"
    if len(files) > _SHOWN_FILES:
        yield "? For the others: --json"
    yield from document["notes"]
    for result in document["results"]:
        for row in filter(lambda row: row["failed_calls"], result["logs"]):
            yield (
                f"{row['log']}: {count(row['failed_calls'], 'call')} failed at threshold "
                f"{result['threshold']}, the first with: {row['first_error']}"
            )


def _headline(totals: JsonObject) -> str:
    cost, saved = totals["recorded_usd"], totals["net_saved_usd"]
    if cost is None:
        return "What they cost is not known, since their models have no price."
    start = f"They cost {dollars(cost)}."
    if totals["sample_too_small"]:
        return f"{start} The sample is too small to tell what Pleat would have saved."
    if saved is None:
        return f"{start} What Pleat would have saved is not known; see below."
    if not saved:
        which = "Of those that could be replayed, none" if _has_gaps(totals) else "None"
        return f"{start} {which} was long enough for compacting to pay."
    amount = f"about {dollars(abs(saved), cost)}" if totals["estimated_usd"] else dollars(abs(saved), cost)
    if saved < 0:
        return f"{start} With Pleat they would have cost {amount} more."
    return f"{start} Pleat would have saved {amount} ({percent(totals['net_saved_share'])})."


def _has_gaps(row: JsonObject) -> bool:
    return bool(row["read_in_part"] or row["unmatched_usd"] or row["failed_calls"])


def _agents_table(document: JsonObject, home: Path) -> Table:
    totals, drawn = document["totals"], output.table(["Agent and project", *_SESSION_HEADINGS], [])

    def add(name: str, row: JsonObject, style: str = "") -> None:
        drawn.add_row(*map(Text, [name, *_session_cells(row, totals)]), style=style)

    for agent in document["agents"]:
        add(agent["title"], agent, "bold")
        projects = agent["projects"]
        shown = projects if len(projects) <= _SHOWN_PROJECTS + 1 else projects[:_SHOWN_PROJECTS]
        for project in shown:
            add(f"  {_end_of(_short(project['project'], home) or 'unknown', _NAME_COLUMNS - 2)}", project)
        if len(shown) < len(projects):
            drawn.add_row(f"  {len(projects) - len(shown):,} more in --json", style="dim")
    if len(document["agents"]) > 1:
        add("All", totals, "bold")
    return drawn


def _session_cells(row: JsonObject, totals: JsonObject) -> list[str]:
    whole = totals["recorded_usd"] or Decimal(0)
    cost, amount, share = dollars(row["recorded_usd"], whole), "?", ""
    if 0 < row["unpriced_calls"] < row["calls"]:
        cost += "+"
    if row["net_saved_usd"] is not None and not row["sample_too_small"]:
        amount = ("~" if row["estimated_usd"] else "") + dollars(row["net_saved_usd"], whole)
        share = percent(row["net_saved_share"]) + ("?" if _has_gaps(row) else "")
    rereads = f"{row['rereads']:,}" if row["compactions"] else "-"
    return [f"{row['sessions']:,}", f"{row['calls']:,}", cost, amount, share, rereads]


def _caveats(document: JsonObject) -> Iterator[str]:
    totals = document["totals"]
    yield (
        "Cost is the usage in your logs at API prices. On a subscription you do not pay that, and a saving "
        "means fewer tokens against your plan's limits."
    )
    if totals["net_saved_usd"] or totals["compactions"]:
        yield f"{NET_SAVING_NOTE} Short sessions are left alone and save nothing."
        yield _SEEING_NOTE
    elif totals["net_saved_usd"] is not None:
        yield "Pleat leaves short sessions alone, and only keeps their books. Try --since 30d for more."


def _show_nothing_found(console: Console, document: JsonObject, home: Path) -> None:
    found = document["found"]
    console.print(f"Found no calls in agents' logs{_period(document)}.", style="bold")
    if found["looked_in"]:
        console.print("\nLooked in:")
        _print_folders(console, found["looked_in"], home)
    if notes := list(_problems(document, home)):
        console.print()
        _print_notes(console, notes)
    steps = [
        ("pleat replay --since 1y", "goes further back") if found["older_logs"] or found["logs"] else None,
        ("pleat replay FOLDER", "reads logs that are kept elsewhere"),
        ("pleat demo", "shows Pleat at work on made-up runs"),
        ("pleat run -- claude", "runs your agent through Pleat"),
    ]
    console.print()
    console.print(_grid([(f"  {step[0]}", step[1]) for step in steps if step], gap=2))


def _print_folders(console: Console, places: Sequence[JsonObject], home: Path) -> None:
    rows = []
    for place in places:
        logs = f" ({count(place['logs'], 'log')})" if place["logs"] else ""
        rows.append((f"  {place['title']}", _short(place["folder"], home) + logs))
    if rows:
        console.print(_grid(rows, gap=2))


def _print_notes(console: Console, notes: Sequence[str]) -> None:
    """A note that explains a mark in the table begins with it."""
    rows = [(note[0], note[2:]) if note[:2] in ("~ ", "? ") else ("-", note) for note in notes]
    console.print(_grid(rows, gap=1))


def _grid(rows: Sequence[tuple[str, str]], gap: int) -> Table:
    drawn = Table.grid(padding=(0, gap))
    drawn.add_column(no_wrap=True)
    drawn.add_column(overflow="fold")
    for label, text in rows:
        drawn.add_row(Text(label), Text(one_line(text)))
    return drawn


def _period(document: JsonObject) -> str:
    ends = ((word, document[word]) for word in ("since", "until") if document[word])
    return "".join(f" {word} {datetime.fromisoformat(moment):%Y-%m-%d %H:%M}" for word, moment in ends)


def _short(path: str, home: Path) -> str:
    is_at_home = path == str(home) or path.startswith(f"{home}/")
    return one_line("~" + path.removeprefix(str(home)) if is_at_home else path)


def _end_of(text: str, columns: int) -> str:
    return text if len(text) <= columns else "…" + text[1 - columns :]
