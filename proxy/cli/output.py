"""Figures, tables and other people's text on a terminal."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from proxy.jsonio import JsonObject
from proxy.ledger.money import dollars, marked_cost, usd
from proxy.reports.avoidable import AvoidableCost
from proxy.reports.figures import fields_of, to_json
from proxy.store import Store, Sums
from proxy.textfile import printable, write_output

_PIPED_COLUMNS = 200
_SHOWN_FINDINGS = 6
_UNBROKEN_CHARS, _GAP_CHARS = 18, 2
_MOST_FITTED_ROWS = 300  # Rich takes about half a millisecond for each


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


def amount(nanos: int | None, of_nanos: int = 0) -> str:
    """Money as text, as finely as the total that it is a part of."""
    return dollars(None if nanos is None else usd(nanos), usd(of_nanos))


def cost_of(sums: Sums, of_nanos: int = 0) -> str:
    return marked_cost(fields_of(sums), usd(of_nanos))


def subscription_note(sums: JsonObject) -> str:
    """What the mark `*` on these sums' cost means. Empty if there is none."""
    calls = sums["subscription_calls"]
    return f"{count(calls, 'call')} on a subscription: list-price equivalents, not charges" if calls else ""


def percent(share: float | None) -> str:
    return "-" if share is None else f"{math.floor(share * 100 + 0.5)}%"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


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
        drawn.add_row(*(Text(_cell(value)) for value in row))
    return drawn


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else one_line(str(value))


def print_table(console: Console, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table after an empty line. One that is long, or far too wide, is not fitted to the terminal."""
    lines = [[heading.removeprefix(">") for heading in headings], *([*map(_cell, row)] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    least_width = sum(min(width, _UNBROKEN_CHARS) + _GAP_CHARS for width in widths) - _GAP_CHARS
    if len(rows) <= _MOST_FITTED_ROWS and least_width <= console.width:
        console.print("", table(headings, rows))
        return
    console.print()
    for line in lines:
        cells = []
        for heading, width, text in zip(headings, widths, line, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if heading.startswith(">") else text + padding)
        console.file.write("  ".join(cells).rstrip() + "\n")


def print_avoidable(console: Console, findings: Sequence[AvoidableCost], spent_nanos: int) -> None:
    """The largest avoidable costs, each with its remedy."""
    if not findings:
        return
    drawn = Table.grid(padding=(0, 2))
    drawn.add_column(justify="right", no_wrap=True)
    drawn.add_column(overflow="fold")
    for finding in findings[:_SHOWN_FINDINGS]:
        example = f", as in {finding.conversation}" if finding.conversation else ""
        heading = one_line(f"{finding.title} ({count(finding.calls, 'call')}{example})")
        drawn.add_row(Text(amount(finding.cost_nanos, spent_nanos), "bold"), Text(heading, "bold"))
        drawn.add_row("", Text(one_line(finding.detail), "dim"))
        drawn.add_row("", Text(one_line(finding.remedy)))
    console.print("\nAvoidable costs", style="bold")
    console.print(drawn)
    if len(findings) > _SHOWN_FINDINGS:
        console.print("For the rest: --json", style="dim")


def totals_table(sums: Sums) -> Table:
    spent = sums.cost_nanos
    others = {"failed": sums.errors, "refused by a budget or a stop": sums.refused}
    own = {
        "for summaries": sums.summary_calls,
        "for analyses": sums.analysis_calls,
        "sent again": sums.attempts,
    }
    lines = {
        "Cost": f"{cost_of(sums)}, of which summaries {amount(sums.summary_nanos, spent)}",
        "Net savings": f"{amount(sums.saved_nanos, spent)} from {count(sums.compactions, 'compaction')}",
        "Shadow mode": sums.shadow_saved_nanos
        and f"would have saved {amount(sums.shadow_saved_nanos, spent)}",
        "Calls": ", ".join(
            [f"{sums.calls:,}", *(f"{calls:,} {what}" for what, calls in others.items() if calls)]
        ),
        "Pleat's calls": ", ".join(f"{calls:,} {what}" for what, calls in own.items() if calls),
        "Input": f"{count(sums.input_tokens, 'token')}, {percent(sums.cache_hit_rate or 0)} cached",
        "Output": count(sums.output_tokens, "token"),
        "~ Estimated": sums.estimated_calls
        and f"{count(sums.estimated_calls, 'call')} whose usage the provider did not report",
        "+ Unpriced": sums.unpriced_calls
        and f"{count(sums.unpriced_calls, 'call')} not wholly in the cost; see `pleat check MODEL`",
        "* On a plan": subscription_note(fields_of(sums)),
    }
    return facts_table(lines)


def facts_table(lines: Mapping[str, object]) -> Table:
    """A name and a value on each line. Those without a value are left out."""
    drawn = Table.grid(padding=(0, 2))
    drawn.add_column(no_wrap=True)
    drawn.add_column(overflow="fold")
    for name, text in lines.items():
        if text:
            drawn.add_row(Text(name, "bold"), Text(one_line(str(text))))
    return drawn
