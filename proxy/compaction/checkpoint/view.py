"""A request as the provider is to see it: a checkpoint in place of a prefix, and the rest untouched."""

import math
import sys
from dataclasses import dataclass

import msgspec

from proxy.store.records import CheckpointRecord
from proxy.wire.base import Item
from proxy.wire.request import Request


class Kept(msgspec.Struct, tag="kept", frozen=True):
    """Messages that are forwarded as the client sends them. Positions leave out the leading system text."""

    start: int
    end: int


class Written(msgspec.Struct, tag="written", frozen=True):
    """A message that Pleat wrote, in the conversation's wire format."""

    raw: bytes
    tokens: int


Piece = Kept | Written


class Layout(msgspec.Struct, frozen=True):
    """The stored form of a checkpoint. A field added later needs a default."""

    pieces: list[Piece]
    made_at: int
    """The length of the history on the call that compacted."""
    folded_end: int
    """The turns before this position are no longer there in full."""
    summary_end: int
    """The summary covers the history up to here."""
    unseen_tokens: int = 0
    """In shadow mode, the room that a summary would take."""
    squeezed_for_tokens: int = 0
    """The window for which it had to give up more than usual, if any."""

    def suits(self, window_tokens: int | None) -> bool:
        """What was clipped for a small model should be whole again for a large one."""
        return not self.squeezed_for_tokens or (window_tokens or math.inf) < 1.5 * self.squeezed_for_tokens

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    record: CheckpointRecord
    layout: Layout

    @classmethod
    def of(cls, record: CheckpointRecord) -> "Checkpoint":
        """Without the record's text and encoded layout, which would double what is held in memory."""
        layout = msgspec.msgpack.decode(record.layout, type=Layout)
        return cls(msgspec.structs.replace(record, text="", layout=b""), layout)

    @property
    def size_bytes(self) -> int:
        pieces = sum(len(piece.raw) if isinstance(piece, Written) else 100 for piece in self.layout.pieces)
        record, words = self.record, self.record.details.words
        # The details hold the digest a second time, as items.
        texts = [record.summary, record.digest, record.digest, words.task, *words.later]
        return pieces + sum(map(sys.getsizeof, texts))


@dataclass(frozen=True, slots=True)
class View:
    request: Request
    checkpoint: Checkpoint | None = None

    @property
    def end(self) -> int:
        """The position from which the history is untouched."""
        return self.request.history.leading + (self.checkpoint.record.prefix.length if self.checkpoint else 0)

    @property
    def made_at(self) -> int:
        return self.request.history.leading + (self.checkpoint.layout.made_at if self.checkpoint else 0)

    @property
    def summary_end(self) -> int:
        return self.request.history.leading + (self.checkpoint.layout.summary_end if self.checkpoint else 0)

    @property
    def ends_in_writing(self) -> bool:
        return isinstance(self.pieces()[-1], Written)

    def pieces(self, end: int | None = None) -> list[Piece]:
        history = self.request.history
        rest = Kept(self.end - history.leading, (len(history) if end is None else end) - history.leading)
        own = self.checkpoint.layout.pieces if self.checkpoint else []
        return [*own, rest] if rest.end > rest.start else list(own)

    def tokens(self, end: int | None = None) -> int:
        if self.checkpoint is None:
            return self.request.tokens_before(end)
        return self.checkpoint.layout.unseen_tokens + tokens_of(self.request, self.pieces(end))

    def message_count(self) -> int:
        own = sum(piece.end - piece.start if isinstance(piece, Kept) else 1 for piece in self.pieces())
        return self.request.history.leading + own

    def items(self, end: int | None = None) -> list[Item]:
        history = self.request.history
        items = []
        for piece in [Kept(-history.leading, 0), *self.pieces(end)]:
            if isinstance(piece, Written):
                items.append(Item(piece.raw, written=True))
            elif piece.end > piece.start:
                start, stop = history.leading + piece.start, history.leading + piece.end
                markers = tuple(
                    marker for entry in history.entries[start:stop] for marker in entry.cache_markers
                )
                items.append(Item(history.raw(start, stop), markers))
        return items

    def body(self, changes: dict[str, object] | None = None) -> bytes:
        request = self.request
        return request.compose(
            request.wire.arrange(request, self.items()) if self.checkpoint else None, changes
        )

    def body_with_instruction(self, end: int, instruction: str, changes: dict[str, object]) -> bytes:
        """The prompt as it was sent when the history ended at `end`, with a question added."""
        request = self.request
        if end > self.end:
            items, last = self.items(end - 1), request.history.raw(end - 1)
        else:
            items = self.items(end)
            last = items.pop().raw
        *before, asking = request.wire.continued(last, instruction)
        items += [*map(Item, before), Item(asking, written=True)]
        return request.compose(request.wire.arrange(request, items), changes)


def tokens_of(request: Request, pieces: list[Piece]) -> int:
    history, shift = request.history, request.history.leading
    return request.fixed_tokens + sum(
        piece.tokens if isinstance(piece, Written) else history.tokens(shift + piece.start, shift + piece.end)
        for piece in pieces
    )
