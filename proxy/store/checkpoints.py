"""Checkpoints and summaries, stored so that damage to any part of one is noticed.

A row has the columns that look-ups need, the small fields as JSON (`facts`), the long ones as MessagePack
(`body`), and a checksum of all of these. A checkpoint's `details` are JSON in a column with its own checksum.
That way a process of format 1 which is still running can go on reading and adding rows.
"""

from typing import Any, TypeVar

import msgspec
import xxhash

from proxy import jsonio
from proxy.compaction import CheckpointDetails, CheckpointRecord, Prefix, SummaryRecord
from proxy.store import format1
from proxy.store.database import Row, Session, marks
from proxy.store.records import Anchor, RefusalRecord

Checksummed = TypeVar("Checksummed", CheckpointRecord, SummaryRecord)
TABLES: dict[type, str] = {CheckpointRecord: "checkpoints", SummaryRecord: "summaries"}
_LONG_TEXT = ("text", "summary", "digest")
_LONG_BYTES = ("layout", "result_hashes")
_COLUMNS = "id, root, key, conversation, length, generation, at_ms, compacts, facts, body, checksum"
_DETAILS_COLUMNS = "details, details_checksum"
_REFUSAL_COLUMNS = "id, at_ms, conversation, root, key, length"
_ANCHORS = """(
    SELECT * FROM (
        SELECT 'checkpoint' AS kind, id, key, length, generation FROM checkpoints
        WHERE root = ? AND length <= ? ORDER BY length DESC LIMIT ?
    ) AS longest
    UNION ALL SELECT 'summary', id, key, length, generation FROM summaries WHERE root = ? AND length <= ?
    UNION ALL SELECT 'refusal', id, key, length, 0 FROM refusals WHERE root = ? AND length <= ?
) AS anchors"""


class Damaged(Exception):
    """A row does not match its checksum."""


def anchors(session: Session, root: str, max_length: int, most_checkpoints: int) -> list[Anchor]:
    """The checkpoints, summaries and refusals of one root that cover at most `max_length` messages."""
    rows = session.select(
        "kind, CAST(id AS TEXT), CAST(key AS TEXT), CAST(length AS BIGINT), CAST(generation AS BIGINT)",
        _ANCHORS,
        [root, max_length, most_checkpoints, *[root, max_length] * 2],
    )
    return [Anchor(kind, id_, Prefix(root, key, length), gen) for kind, id_, key, length, gen in rows]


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
        record.details = _decode_details(record, *rows[0][-2:])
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


def add_refusal(session: Session, record: RefusalRecord) -> bool:
    """Insert the record. Returns whether it is new."""
    row = [record.id, record.at_ms, record.conversation, *msgspec.structs.astuple(record.prefix)]
    insert = f"INSERT INTO refusals ({_REFUSAL_COLUMNS}) VALUES ({marks(len(row))}) ON CONFLICT DO NOTHING"
    return bool(session.run(insert, row))


def refusals(session: Session) -> list[RefusalRecord]:
    rows = session.rows(f"SELECT {_REFUSAL_COLUMNS} FROM refusals")
    return [RefusalRecord(id_, at_ms, name, Prefix(*prefix)) for id_, at_ms, name, *prefix in rows]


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


def _decode_details(
    record: CheckpointRecord, data: bytes | None, stored_checksum: bytes | None
) -> CheckpointDetails:
    if data is None and stored_checksum is None:  # added after the migration, by a process of format 1
        return format1.read_details(record.text, record.digest)
    if data is None or stored_checksum != checksum([record.id, data]):
        raise Damaged
    return msgspec.convert(jsonio.loads(data), CheckpointDetails)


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
