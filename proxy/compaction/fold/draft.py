"""Write out a checkpoint's messages, once what they hold has been chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from proxy import jsonio
from proxy.compaction.checkpoint.view import Kept, Piece, Written
from proxy.compaction.fold.cuts import untouched_from
from proxy.compaction.fold.digest import Digest
from proxy.compaction.fold.user_words import UserWords
from proxy.history.counting import Count
from proxy.history.entry import counted_text, overhead_tokens
from proxy.history.flatten import turn_text
from proxy.history.message import Media, Message, Part, Role
from proxy.history.turn import Turn
from proxy.store.records import QuotedWords
from proxy.text.clipping import clip_tokens
from proxy.text.fence import fenced
from proxy.wire.request import Request

_LATEST_WORDS = "[The user's latest message so far, from turn {turn}.]"
_INTRODUCTION = (
    "[Pleat: the conversation began as above. To save space, {span} been replaced by what follows. "
    "Carry on from the latest turn and the user's latest message, and call tools as usual.]"
)


@dataclass(frozen=True, slots=True)
class DraftSpec:
    """What a checkpoint is to hold, and how far its texts are clipped."""

    first_kept: int
    """The turns before this one are folded."""
    flatten: str
    """A value of `flatten_tool_calls`, or `everything` to keep no reply or unknown item as it was sent."""
    words: UserWords
    summary: str = ""
    digest: Digest = field(default_factory=Digest)
    output_cap_tokens: int | None = None
    """Longer results, replies and arguments are clipped."""
    words_cap_tokens: int | None = None
    message_cap_tokens: int | None = None
    """The last resort, for a message made of very many small things."""
    with_media: bool = True


@dataclass(slots=True)
class Draft:
    """A checkpoint's messages: those that Pleat wrote, and the places of those that stay as sent."""

    pieces: list[Piece] = field(default_factory=list)
    end: int = 0
    """The pieces stand for the history up to this position."""
    texts: list[str] = field(default_factory=list)
    """Everything in the messages that Pleat wrote."""
    words: QuotedWords = field(default_factory=QuotedWords)


def write_draft(request: Request, turns: Sequence[Turn], spec: DraftSpec, count: Count) -> Draft:
    return _DraftWriter(request, turns, spec, count).write()


