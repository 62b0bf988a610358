"""The public form of reports and ledger rows, as JSON for commands and the API, and as exports.

A report is a Struct, and its JSON has the same fields, except that:

- a field `NAME_nanos` becomes `NAME_usd`, in exact dollars;
- the fields of an `Inline` one stand in its place;
- sums, calls and checkpoints gain and lose the few fields that are named here.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from decimal import Decimal
from functools import cache, lru_cache
from operator import itemgetter
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Struct, structs

from proxy.compaction import CheckpointRecord
from proxy.jsonio import JsonObject, dumps_decimals
from proxy.ledger.money import plain_number, usd
from proxy.reports.periods import iso
from proxy.store import Sums
from proxy.store.records import CallRecord

T = TypeVar("T")
Inline = Annotated[T, "inline"]
_UNPUBLISHED: dict[type, tuple[str, ...]] = {
    CallRecord: ("exchange", "unused_tools"),
    CheckpointRecord: ("prefix", "result_hashes", "layout", "text", "summary", "digest", "details"),
}
# A spreadsheet may split a cell at a semicolon, tab or line end, and runs whatever starts like a formula.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[ "]*[=+\-@＝＋－＠])|^(?=[\t\r\n])""")


class LedgerRow(Struct):
    """A call with its local time."""

    id: str
    time: str
    call: Inline[CallRecord]

    @classmethod
    def of(cls, call: CallRecord, zone: tzinfo | None = None) -> "LedgerRow":
        return cls(call.id, iso(call.at_ms, zone), call)


class _PublicNames(NamedTuple):
    """The names of a Struct's fields, and of those that need more than copying."""

    every: list[str]
    money: list[str]
    nested: list[str]
    inline: list[str]


@cache
def _public_names(kind: type[Struct]) -> _PublicNames:
    types = {field.encode_name.replace("_nanos", "_usd"): field.type for field in structs.fields(kind)}
    money = [name.replace("_nanos", "_usd") for name in kind.__struct_fields__ if name.endswith("_nanos")]
    flat = [*money, *_UNPUBLISHED.get(kind, ())]
    nested = [name for name in types if name not in flat and types[name] not in (int, str, bool)]
    inline = [name for name in nested if "inline" in getattr(types[name], "__metadata__", ())]
    return _PublicNames(list(types), money, nested, inline)


def fields_of(record: Struct) -> JsonObject:
    """A Struct's public fields, as plain values and Decimals."""
    names = _public_names(type(record))
    fields = dict(zip(names.every, structs.astuple(record), strict=True))
    for name in _UNPUBLISHED.get(type(record), ()):
        del fields[name]
    for name in names.money:
        if fields[name] is not None:
            fields[name] = usd(fields[name])
    for name in names.nested:
        fields[name] = _public(fields[name])
    if names.inline:
        parts, fields = fields, {}
        for name, value in parts.items():
            fields |= (value or {}) if name in names.inline else {name: value}
    if isinstance(record, Sums):
        fields["input_tokens"] = record.input_tokens
        fields["cached_tokens"] = fields.pop("cache_read_tokens")
        fields["cache_hit_rate"] = record.cache_hit_rate
    elif isinstance(record, CheckpointRecord):
        fields["ratio"] = (
            round(record.tokens_after / record.tokens_before, 4) if record.tokens_before else None
        )
        fields["recalled"] = unfolded_by(record)
    return fields


def _public(value: object) -> Any:
    if isinstance(value, Struct):
        return fields_of(value)
    if isinstance(value, list | tuple):
        return [_public(item) for item in value]
    return {name: _public(item) for name, item in value.items()} if isinstance(value, dict) else value


def unfolded_by(checkpoint: CheckpointRecord) -> list[JsonObject]:
    """The things that an unfolding brought back. Only a passage, which a search has ranked, has a score."""
    items = []
    for item in checkpoint.recalled:
        trigger, score = item.get("trigger", "recall"), item.get("score")
        is_passage = trigger == "recall" or (trigger == "request" and score not in (0, 1))
        items.append(item | {"trigger": trigger, "score": score if is_passage else None})
    return items


def to_json(document: object, *, indent: bool = False) -> bytes:
    """A document as JSON, with its Structs in their public form and its dollars as exact numbers."""
    return dumps_decimals(_public(document), plain_number, indent=indent)


def as_jsonl(calls: Iterable[CallRecord]) -> Iterator[bytes]:
    return (to_json(LedgerRow.of(call)) + b"\n" for call in calls)


def as_csv(empty: Struct, records: Iterable[Struct]) -> Iterator[bytes]:
    """A header with the fields of `empty`, and a line for each record. An unknown price is empty."""
    line = io.StringIO()
    writer = csv.writer(line)

    def written(cells: Iterable[object]) -> bytes:
        line.seek(0)
        line.truncate()
        writer.writerow(cells)
        return line.getvalue().encode()

    yield written(names := list(fields_of(empty)))
    for record in records:
        cells = itemgetter(*names)(fields_of(record))
        yield written([cell if type(cell) is int else _cell(cell) for cell in cells])


@lru_cache(maxsize=4096)  # most cells repeat
def _as_text(text: str) -> str:
    return _FORMULA.sub("'", text)


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _as_text(value)
    return plain_number(value) if isinstance(value, Decimal) else value
