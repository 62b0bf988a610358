"""A checkpoint that only adds to another is stored as what it adds, so storage follows what is new."""

import msgspec
from msgspec.structs import replace

from proxy.compaction.records import CheckpointRecord
from proxy.compaction.view import Checkpoint, Piece


class Increment(msgspec.Struct, frozen=True):
    """What such a record has for a layout. To a release that does not know it, the record is damaged."""

    base_id: str
    base_pieces: int
    """How many of the base's pieces come before these."""
    added: list[Piece]


def as_increment(record: CheckpointRecord, base: Checkpoint) -> CheckpointRecord:
    """The record, without what it shares with `base`."""
    pieces, earlier = Checkpoint.of(record).layout.pieces, base.layout.pieces
    shared = len(earlier) if pieces[: len(earlier)] == earlier else len(earlier) - 1
    layout = msgspec.msgpack.encode(Increment(base.record.id, shared, pieces[shared:]))
    return replace(
        record, layout=layout, result_hashes=record.result_hashes[len(base.record.result_hashes) :]
    )


def increment_in(record: CheckpointRecord) -> Increment | None:
    try:
        return msgspec.msgpack.decode(record.layout, type=Increment) if record.method == "recall" else None
    except msgspec.ValidationError:  # it has a whole layout
        return None


def joined(base: Checkpoint, record: CheckpointRecord, increment: Increment) -> Checkpoint:
    """The whole checkpoint that an increment stands for."""
    whole = replace(
        record,
        text="",
        layout=b"",
        result_hashes=base.record.result_hashes + record.result_hashes,
        summary=base.record.summary,
        digest=base.record.digest,
        details=base.record.details,
    )
    pieces = [*base.layout.pieces[: increment.base_pieces], *increment.added]
    return Checkpoint(whole, replace(base.layout, pieces=pieces))
