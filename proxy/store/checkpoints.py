"""Checkpoints and summaries, stored so that damage to any part of one is noticed.

A row has the columns that look-ups need, the small fields as JSON (`facts`), the long ones as MessagePack
(`body`), and a checksum of all of these. A checkpoint's `details` are JSON in a column with its own checksum.
"""

from typing import Any, TypeVar

import msgspec
import xxhash

from proxy import jsonio
from proxy.compaction import CheckpointDetails, CheckpointRecord, Prefix, SummaryRecord
from proxy.store.database import Row, Session, marks

Checksummed = TypeVar("Checksummed", CheckpointRecord, SummaryRecord)
TABLES: dict[type, str] = {CheckpointRecord: "checkpoints", SummaryRecord: "summaries"}
_LONG_TEXT = ("text", "summary", "digest")
_LONG_BYTES = ("layout", "result_hashes")
_COLUMNS = "id, root, key, conversation, length, generation, at_ms, compacts, facts, body, checksum"
_DETAILS_COLUMNS = "details, details_checksum"


class Damaged(Exception):
    """A row does not match its checksum."""


def load(session: Session, kind: type[Checksummed], record_id: str) -> Checksummed | None:
    """The whole record, or None if there is none. Raises Damaged."""
    rows = session.rows(f"SELECT {_columns(kind)} FROM {TABLES[kind]} WHERE id = ?", [record_id])
    if not rows:
        return None
    *content, stored_checksum = rows[0][:-2] if kind is CheckpointRecord else rows[0]
    if stored_checksum != checksum(content):
        raise Damaged
    record = _decode(kind, content[-2], msgspec.msgpack.decode(content[-1]))
    if isinstance(record, CheckpointRecord):
        details, details_checksum = rows[0][-2:]
        if details_checksum != checksum([record.id, details]):
            raise Damaged
        record.details = msgspec.convert(jsonio.loads(details), CheckpointDetails)
    return record


def add(session: Session, record: Checksummed) -> Checksummed | None:
    """Insert the record, over a damaged one if need be. Returns the sound one that was there, if any."""
    row = _encode(record)
    table, columns = TABLES[type(record)], _columns(type(record))
    insert = f"INSERT INTO {table} ({columns}) VALUES ({marks(len(row))}) ON CONFLICT DO NOTHING"
    while not session.run(insert, row):
        if stored := load_or_delete(session, type(record), record.id):
            return stored
    return None


def load_or_delete(session: Session, kind: type[Checksummed], record_id: str) -> Checksummed | None:
    """The whole record, or None. A damaged one is deleted."""
    try:
        return load(session, kind, record_id)
    except Damaged:
        session.run(f"DELETE FROM {TABLES[kind]} WHERE id = ?", [record_id])
        return None


def outline(facts: bytes) -> CheckpointRecord | None:
    """A checkpoint with its long fields empty. None if it cannot be read."""
    try:
        return _decode(CheckpointRecord, facts, dict.fromkeys(_LONG_TEXT + _LONG_BYTES, b""))
    except (ValueError, TypeError, KeyError):
        return None


def encode_details(checkpoint_id: str, details: CheckpointDetails) -> Row:
    """The values of the columns `details` and `details_checksum`."""
    data = jsonio.dumps(msgspec.to_builtins(details))
    return [data, checksum([checkpoint_id, data])]


def _columns(kind: type) -> str:
    return f"{_COLUMNS}, {_DETAILS_COLUMNS}" if kind is CheckpointRecord else _COLUMNS


def _encode(record: CheckpointRecord | SummaryRecord) -> Row:
    facts = msgspec.structs.asdict(record)
    facts.pop("details", None)
    facts["prefix"] = msgspec.structs.astuple(record.prefix)
    body = {name: _exact(facts.pop(name)) for name in _LONG_TEXT if name in facts}
    body |= {name: facts.pop(name) for name in _LONG_BYTES if name in facts}
    compacts = isinstance(record, CheckpointRecord) and record.method != "recall" and not record.shadow
    content = [
        *(record.id, record.prefix.root, record.prefix.key, record.conversation, record.prefix.length),
        *(facts.get("generation", 0), record.at_ms, int(compacts)),
        _exact(jsonio.dumps_spaced(facts, ascii_only=False)),
        msgspec.msgpack.encode(body),
    ]
    details = encode_details(record.id, record.details) if isinstance(record, CheckpointRecord) else []
    return [*content, checksum(content), *details]


def _decode(kind: type[Checksummed], facts: bytes, body: dict[str, bytes]) -> Checksummed:
    fields: dict[str, Any] = jsonio.loads_exact(facts)
    for name, data in body.items():
        fields[name] = data.decode(errors="surrogatepass") if name in _LONG_TEXT else data
    fields["prefix"] = Prefix(*fields["prefix"])
    return kind(**fields)


def _exact(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def checksum(content: Row) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(content))
