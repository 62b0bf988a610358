"""The ledger's rows as CSV or JSON Lines."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import lru_cache

from proxy.reports.figures import LedgerRow, fields_of, to_json
from proxy.spend.money import plain_number
from proxy.store.records import CallRecord

# A spreadsheet may split a cell at a semicolon, tab or line end, and runs whatever starts like a formula.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[ "]*[=+\-@＝＋－＠])|^(?=[\t\r\n])""")


def as_jsonl(calls: Iterable[CallRecord]) -> Iterator[bytes]:
    return (to_json(LedgerRow.of(call)) + b"\n" for call in calls)


def as_csv(calls: Iterable[CallRecord]) -> Iterator[bytes]:
    """A header and a line for each call. A price that is unknown is an empty cell, never 0."""
    line = io.StringIO()
    writer = csv.writer(line)

    def written(cells: Iterable[object]) -> bytes:
        line.seek(0)
        line.truncate()
        writer.writerow(cells)
        return line.getvalue().encode()

    yield written(fields_of(LedgerRow.of(CallRecord(id="", at_ms=0))))
    for call in calls:
        cells = fields_of(LedgerRow.of(call)).values()
        yield written([cell if type(cell) is int else _cell(cell) for cell in cells])


@lru_cache(maxsize=4096)  # most cells repeat
def _as_text(text: str) -> str:
    return _FORMULA.sub("'", text)


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _as_text(value)
    return plain_number(value) if isinstance(value, Decimal) else value
