"""`pleat report`"""

from typing import get_args

import click
from msgspec import Struct, structs
from rich.console import Console

from proxy.cli import output
from proxy.cli.filters import Filters, with_filters
from proxy.cli.options import STORE, json_flag, with_settings
from proxy.ledger.write_queue import open_ledger
from proxy.reports.figures import Inline
from proxy.reports.holdout import HoldoutReport, holdout_report
from proxy.reports.periods import local, now_ms
from proxy.reports.status import QuotaState, quota_states
from proxy.reports.totals import By, Report, notices, report
from proxy.settings import Settings
from proxy.store import ALL

_USUAL: tuple[By, ...] = ("model", "day", "conversation")
_USUAL_ROWS = 10
_TABLE_ROWS = 50


class FullReport(Struct):
    """All that the command prints."""

    report: Inline[Report]
    notices: list[str]
    quotas: list[QuotaState]
    holdout: HoldoutReport | None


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
        found = FullReport(
            report(reader, scope, groupings, limit or ALL),
            notices(reader, scope),
            quota_states(reader, now_ms()),
            holdout_report(reader, scope, now_ms(), is_on=settings.holdout_share > 0),
        )
    output.warn_if_missing(store)
    if as_json:
        output.print_json(found)
    elif store.exists:
        _print_tables(found, groupings)


def _print_tables(full: FullReport, groupings: tuple[By, ...]) -> None:
    console, found = output.console(), full.report
    times = {"since": found.since, "until": found.until}
    ends = [f"{end} {time[:16].replace('T', ' ')}" for end, time in times.items() if time]
    chosen = [f"{name} {value}" for name, value in found.filters.items()]
    console.print(
        output.one_line(", ".join([" ".join(ends).capitalize() or "All time", *chosen])), style="dim"
    )
    console.print(output.totals_table(found.totals))
    for notice in full.notices:
        console.print(output.one_line(notice))
    if full.quotas:
        _print_quotas(console, full.quotas)
    if found.totals.sums.errors:
        console.print("For the failed calls: pleat errors", style="dim")
    if full.holdout:
        _print_holdout(console, full.holdout)
    output.print_avoidable(console, found.avoidable, found.totals.sums.cost_nanos)
    for by in dict.fromkeys(groupings):
        if found.rows(by):
            _print_rows(console, found, by)
        if by in found.truncated:
            console.print(f"For the rest: --by {by} --limit 0", style="dim")


def _print_holdout(console: Console, holdout: HoldoutReport) -> None:
    console.print("\nHold-out", style="bold")
    console.print(holdout.headline)
    if holdout.verdict != "too_early":
        headings = ["", ">Held out", ">Compacted", "With compaction", "Likely range"]
        sizes = [
            "Long conversations",
            holdout.conversations.held_out,
            holdout.conversations.compacted,
            "",
            "",
        ]
        console.print(
            output.table(headings, [sizes, *(structs.astuple(row.words) for row in holdout.measures)])
        )
    for note in holdout.notes:
        console.print(note, style="dim")


def _print_quotas(console: Console, quotas: list[QuotaState]) -> None:
    rows = []
    for quota in quotas:
        times = (
            f"{local(ms):%Y-%m-%d %H:%M}" if ms else "unknown" for ms in (quota.resets_at_ms, quota.at_ms)
        )
        rows.append([quota.plan, quota.window, output.percent(quota.used_share), *times, quota.caller])
    output.print_table(console, ["Plan", "Window", ">Used", "Resets", "As of", "Caller"], rows)


def _print_rows(console: Console, found: Report, by: By) -> None:
    has_shadow, spent = bool(found.totals.sums.shadow_saved_nanos), found.totals.sums.cost_nanos
    labels = map(str.capitalize, found.rows(by)[0].labels)
    headings = [*labels, ">Calls", ">Input", ">Cached", ">Output", ">Cost", ">Saved"]
    rows = [
        [
            *("(none)" if label == "" else label for label in row.labels.values()),
            row.sums.calls,
            row.sums.input_tokens,
            output.percent(row.sums.cache_hit_rate),
            row.sums.output_tokens,
            output.cost_of(row.sums, spent),
            output.amount(row.sums.saved_nanos, spent),
            *([output.amount(row.sums.shadow_saved_nanos, spent)] if has_shadow else []),
        ]
        for row in found.rows(by)
    ]
    output.print_table(console, [*headings, ">Would save"] if has_shadow else headings, rows)
