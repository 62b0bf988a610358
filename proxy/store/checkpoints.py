"""Checkpoints and summaries, stored so that damage to any part of one is noticed.

A row has the columns that look-ups need, the small fields as JSON (`facts`), the long ones as MessagePack
(`body`), and a checksum of all of these.
"""

from typing import Any, TypeVar

import msgspec
import xxhash

from proxy import jsonio
from proxy.store.database import Row, Session, marks
from proxy.store.records import Anchor, CheckpointRecord, Prefix, SummaryRecord

Checksummed = TypeVar("Checksummed", CheckpointRecord, SummaryRecord)
TABLES: dict[type, str] = {CheckpointRecord: "checkpoints", SummaryRecord: "summaries"}
_LONG_TEXT = ("text", "summary", "digest")
_LONG_BYTES = ("layout", "result_hashes")
_COLUMNS = "id, root, key, conversation, length, generation, at_ms, compacts, facts, body, checksum"
_ANCHORS = """(
    SELECT 'checkpoint' AS kind, id, key, length, generation FROM checkpoints WHERE root = ? AND length <= ?
    UNION ALL SELECT 'summary', id, key, length, generation FROM summaries WHERE root = ? AND length <= ?
) AS anchors"""


class Damaged(Exception):
    """A row does not match its checksum."""


def anchors(session: Session, root: str, max_length: int) -> list[Anchor]:
    rows = session.select(
        "kind, CAST(id AS TEXT), CAST(key AS TEXT), CAST(length AS BIGINT), CAST(generation AS BIGINT)",
        _ANCHORS,
        [root, max_length] * 2,
    )
    return [Anchor(kind, id_, Prefix(root, key, length), gen) for kind, id_, key, length, gen in rows]


def load(session: Session, kind: type[Checksummed], record_id: str) -> Checksummed | None:
    """The record with this id, if there is one. Raises Damaged."""
    rows = session.rows(f"SELECT {_COLUMNS} FROM {TABLES[kind]} WHERE id = ?", [record_id])
    if not rows:
        return None
    *content, checksum = rows[0]
    if checksum != _checksum(content):
        raise Damaged
    return _decode(kind, content[-2], msgspec.msgpack.decode(content[-1]))


def add(session: Session, record: Checksummed) -> Checksummed | None:
    """Insert the record, over a damaged one if need be. Returns the sound one that was there, if any."""
    row = _encode(record)
    insert = (
        f"INSERT INTO {TABLES[type(record)]} ({_COLUMNS}) VALUES ({marks(len(row))}) ON CONFLICT DO NOTHING"
    )
    while not session.run(insert, row):
        if stored := load_or_delete(session, type(record), record.id):
            return stored
    return None


def load_or_delete(session: Session, kind: type[Checksummed], record_id: str) -> Checksummed | None:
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


def _encode(record: CheckpointRecord | SummaryRecord) -> Row:
    facts = msgspec.structs.asdict(record)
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
    return [*content, _checksum(content)]


def _decode(kind: type[Checksummed], facts: bytes, body: dict[str, bytes]) -> Checksummed:
    fields: dict[str, Any] = jsonio.loads_exact(facts)
    for name, data in body.items():
        fields[name] = data.decode(errors="surrogatepass") if name in _LONG_TEXT else data
    fields["prefix"] = Prefix(*fields["prefix"])
    return kind(**fields)


def _exact(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _checksum(content: Row) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(content))
