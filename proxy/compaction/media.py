"""Put marks in place of a prompt's images and files, oldest first, until it is within the provider's caps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from proxy import jsonio
from proxy.compaction import wording
from proxy.compaction.limits import Sizes
from proxy.compaction.render import has_shell
from proxy.compaction.view import Kept, Piece, View, Written
from proxy.history.history import History
from proxy.history.message import Media
from proxy.history.tokens import Count

_MARK_BYTES = 150  # with the JSON around it


@dataclass(frozen=True, slots=True)
class FoldedMedia:
    """A prompt's pieces with fewer media."""

    pieces: list[Piece]
    end: int
    """The pieces stand for the history up to this position."""
    marks: list[str]


def fold_media(view: View, sizes: Sizes, keep_share: float, count: Count) -> FoldedMedia:
    """Fold the media of old turns, down to `keep_share` of the caps.

    The media of the task and of the newest turn go only if they are over a cap that the provider has
    confirmed. The view must hold no signed thinking: an edit would void it.
    """
    history, folder = view.request.history, _Folder(view, count)
    caps = (sizes.bytes_cap, sizes.images_cap)
    folder.fold([keep_share * cap.amount if cap else math.inf for cap in caps], old_only=True)
    folder.fold([cap.amount if cap and not cap.unverified else math.inf for cap in caps], old_only=False)

    # A checkpoint ends between turns, and is looked up by the history's root.
    end = max(view.end, history.turn_end(history.turns_before(max(folder.changed_end, history.root_end))))
    pieces: list[Piece] = []
    for piece, at in folder.messages:
        if at is not None and at >= end:
            break
        if (
            pieces
            and isinstance(piece, Kept)
            and isinstance(last := pieces[-1], Kept)
            and last.end == piece.start
        ):
            pieces[-1] = Kept(last.start, piece.end)
        else:
            pieces.append(piece)
    return FoldedMedia(pieces, end, folder.marks)


def media_bytes(view: View, start: int = 0) -> int:
    """The bytes that marks in place of a prompt's media would save, from position `start` on."""
    history, wire = view.request.history, view.request.wire
    if start:
        messages = [history.message(at) for at in range(start, len(history)) if history.entries[at].has_media]
    else:
        raws = [_raw(history, piece) for piece, _ in _one_by_one(view) if _has_media(history, piece)]
        messages = [wire.decode(jsonio.loads(raw)) for raw in raws]
    return sum(max(0, _size_bytes(item) - _MARK_BYTES) for message in messages for item in message.media)


class _Folder:
    """A prompt's messages, as their media are folded one by one."""

    def __init__(self, view: View, count: Count) -> None:
        self._wire, self._history, self._count = view.request.wire, view.request.history, count
        self._bytes, self._images = view.size_bytes(), view.images()
        self._can_unfold = has_shell(view.request)
        self._ends_in_writing = view.end == len(self._history)
        self.messages = list(_one_by_one(view))
        self.marks: list[str] = []
        self.changed_end = 0

    def fold(self, goals: list[float], *, old_only: bool) -> None:
        """Fold from the oldest on, until the bytes and the images are within these goals."""
        history = self._history
        for index, (piece, at) in enumerate(self.messages):
            # What has just been unfolded is as new as the turn that it is attached to.
            newest = self._ends_in_writing and index == len(self.messages) - 1
            if _has_media(history, piece) and not (old_only and newest) and self._is_over(goals):
                marks_before, mark = len(self.marks), partial(self._mark, goals, at, old_only)
                raw = self._wire.with_media_replaced(_raw(history, piece), mark)
                if len(self.marks) > marks_before:
                    self.messages[index] = (Written.of(raw, self._wire, self._count).in_place_of(piece), at)
                    self.changed_end = max(self.changed_end, 0 if at is None else at + 1)

    def _is_over(self, goals: list[float]) -> bool:
        return self._bytes > goals[0] or self._images > goals[1]

    def _mark(self, goals: list[float], at: int | None, old_only: bool, media: Media) -> str | None:
        """The mark for one image or file, or None if it may stay."""
        saved_bytes = _size_bytes(media) - _MARK_BYTES
        helps = (self._bytes > goals[0] and saved_bytes > 0) or (self._images > goals[1] and media.is_image)
        turn = self._history.turns_before((self._origin(media) if at is None else at) + 1) if helps else 0
        if not helps or (old_only and turn in (0, len(self._history.turn_starts))):
            return None
        self._bytes, self._images = self._bytes - saved_bytes, self._images - media.is_image
        self.marks.append(wording.media_left_out(media, turn, can_unfold=self._can_unfold))
        return self.marks[-1]

    def _origin(self, media: Media) -> int:
        """Where the history last holds an image that a message of Pleat's has taken over."""
        history = self._history
        holders = (at for at in reversed(range(len(history))) if history.entries[at].has_media)
        return next((at for at in holders if media in history.message(at).media), history.leading)


def _one_by_one(view: View) -> Iterator[tuple[Piece, int | None]]:
    """A piece for each message of the prompt, with its position if it is the client's own."""
    for piece in view.pieces():
        if isinstance(piece, Written):
            yield piece, None
        else:
            yield from (
                (Kept(at, at + 1), at + view.request.history.leading) for at in range(piece.start, piece.end)
            )


def _has_media(history: History, piece: Piece) -> bool:
    return (
        bool(piece.images)
        if isinstance(piece, Written)
        else history.entries[history.leading + piece.start].has_media
    )


def _raw(history: History, piece: Piece) -> bytes:
    return piece.raw if isinstance(piece, Written) else history.raw(history.leading + piece.start)


def _size_bytes(media: Media) -> int:
    return len(jsonio.dumps(media.part))
