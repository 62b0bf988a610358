"""The objects that providers keep: who made each, and the conversation and size of a stored history."""

from collections.abc import Sequence

from msgspec.structs import astuple

from proxy.store.database import Session, marks
from proxy.store.records import ObjectRecord

_COLUMNS = ", ".join(ObjectRecord.__struct_fields__)
_ADD = f"""INSERT INTO objects ({_COLUMNS}) VALUES ({marks(len(ObjectRecord.__struct_fields__))})
    ON CONFLICT (key, caller) DO UPDATE
    SET at_ms = excluded.at_ms, conversation = excluded.conversation, tokens = excluded.tokens
    WHERE excluded.at_ms > objects.at_ms"""
_KEYS_PER_QUERY = 500


def add(session: Session, record: ObjectRecord) -> bool:
    """Store an object, or a later state of it. Says whether that changed anything."""
    return session.run(_ADD, astuple(record)) > 0


def with_keys(session: Session, keys: Sequence[str]) -> list[ObjectRecord]:
    records = []
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        some = keys[start : start + _KEYS_PER_QUERY]
        rows = session.rows(f"SELECT {_COLUMNS} FROM objects WHERE key IN ({marks(len(some))})", some)
        records += [ObjectRecord(*row) for row in rows]
    return records


def all_records(session: Session) -> list[ObjectRecord]:
    return [ObjectRecord(*row) for row in session.rows(f"SELECT {_COLUMNS} FROM objects")]
