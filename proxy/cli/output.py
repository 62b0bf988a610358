"""Figures, tables and other people's text on a terminal."""

import math
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from proxy.jsonio import JsonObject
from proxy.reports.figures import to_json
from proxy.spend import money
from proxy.store import Store
from proxy.textfile import printable, write_output

_PIPED_COLUMNS = 200
_SHOWN_FINDINGS = 6
dollars, cost = money.dollars, money.marked_cost


class _PipedConsole(Console):
    """A console that strips trailing spaces.

    Rich pads each line of a table to its width, which wraps into blank lines in a log.
    """

    def print(self, *objects: Any, **options: Any) -> None:
        with self.capture() as captured:
            super().print(*objects, **options)
        self.file.write("\n".join(line.rstrip(" ") for line in captured.get().split("\n")))
        self.file.flush()


def console() -> Console:
    """The console for a command's output. It reads no markup, so a name such as `[red]` stays as it is."""
    kind, width = (Console, None) if sys.stdout.isatty() else (_PipedConsole, _PIPED_COLUMNS)
    return kind(markup=False, emoji=False, highlight=False, width=width)


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def print_json(document: object) -> None:
    write([to_json(document, indent=True), b"\n"], None)


def write(chunks: Iterable[bytes], out: Path | None) -> None:
    if out is None or str(out) == "-":
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
    else:
        write_output(out, chunks)


def warn_if_missing(store: Store) -> None:
    if not store.exists:
        print(
            f"There is no ledger at {store.database.location} yet; `pleat run` or `pleat serve` makes it.",
            file=sys.stderr,
        )


def subscription_note(sums: JsonObject) -> str:
    """What the mark `*` on these sums' cost means. Empty if there is none."""
    calls = sums["subscription_calls"]
    return f"{count(calls, 'call')} on a subscription: list-price equivalents, not charges" if calls else ""


def percent(share: float | None) -> str:
    return "-" if share is None else f"{math.floor(share * 100 + 0.5)}%"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table with these headings.

    A heading that starts with `>` is that of a column of figures, which is never cut.
    """
    drawn = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="bold"
    )
    for heading in headings:
        if heading.startswith(">"):
            drawn.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            drawn.add_column(heading, overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else one_line(str(cell))) for cell in row))
    return drawn


def print_avoidable(console: Console, findings: Sequence[JsonObject], spent: Decimal) -> None:
    """The largest avoidable costs, each with its remedy."""
    if not findings:
        return
    drawn = Table.grid(padding=(0, 2))
    drawn.add_column(justify="right", no_wrap=True)
    drawn.add_column(overflow="fold")
    for one in findings[:_SHOWN_FINDINGS]:
        example = f", as in {one['conversation']}" if one["conversation"] else ""
        heading = one_line(f"{one['title']} ({count(one['calls'], 'call')}{example})")
        drawn.add_row(Text(dollars(one["cost_usd"], spent), "bold"), Text(heading, "bold"))
        drawn.add_row("", Text(one_line(one["detail"]), "dim"))
        drawn.add_row("", Text(one_line(one["remedy"])))
    console.print("\nAvoidable costs", style="bold")
    console.print(drawn)
    if len(findings) > _SHOWN_FINDINGS:
        console.print("For the rest: --json", style="dim")


def totals_table(totals: JsonObject) -> Table:
    spent, compactions = totals["cost_usd"], count(totals["compactions"], "compaction")
    others = {"errors": "failed", "refused": "refused by a budget or a stop"}
    purposes = {"summary_calls": "for summaries", "analysis_calls": "for analyses", "attempts": "sent again"}
    calls = [
        f"{totals['calls']:,}",
        *(f"{totals[name]:,} {what}" for name, what in others.items() if totals[name]),
    ]
    lines = {
        "Cost": f"{cost(totals)}, of which summaries {dollars(totals['summary_usd'], spent)}",
        "Net savings": f"{dollars(totals['saved_usd'], spent)} from {compactions}",
        "Shadow mode": totals["shadow_saved_usd"]
        and f"would have saved {dollars(totals['shadow_saved_usd'], spent)}",
        "Calls": ", ".join(calls),
        "Pleat's calls": ", ".join(
            f"{totals[name]:,} {what}" for name, what in purposes.items() if totals[name]
        ),
        "Input": f"{count(totals['input_tokens'], 'token')}, {percent(totals['cache_hit_rate'] or 0)} cached",
        "Output": count(totals["output_tokens"], "token"),
        "~ Estimated": totals["estimated_calls"]
        and f"{count(totals['estimated_calls'], 'call')} whose usage the provider did not report",
        "+ Unpriced": totals["unpriced_calls"]
        and f"{count(totals['unpriced_calls'], 'call')} not wholly in the cost; see `pleat check MODEL`",
        "* On a plan": subscription_note(totals),
    }
    drawn = Table.grid(padding=(0, 2))
    for name, text in lines.items():
        if text:
            drawn.add_row(Text(name, "bold"), Text(text))
    return drawn
