"""A request as the provider is to see it: a checkpoint in place of a prefix, and the rest untouched."""

import math
import sys
from dataclasses import dataclass

import msgspec

from proxy import jsonio
from proxy.history.counting import Count
from proxy.history.entry import counted_text, overhead_tokens
from proxy.store.records import CheckpointRecord
from proxy.wire.base import Item, Wire
from proxy.wire.request import Request

_ADDED_BYTES = 128  # room for a cache marker, or for asking a stream for its usage


class Kept(msgspec.Struct, tag="kept", frozen=True):
    """Messages that are forwarded as the client sends them. Positions leave out the leading system text."""

    start: int
    end: int


class Written(msgspec.Struct, tag="written", frozen=True):
    """A message that Pleat wrote, in the conversation's wire format."""

    raw: bytes
    tokens: int
    images: int = 0

    @classmethod
    def of(cls, raw: bytes, wire: Wire, count: Count) -> "Written":
        message = wire.decode(jsonio.loads(raw))
        images = sum(media.is_image for media in message.media)
        return cls(raw, overhead_tokens(message) + count(counted_text(message)), images)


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
    loaded_tools: list[str] = []
    """Tools that a search had loaded, in a turn that is no longer there as sent."""
    folded_files: list[str] = []
    """Files of which some known text is not shown."""
    folded_instructions: dict[str, int] = {}
    """The turn of each instruction that is in force but not shown, by its origin."""

    def suits(self, window_tokens: int | None) -> bool:
        """Whether it serves this window. What was clipped for a small one is made anew for a large one."""
        return not self.squeezed_for_tokens or (window_tokens or math.inf) < 1.5 * self.squeezed_for_tokens

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


_NOTHING_FOLDED = Layout([], 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A stored checkpoint, with its layout decoded."""

    record: CheckpointRecord
    layout: Layout

    @classmethod
    def of(cls, record: CheckpointRecord) -> "Checkpoint":
        """Decode a record. Its text and encoded layout are dropped, since they would double the memory."""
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
    """A request with the checkpoint, if any, that stands for the start of its history."""

    request: Request
    checkpoint: Checkpoint | None = None

    @property
    def layout(self) -> Layout:
        return self.checkpoint.layout if self.checkpoint else _NOTHING_FOLDED

    @property
    def checkpoint_id(self) -> str:
        return self.checkpoint.record.id if self.checkpoint else ""

    @property
    def end(self) -> int:
        """The position from which the history is untouched."""
        return self.request.history.leading + (self.checkpoint.record.prefix.length if self.checkpoint else 0)

    @property
    def made_at(self) -> int:
        return self.request.history.leading + self.layout.made_at

    @property
    def summary_end(self) -> int:
        return self.request.history.leading + self.layout.summary_end

    def pieces(self, end: int | None = None) -> list[Piece]:
        history = self.request.history
        rest = Kept(self.end - history.leading, (len(history) if end is None else end) - history.leading)
        stored = self.layout.pieces
        return [*stored, rest] if rest.end > rest.start else list(stored)

    def tokens(self, end: int | None = None) -> int:
        if self.checkpoint is None:
            return self.request.tokens_before(end)
        return self.checkpoint.layout.unseen_tokens + tokens_of(self.request, self.pieces(end))

    def size_bytes(self) -> int:
        history, shift = self.request.history, self.request.history.leading
        outside = _ADDED_BYTES + len(history.body) - history.size_bytes(shift, len(history))
        return outside + sum(
            len(p.raw) + 1 if isinstance(p, Written) else history.size_bytes(shift + p.start, shift + p.end)
            for p in self.pieces()
        )

    def images(self) -> int:
        history, shift = self.request.history, self.request.history.leading
        return history.images(0, shift) + sum(
            p.images if isinstance(p, Written) else history.images(shift + p.start, shift + p.end)
            for p in self.pieces()
        )

    def can_fold_media(self) -> bool:
        """Whether there are media, and no signed thinking that an edit before it would void."""
        history = self.request.history
        return history.has_media() and not any(entry.signed for entry in history.entries[self.end :])

    def can_be_summarized(self, end: int) -> bool:
        """Whether a summarizer may see this prompt as it is. Images and cancelled calls are kept from one."""
        history = self.request.history
        return not history.has_media(end) and not any(e.cancelled for e in history.entries[self.end : end])

    def message_count(self) -> int:
        count = sum(piece.end - piece.start if isinstance(piece, Kept) else 1 for piece in self.pieces())
        return self.request.history.leading + count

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
        if not self.checkpoint:
            return request.compose(None, changes)
        items = request.wire.arrange(request, self.items())
        return request.compose(
            [*items, request.trigger] if request.trigger else items, self._changes(changes)
        )

    def body_with_instruction(self, end: int, instruction: str, changes: dict[str, object]) -> bytes:
        """The prompt as it was sent when the history ended at `end`, with a question added."""
        request = self.request
        if end > self.end:
            markers = request.history.entries[end - 1].cache_markers
            items = [*self.items(end - 1), Item(request.history.raw(end - 1), markers)]
        else:
            items = self.items(end)
        return request.compose(
            request.wire.with_question(request, items, instruction), self._changes(changes)
        )

    def _changes(self, changes: dict[str, object] | None) -> dict[str, object]:
        names = self.layout.loaded_tools
        return (self.request.wire.loading_changes(self.request, names) if names else {}) | (changes or {})


def tokens_of(request: Request, pieces: list[Piece]) -> int:
    history, shift = request.history, request.history.leading
    return request.fixed_tokens + sum(
        piece.tokens if isinstance(piece, Written) else history.tokens(shift + piece.start, shift + piece.end)
        for piece in pieces
    )
