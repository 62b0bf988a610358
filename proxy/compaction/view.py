"""A request as the provider is to see it: a checkpoint in place of a prefix, and the rest untouched."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest

import msgspec
from msgspec.structs import replace

from proxy import jsonio
from proxy.compaction import wording
from proxy.compaction.records import CheckpointRecord
from proxy.history.entry import Entry, counted_text, overhead_tokens
from proxy.history.message import Part
from proxy.history.sources import Step
from proxy.history.tokens import Count
from proxy.history.turn import step_text
from proxy.text import fenced
from proxy.wire.base import Item, Wire
from proxy.wire.request import Request

_ADDED_BYTES = 128  # room for a cache marker, or for asking a stream for its usage
_ROOMIER = 1.5  # a limit is learned only roughly, and a checkpoint must outlast a small correction


class Kept(msgspec.Struct, tag="kept", frozen=True):
    """Messages that are forwarded as the client sends them. Positions leave out the leading system text."""

    start: int
    end: int


class Written(msgspec.Struct, tag="written", frozen=True):
    """A message that Pleat wrote, in the conversation's wire format."""

    raw: bytes
    tokens: int
    images: int = 0
    joins: bool = False
    """It is sent as the end of the user's message before it."""
    is_chapter: bool = False
    """It records a stretch of turns, and the next checkpoint may keep it as it is."""

    @classmethod
    def of(cls, raw: bytes, wire: Wire, count: Count) -> "Written":
        message = wire.decode(jsonio.loads(raw))
        images = sum(media.is_image for media in message.media)
        return cls(raw, overhead_tokens(message) + count(counted_text(message)), images)

    def in_place_of(self, piece: "Piece") -> "Written":
        """This message, with the part that `piece` has in the prompt."""
        if isinstance(piece, Kept):
            return self
        return replace(self, joins=piece.joins, is_chapter=piece.is_chapter)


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
    least_tokens: int = 0
    """What it holds beyond the opening that no checkpoint could leave out."""
    model: str = ""
    limit_tokens: int = 0
    """The limit of that model's which called for it, if one did."""
    for_money: bool = False
    """It shows whole all the gathered material that its summary has not read."""

    def suits(self, model: str, window_tokens: int | None, limit_tokens: int | None) -> bool:
        """Whether it serves a call with these limits. With much more room, the call gets more to see."""
        if self.squeezed_for_tokens and (window_tokens or math.inf) >= _ROOMIER * self.squeezed_for_tokens:
            return False
        is_roomier = self.limit_tokens and (limit_tokens or math.inf) >= _ROOMIER * self.limit_tokens
        return model == self.model or not is_roomier

    @property
    def made_for_tokens(self) -> int:
        """What tells it from a checkpoint of the same history for another limit."""
        return self.squeezed_for_tokens or self.limit_tokens

    @property
    def chapters(self) -> list[Piece]:
        """The pieces up to the last chapter."""
        ends = [
            at for at, piece in enumerate(self.pieces, 1) if isinstance(piece, Written) and piece.is_chapter
        ]
        return self.pieces[: max(ends, default=0)]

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
        return cls(replace(record, text="", layout=b""), layout)

    @property
    def size_bytes(self) -> int:
        pieces = sum(len(piece.raw) if isinstance(piece, Written) else 100 for piece in self.layout.pieces)
        record, words = self.record, self.record.details.words
        return pieces + sum(map(sys.getsizeof, [record.summary, record.digest, words.task, *words.later]))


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

    @property
    def folded_end(self) -> int:
        return self.request.history.leading + self.layout.folded_end

    @property
    def least_tokens(self) -> int:
        """The part of the prompt that no compaction removes, the newest turn apart."""
        return self.request.standing_tokens + self.layout.least_tokens

    @property
    def cached_tokens(self) -> int:
        """The start of the prompt that its compaction left alone: the opening, and any earlier chapters."""
        earlier = replace(self.layout, pieces=self.layout.chapters[:-1]).chapters
        return max(self.request.standing_tokens, tokens_of(self.request, earlier))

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
        pieces = self.pieces()
        kept = sum(piece.end - piece.start for piece in pieces if isinstance(piece, Kept))
        written = [piece for piece in pieces if isinstance(piece, Written) and not piece.joins]
        return self.request.history.leading + kept + len(written)

    def texts(self, pieces: list[Piece] | None = None) -> Iterator[str]:
        """All the text that the prompt shows, or these pieces of it, the system text apart."""
        history, wire = self.request.history, self.request.wire
        for piece in self.pieces() if pieces is None else pieces:
            if isinstance(piece, Written):
                messages = [wire.decode(jsonio.loads(piece.raw))]
            else:
                messages = [history.message(history.leading + at) for at in range(piece.start, piece.end)]
            for message in messages:
                yield counted_text(message)
                yield from (call.arguments.replace("\\n", "\n").replace('\\"', '"') for call in message.calls)

    def items(self, end: int | None = None) -> list[Item]:
        history, pieces = self.request.history, self.pieces(end)
        items = [self._item(0, history.leading)] if history.leading else []
        for piece, following in zip_longest(pieces, pieces[1:]):
            if isinstance(piece, Written):
                items.append(Item(piece.raw, written=True, joins=piece.joins, lasts=piece.is_chapter))
                continue
            start, stop = history.leading + piece.start, history.leading + piece.end
            if isinstance(following, Written):  # the last message may be joined or marked, so it stands alone
                items += [self._item(start, stop - 1)] if stop - 1 > start else []
                items.append(self._item(stop - 1, stop, lasts=stop == history.opening_end))
            elif stop > start:
                items.append(self._item(start, stop))
        return items

    def _item(self, start: int, stop: int, *, lasts: bool = False) -> Item:
        history = self.request.history
        markers = tuple(marker for entry in history.entries[start:stop] for marker in entry.cache_markers)
        return Item(self.raw(start, stop), markers, lasts=lasts)

    def raw(self, start: int, stop: int) -> bytes:
        """Kept messages as they are forwarded: as sent, but for results whose calls are folded."""
        history, raws = self.request.history, []
        late = history.late_positions(start, stop) if self.checkpoint else []
        called = {name for entry in self.kept_entries() for name in entry.call_ids} if late else set()
        for at in late:
            raws += [history.raw(start, at)] if at > start else []
            raws.append(self._with_late_results_as_text(at, set(history.entries[at].result_ids) - called))
            start = at + 1
        return b",".join([*raws, history.raw(start, stop)] if stop > start else raws)

    def _with_late_results_as_text(self, at: int, call_ids: set[str]) -> bytes:
        history, number = self.request.history, self.request.history.turns_before(at + 1)
        parts: dict[str, list[Part]] = {}
        for result in history.message(at).results:
            if result.call_id in call_ids:
                steps = history.turns(number, number + 1)[0].all_steps
                call = next((s.call for s in steps if s.call and s.call.id == result.call_id), None)
                text = fenced(wording.LATE_RESULT, step_text(Step(call, result)))
                parts.setdefault(result.call_id, []).extend([text, *result.media])
        return self.request.wire.with_results_replaced(history.raw(at), parts) if parts else history.raw(at)

    def kept_entries(self) -> list[Entry]:
        """The client's messages that the prompt holds, without the leading system text."""
        entries, shift = self.request.history.entries, self.request.history.leading
        kept = (piece for piece in self.pieces() if isinstance(piece, Kept))
        return list(chain.from_iterable(entries[shift + piece.start : shift + piece.end] for piece in kept))

    def body(self, changes: dict[str, object] | None = None, *, bills_writes: bool = False) -> bytes:
        request = self.request
        if not self.checkpoint:
            return request.compose(None, changes)
        items = request.wire.arrange(request, self.items(), bills_writes=bills_writes)
        return request.compose(
            [*items, request.trigger] if request.trigger else items, self._changes(changes)
        )

    def body_with_instruction(self, end: int, instruction: str, changes: dict[str, object]) -> bytes:
        """The prompt as it was sent when the history ended at `end`, with a question added."""
        request = self.request
        items = [*self.items(end - 1), self._item(end - 1, end)] if end > self.end else self.items(end)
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


class Increment(msgspec.Struct, frozen=True):
    """The layout of a `recall` record: what it adds to its base."""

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
