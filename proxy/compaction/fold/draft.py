"""Write out a checkpoint's messages, once its shape has been chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from proxy import jsonio
from proxy.compaction.checkpoint.view import Kept, Piece, Written
from proxy.compaction.fold.cuts import untouched_from
from proxy.compaction.fold.user_words import UserWords
from proxy.history.counting import Count
from proxy.history.entry import counted_text, overhead_tokens
from proxy.history.flatten import fenced, turn_text
from proxy.history.message import Media, Message, Part, Role
from proxy.history.turn import Turn
from proxy.text.clipping import clip_tokens
from proxy.wire.request import Request

INTRODUCTION_START = "[Pleat: the conversation began as above."
LATEST_WORDS = "[The user's latest message so far, from turn {turn}.]"
_INTRODUCTION = INTRODUCTION_START + (
    " To save space, {span} been replaced by what follows. "
    "Carry on from the latest turn and the user's latest message, and call tools as usual.]"
)


@dataclass(frozen=True, slots=True)
class Shape:
    first_kept: int
    """The turns before this one are folded."""
    flatten: str
    """A value of `flatten_tool_calls`, or `everything` to keep no reply or unknown item as it was sent."""
    words: UserWords
    summary: str = ""
    digest: str = ""
    output_cap_tokens: int | None = None
    """Longer results, replies and arguments are clipped."""
    words_cap_tokens: int | None = None
    message_cap_tokens: int | None = None
    """The last resort, for a message made of very many small things."""
    with_media: bool = True


@dataclass(slots=True)
class Draft:
    pieces: list[Piece] = field(default_factory=list)
    end: int = 0
    """The pieces stand for the history up to this position."""
    texts: list[str] = field(default_factory=list)
    """Everything in the messages that Pleat wrote."""


def write_draft(request: Request, turns: Sequence[Turn], shape: Shape, count: Count) -> Draft:
    return _Writer(request, turns, shape, count).write()


class _Writer:
    """Gathers all that is to be said in the user's role until a reply comes between, so roles alternate."""

    def __init__(self, request: Request, turns: Sequence[Turn], shape: Shape, count: Count) -> None:
        self._request, self._wire, self._history = request, request.wire, request.history
        self._turns, self._shape, self._count = turns, shape, count
        self._draft = Draft()
        self._parts: list[Part] = []
        self._sole: int | None = None  # the position of the one message that the parts came from
        self._records: list[str] = []
        self._carried: list[tuple[int, Message]] = []

    def write(self) -> Draft:
        turns, shape = self._turns, self._shape
        untouched = untouched_from(turns, shape.first_kept, shape.flatten)
        self._carried = self._to_carry(turns[:untouched])
        self._opening(turns[0])
        if shape.first_kept > 1:
            self._checkpoint()
        for turn in turns[shape.first_kept : untouched]:
            self._rewritten(turn, newest=turn is turns[-1])
        self._close()
        self._draft.end = turns[untouched - 1].end
        if shape.output_cap_tokens is not None:
            for turn in turns[untouched:]:
                for at, message in enumerate(turn.messages, turn.start):
                    self._keep(at, message)
            self._draft.end = len(self._history)
        return self._draft

    def _to_carry(self, turns: Sequence[Turn]) -> list[tuple[int, Message]]:
        """Instructions and unknown items outlive their turns. Of several alike, the last is enough."""
        roles = (Role.SYSTEM,) if self._shape.flatten == "everything" else (Role.SYSTEM, Role.OTHER)
        start = self._history.leading if self._wire.system_follows_user else turns[0].end
        found = {
            self._history.entries[at].fingerprint: (at, message)
            for turn in turns
            for at, message in enumerate(turn.messages, turn.start)
            if at >= start and message.role in roles
        }
        return sorted(found.values(), key=lambda pair: pair[0])

    def _opening(self, opening: Turn) -> None:
        own = list(enumerate(opening.messages))[self._history.leading :]
        if self._wire.system_follows_user:
            own = [(at, message) for at, message in own if message.role is not Role.SYSTEM]
        else:
            own, self._carried = own + self._carried, []
        for at, message in own:
            joins = at == own[-1][0] and message.role is Role.USER and not message.results
            if joins or (message.role is Role.USER and not self._shape.with_media):
                self._close()
                self._user(at, message)
            else:
                self._keep(at, message)

    def _checkpoint(self) -> None:
        shape, words, last = self._shape, self._shape.words, self._shape.first_kept - 1
        for said in words.task:
            self._say(*self._words(said.message))
        self._say(_INTRODUCTION.format(span=f"turns 1 to {last} have" if last > 1 else "turn 1 has"))
        if words.earlier:
            more = f" ({words.left_out} more are left out)" if words.left_out else ""
            self._say(f"[The user's earlier messages, in order{more}. Their rules still hold.]")
            self._say(*(f"[user, turn {said.turn_number}]\n{said.text}" for said in words.earlier))
        if words.pins:
            self._say("[The user pinned these words.]", *(self._clip_words(pin) for pin in words.pins))
        if shape.summary:
            self._say(fenced("A summary of the work so far", shape.summary))
        if shape.digest:
            self._say(fenced("Exact details from those turns", shape.digest))
        for said in words.latest:
            self._say(LATEST_WORDS.format(turn=said.turn_number), *self._words(said.message))

    def _rewritten(self, turn: Turn, *, newest: bool) -> None:
        positions = list(enumerate(turn.messages, turn.start))
        if turn.all_steps:
            self._records.append(turn_text(turn, self._clip_output))
            if newest and self._shape.with_media:
                self._say(*(media for step in turn.steps if step.result for media in step.result.media))
        elif any(message.signed for message in turn.messages) or self._shape.flatten == "everything":
            if turn.prose.strip():
                self._close()
                self._write(jsonio.dumps(self._wire.assistant_message(self._clip_output(turn.prose))))
        else:
            self._close()
            for at, message in positions:
                if message.role is Role.ASSISTANT:
                    self._keep(at, message)
        for at, message in positions:
            if message.is_user_words:
                self._user(at, message)

    def _user(self, at: int, message: Message) -> None:
        alone = not self._parts and not self._records and not message.results and self._shape.with_media
        if not alone and (self._parts or self._records):
            self._say("[The user wrote:]")
        self._say(*self._words(message))
        self._sole = at if alone else None

    def _words(self, message: Message) -> list[Part]:
        return [self._clip_words(p) if isinstance(p, str) else self._media(p) for p in message.parts]

    def _media(self, media: Media) -> Part:
        return media if self._shape.with_media else f"[{media.kind} clipped by Pleat]"

    def _say(self, *parts: Part) -> None:
        if parts and self._records:
            self._parts.append(fenced("Recent turns with their tool calls", "\n\n".join(self._records)))
            self._records = []
        self._parts += parts
        self._sole = None if parts else self._sole

    def _close(self) -> None:
        if self._records:
            self._say("[End of the record. Carry on from there.]")
        parts = [part for part in self._parts if isinstance(part, Media) or part.strip()]
        if self._shape.message_cap_tokens is not None and parts:
            whole = "\n\n".join(part for part in parts if isinstance(part, str))
            parts = [clip_tokens(whole, self._shape.message_cap_tokens, self._count)]
        if self._sole is not None:
            self._keep(self._sole, self._history.message(self._sole))
        elif parts:
            self._write(jsonio.dumps(self._wire.user_message(parts)))
        if self._parts:
            for at, message in self._carried:
                self._keep(at, message)
            self._carried = []
        self._parts, self._sole = [], None

    def _keep(self, at: int, message: Message) -> None:
        own_words = message.role is Role.SYSTEM or message.is_user_words or at < self._turns[0].end
        cap = (
            self._shape.words_cap_tokens
            if own_words and not message.results
            else self._shape.output_cap_tokens
        )
        if cap is not None and self._history.entries[at].tokens > cap:
            raw = self._history.raw(at)
            spared = {part for part in message.parts if isinstance(part, str)} if own_words else ()
            self._write(
                self._wire.with_texts_rewritten(
                    raw, lambda text: self._clip_words(text) if text in spared else self._clip_output(text)
                )
            )
            return
        pieces, at = self._draft.pieces, at - self._history.leading
        if pieces and isinstance(last := pieces[-1], Kept) and last.end == at:
            pieces[-1] = Kept(last.start, at + 1)
        else:
            pieces.append(Kept(at, at + 1))

    def _write(self, raw: bytes) -> None:
        message = self._wire.decode(jsonio.loads(raw))
        text = counted_text(message)
        self._draft.pieces.append(Written(raw, overhead_tokens(message) + self._count(text)))
        self._draft.texts.append(text)

    def _clip_output(self, text: str) -> str:
        return clip_tokens(text, self._shape.output_cap_tokens, self._count)

    def _clip_words(self, text: str) -> str:
        return clip_tokens(text, self._shape.words_cap_tokens, self._count)
