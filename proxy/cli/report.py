"""`pleat report`"""

from itertools import chain
from textwrap import shorten
from typing import Any

import click
from msgspec import Struct, structs
from rich.console import Console

from proxy.cli import output
from proxy.cli.filters import Filters, with_filters
from proxy.cli.options import STORE, json_flag, with_settings
from proxy.errors import UserError
from proxy.ledger.write_queue import open_ledger
from proxy.reports.figures import Inline, as_csv
from proxy.reports.holdout import HoldoutReport, holdout_report
from proxy.reports.periods import local, now_ms
from proxy.reports.status import QuotaState, quota_states
from proxy.reports.totals import GROUPINGS, By, Report, ReportRow, notices, parse_groupings, report, rows_by
from proxy.settings import Settings
from proxy.store import ALL, Sums

_USUAL: tuple[By, ...] = (("model",), ("day",), ("conversation",))
_USUAL_CSV: By = ("day", "model", "project")
_USUAL_ROWS = 10
_TABLE_ROWS = 50
_TITLE_CHARS = 40


class _Groupings(click.Choice[Any]):
    """One or more of the choices."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> By:
        try:
            return parse_groupings(value)
        except UserError as fault:
            self.fail(str(fault), param, ctx)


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
    type=_Groupings(GROUPINGS),
    multiple=True,
    help="One table's groupings, with commas between them. Repeat it for more tables.",
)
@with_filters
@click.option(
    "--limit", type=click.IntRange(0, ALL), metavar="N", help="The most rows of each group; 0 for all."
)
@json_flag
@click.option("--csv", "in_csv", is_flag=True, help="Write one table, by all the groupings, as CSV.")
def command(
    settings: Settings,
    by: tuple[By, ...],
    filters: Filters,
    limit: int | None,
    as_json: bool,
    in_csv: bool,
) -> None:
    """Show what was spent and saved."""
    if in_csv:
        if as_json:
            raise UserError("Give either --csv or --json.")
        _write_csv(settings, tuple(dict.fromkeys(chain(*by))) or _USUAL_CSV, filters, limit or ALL)
        return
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


def _write_csv(settings: Settings, by: By, filters: Filters, limit: int) -> None:
    with open_ledger(settings) as store, store.read() as reader:
        rows = rows_by(reader, by, filters.scope(reader), limit)
    output.warn_if_missing(store)
    output.write(as_csv(rows[0] if rows else ReportRow(dict.fromkeys(by, ""), Sums()), rows), None)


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
    if found.totals.errors:
        console.print("For the failed calls: pleat errors", style="dim")
    if full.holdout:
        _print_holdout(console, full.holdout)
    output.print_avoidable(console, found.avoidable, found.totals.cost_nanos)
    for by in dict.fromkeys(groupings):
        if found.rows(by):
            _print_rows(console, found, by)
        if (typed := ",".join(by)) in found.truncated:
            console.print(f"For the rest: --by {typed} --limit 0", style="dim")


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
    has_shadow, spent = bool(found.totals.shadow_saved_nanos), found.totals.cost_nanos
    labels = [name.replace("_", " ").capitalize() for name in found.rows(by)[0].labels]
    has_titles = any(row.description and row.description.title for row in found.rows(by))
    headings = [*labels, *["Title"] * has_titles, ">Calls", ">Input", ">Cached", ">Output", ">Cost", ">Saved"]
    rows = [
        [
            *("(none)" if label == "" else label for label in row.labels.values()),
            *(
                [shorten(row.description.title, _TITLE_CHARS, placeholder="…")]
                if has_titles and row.description
                else []
            ),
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