class _DraftWriter:
    """Writes one draft. Text in the user's role is gathered until a reply comes, so roles alternate."""

    def __init__(self, request: Request, turns: Sequence[Turn], spec: DraftSpec, count: Count) -> None:
        self._request, self._wire, self._history = request, request.wire, request.history
        self._turns, self._spec, self._count = turns, spec, count
        self._draft = Draft()
        self._parts: list[Part] = []
        self._sole: int | None = None  # the position of the one message that the parts came from
        self._flattened: list[str] = []  # tool turns that wait to be fenced together
        self._quoted: list[str] = []  # the user's words so far, as they were written out
        self._lasting: list[tuple[int, Message]] = []

    def write(self) -> Draft:
        turns, spec = self._turns, self._spec
        untouched = untouched_from(turns, spec.first_kept, spec.flatten)
        self._lasting = self._lasting_messages(turns[:untouched])
        self._opening(turns[0])
        for said in spec.words.task:
            self._add(*self._quote(said.message))
        task, self._quoted = "\n\n".join(self._quoted), []
        if spec.first_kept > 1:
            self._checkpoint()
        for turn in turns[spec.first_kept : untouched]:
            self._rewritten(turn, newest=turn is turns[-1])
        self._flush()
        if spec.first_kept > 1:
            self._draft.words = QuotedWords(task, self._quoted, spec.words.left_out)
        self._draft.end = turns[untouched - 1].end
        if spec.output_cap_tokens is not None:
            for turn in turns[untouched:]:
                for at, message in enumerate(turn.messages, turn.start):
                    self._keep(at, message)
            self._draft.end = len(self._history)
        return self._draft

    def _lasting_messages(self, turns: Sequence[Turn]) -> list[tuple[int, Message]]:
        """The instructions and unknown items, which outlive their turns. Of several alike, the last."""
        roles = (Role.SYSTEM,) if self._spec.flatten == "everything" else (Role.SYSTEM, Role.OTHER)
        start = self._history.leading if self._wire.system_follows_user else turns[0].end
        found = {
            self._history.entries[at].fingerprint: (at, message)
            for turn in turns
            for at, message in enumerate(turn.messages, turn.start)
            if at >= start and message.role in roles
        }
        return sorted(found.values(), key=lambda pair: pair[0])

    def _opening(self, opening: Turn) -> None:
        messages = list(enumerate(opening.messages))[self._history.leading :]
        if self._wire.system_follows_user:
            messages = [(at, message) for at, message in messages if message.role is not Role.SYSTEM]
        else:
            messages, self._lasting = messages + self._lasting, []
        for at, message in messages:
            joins = at == messages[-1][0] and message.role is Role.USER and not message.results
            if joins or (message.role is Role.USER and not self._spec.with_media):
                self._flush()
                self._user(at, message)
            else:
                self._keep(at, message)

    def _checkpoint(self) -> None:
        """Add what stands in for the folded turns."""
        spec, words, last = self._spec, self._spec.words, self._spec.first_kept - 1
        self._add(_INTRODUCTION.format(span=f"turns 1 to {last} have" if last > 1 else "turn 1 has"))
        if words.earlier:
            more = f" ({words.left_out} more are left out)" if words.left_out else ""
            self._add(f"[The user's earlier messages, in order{more}. Their rules still hold.]")
            self._add(*(f"[user, turn {said.turn_number}]\n{said.text}" for said in words.earlier))
        pins = [self._clip_words(pin) for pin in words.pins]
        if pins:
            self._add("[The user pinned these words.]", *pins)
        self._quoted += [*(said.text for said in words.earlier), *pins]
        if spec.summary:
            self._add(fenced("A summary of the work so far", spec.summary))
        if spec.digest.text:
            self._add(fenced("Exact details from those turns", spec.digest.text))
        for said in words.latest:
            self._add(_LATEST_WORDS.format(turn=said.turn_number), *self._quote(said.message))

    def _rewritten(self, turn: Turn, *, newest: bool) -> None:
        """Add a kept turn that cannot stay as sent: with its tool calls as text, and without thinking."""
        positions = list(enumerate(turn.messages, turn.start))
        if turn.all_steps:
            self._flattened.append(turn_text(turn, self._clip_output))
            if newest and self._spec.with_media:
                self._add(*(media for step in turn.steps if step.result for media in step.result.media))
        elif any(message.signed for message in turn.messages) or self._spec.flatten == "everything":
            if turn.prose.strip():
                self._flush()
                self._write(jsonio.dumps(self._wire.assistant_message(self._clip_output(turn.prose))))
        else:
            self._flush()
            for at, message in positions:
                if message.role is Role.ASSISTANT:
                    self._keep(at, message)
        for at, message in positions:
            if any(message is spoken for spoken in turn.user_messages):
                self._user(at, message)

    def _user(self, at: int, message: Message) -> None:
        alone = not self._parts and not self._flattened and not message.results and self._spec.with_media
        if not alone and (self._parts or self._flattened):
            self._add("[The user wrote:]")
        self._add(*self._quote(message))
        self._sole = at if alone else None

    def _quote(self, message: Message) -> list[Part]:
        """The parts of a user's message, clipped. Its text is noted among the quoted words."""
        parts = [self._clip_words(p) if isinstance(p, str) else self._media(p) for p in message.parts]
        if text := "\n".join(part for part in parts if isinstance(part, str)).strip():
            self._quoted.append(text)
        return parts

    def _media(self, media: Media) -> Part:
        return media if self._spec.with_media else f"[{media.kind} clipped by Pleat]"

    def _add(self, *parts: Part) -> None:
        """Add parts to the user message that is being gathered."""
        if parts and self._flattened:
            self._parts.append(fenced("Recent turns with their tool calls", "\n\n".join(self._flattened)))
            self._flattened = []
        self._parts += parts
        self._sole = None if parts else self._sole

    def _flush(self) -> None:
        """End the user message that is being gathered."""
        if self._flattened:
            self._add("[End of the record. Carry on from there.]")
        parts = [part for part in self._parts if isinstance(part, Media) or part.strip()]
        if self._spec.message_cap_tokens is not None and parts:
            whole = "\n\n".join(part for part in parts if isinstance(part, str))
            parts = [clip_tokens(whole, self._spec.message_cap_tokens, self._count)]
        if self._sole is not None:
            self._keep(self._sole, self._history.message(self._sole))
        elif parts:
            self._write(jsonio.dumps(self._wire.user_message(parts)))
        if self._parts:
            for at, message in self._lasting:
                self._keep(at, message)
            self._lasting = []
        self._parts, self._sole = [], None

    def _keep(self, at: int, message: Message) -> None:
        """Add one of the client's messages as it was sent, or clipped if it is over its cap."""
        is_protected = message.role is not Role.ASSISTANT and (
            at < self._turns[0].end
            or not self._history.entries[at].is_tool_output
            or bool(message.results and message.parts)
        )
        cap = (
            self._spec.words_cap_tokens
            if is_protected and not message.results
            else self._spec.output_cap_tokens
        )
        if cap is not None and self._history.entries[at].tokens > cap:
            raw = self._history.raw(at)
            spared = {part for part in message.parts if isinstance(part, str)} if is_protected else ()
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
        """Add a message of Pleat's making."""
        message = self._wire.decode(jsonio.loads(raw))
        text = counted_text(message)
        self._draft.pieces.append(Written(raw, overhead_tokens(message) + self._count(text)))
        self._draft.texts.append(text)

    def _clip_output(self, text: str) -> str:
        return clip_tokens(text, self._spec.output_cap_tokens, self._count)

    def _clip_words(self, text: str) -> str:
        return clip_tokens(text, self._spec.words_cap_tokens, self._count)
