"""`pleat report`"""

from typing import get_args

import click
from rich.console import Console
from rich.table import Table

from proxy.cli import output
from proxy.cli.filters import Filters, with_filters
from proxy.cli.options import STORE, json_flag, with_settings
from proxy.jsonio import JsonObject
from proxy.reports.holdout import holdout_report
from proxy.reports.notices import notices
from proxy.reports.periods import local, now_ms
from proxy.reports.quotas import quota_states
from proxy.reports.totals import By, report
from proxy.settings import Settings
from proxy.spend.ledger import open_ledger
from proxy.store import ALL

_USUAL: tuple[By, ...] = ("model", "day", "conversation")
_USUAL_ROWS = 10
_TABLE_ROWS = 50
_HOLDOUT_COLUMNS = {
    "": "title",
    ">Held out": "held_out",
    ">Compacted": "compacted",
    "With compaction": "finding",
    "Likely range": "range",
}


@click.command("report")
@with_settings(*STORE)
@click.option(
    "--by",
    type=click.Choice(get_args(By), case_sensitive=False),
    multiple=True,
    help="What to group by. Can be repeated. Default: model, day and conversation.",
)
@with_filters
@click.option(
    "--limit", type=click.IntRange(0, ALL), metavar="N", help="The most rows of each group; 0 for all."
)
@json_flag
def command(
    settings: Settings,
    by: tuple[By, ...],
    filters: Filters,
    limit: int | None,
    as_json: bool,
) -> None:
    """Show what was spent and saved."""
    if limit is None:
        limit = _USUAL_ROWS if not by else ALL if as_json else _TABLE_ROWS
    groupings = by or _USUAL
    with open_ledger(settings) as store, store.read() as reader:
        scope = filters.scope(reader)
        found = report(reader, scope, groupings, limit or ALL)
        found["notices"] = notices(reader, scope)
        found["quotas"] = quota_states(reader, now_ms())
        found["holdout"] = holdout_report(reader, scope, now_ms(), is_on=settings.holdout_share > 0)
    output.warn_if_missing(store)
    if as_json:
        output.print_json(found)
    elif store.exists:
        _print_tables(found, groupings)


def _print_tables(found: JsonObject, groupings: tuple[By, ...]) -> None:
    console = output.console()
    ends = [f"{end} {found[end][:16].replace('T', ' ')}" for end in ("since", "until") if found[end]]
    chosen = [f"{name} {value}" for name, value in found["filters"].items()]
    console.print(
        output.one_line(", ".join([" ".join(ends).capitalize() or "All time", *chosen])), style="dim"
    )
    console.print(output.totals_table(found["totals"]))
    for notice in found["notices"]:
        console.print(output.one_line(notice))
    if found["quotas"]:
        console.print("", _quota_table(found["quotas"]))
    if found["totals"]["errors"]:
        console.print("For the failed calls: pleat errors", style="dim")
    if found["holdout"]:
        _print_holdout(console, found["holdout"])
    output.print_avoidable(console, found["avoidable"], found["totals"]["cost_usd"])
    for by in dict.fromkeys(groupings):
        if rows := found[f"by_{by}"]:
            console.print("", _table(by, rows, found["totals"]))
        if by in found["truncated"]:
            console.print(f"For the rest: --by {by} --limit 0", style="dim")


def _print_holdout(console: Console, holdout: JsonObject) -> None:
    counts = holdout["conversations"]
    console.print("\nHold-out", style="bold")
    console.print(holdout["headline"])
    if holdout["verdict"] != "too_early":
        rows = [[one["words"][name] for name in _HOLDOUT_COLUMNS.values()] for one in holdout["measures"]]
        sizes = ["Long conversations", counts["held_out"], counts["compacted"], "", ""]
        console.print(output.table(list(_HOLDOUT_COLUMNS), [sizes, *rows]))
    for note in holdout["notes"]:
        console.print(note, style="dim")


def _quota_table(quotas: list[JsonObject]) -> Table:
    def when(at_ms: int | None) -> str:
        return f"{local(at_ms):%Y-%m-%d %H:%M}" if at_ms else "unknown"

    return output.table(
        ["Plan", "Window", ">Used", "Resets", "As of", "Caller"],
        (
            [
                quota["plan"],
                quota["window"],
                output.percent(quota["used_share"]),
                when(quota["resets_at_ms"]),
                when(quota["at_ms"]),
                quota["caller"],
            ]
            for quota in quotas
        ),
    )


def _table(by: By, rows: list[JsonObject], totals: JsonObject) -> Table:
    shadow, spent = totals["shadow_saved_usd"], totals["cost_usd"]
    labels = ["conversation", "turn"] if by == "turn" else [by]
    savings = {">Saved": "saved_usd"} | ({">Would save": "shadow_saved_usd"} if shadow else {})
    return output.table(
        [*map(str.capitalize, labels), ">Calls", ">Input", ">Cached", ">Output", ">Cost", *savings],
        (
            [
                *("(none)" if row[label] == "" else row[label] for label in labels),
                row["calls"],
                row["input_tokens"],
                output.percent(row["cache_hit_rate"]),
                row["output_tokens"],
                output.cost(row, spent),
                *(output.dollars(row[name], spent) for name in savings.values()),
            ]
            for row in rows
        ),
    )
