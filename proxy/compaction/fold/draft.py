"""Write out a checkpoint's messages, once what they hold has been chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from proxy import jsonio
from proxy.compaction.checkpoint.view import Kept, Piece, Written
from proxy.compaction.fold import tuning, wording
from proxy.compaction.fold.digest import Digest
from proxy.compaction.fold.instructions import Instructions
from proxy.compaction.fold.shells import has_shell
from proxy.compaction.fold.user_words import UserWords, words_tokens
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.history.flatten import turn_text
from proxy.history.message import Media, Message, Part, Role
from proxy.history.sources import Segment, Source
from proxy.history.turn import Turn
from proxy.store.records import QuotedWords
from proxy.text.clipping import clip_tokens
from proxy.text.fence import fenced, fenced_in_parts, is_fenced
from proxy.wire.request import Request


@dataclass(frozen=True, slots=True)
class DraftSpec:
    """What a checkpoint is to hold, and how far its texts are clipped."""

    first_kept: int
    """The turns before this one are folded."""
    untouched: int
    """The turns from this one on are forwarded as they were sent."""
    words: UserWords
    instructions: Instructions = field(default_factory=Instructions)
    summary: str = ""
    summary_turns: int = 0
    digest: Digest = field(default_factory=Digest)
    plain: bool = False
    """No reply and no unknown item stays as it was sent."""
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
    loaded_tools: list[str] = field(default_factory=list)
    """Tools that a search had loaded, in a turn that is no longer there as sent."""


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
        self._after_user: list[int] = []  # system messages that wait for the end of the user's
        self._as_sent = self._instructions_as_sent()

    def write(self) -> Draft:
        turns, spec = self._turns, self._spec
        self._opening(turns[0])
        if spec.first_kept > 1:
            self._checkpoint()
        for turn in turns[spec.first_kept : spec.untouched]:
            self._rewritten(turn)
        self._flush()
        self._draft.end = turns[spec.untouched - 1].end
        loaded = (name for entry in self._history.entries[: self._draft.end] for name in entry.loads)
        self._draft.loaded_tools = list(dict.fromkeys(loaded))
        if spec.output_cap_tokens is not None:
            for at in range(self._draft.end, len(self._history)):
                self._keep(at)
            self._draft.end = len(self._history)
        return self._draft

    def _instructions_as_sent(self) -> set[int]:
        """The system messages that hold nothing but instructions to be shown. They keep their role."""
        shown = [one for one in self._spec.instructions.shown if one.form == "system"]
        return {
            one.at
            for one in shown
            if all(other in shown for other in self._turns[one.turn].segments if other.at == one.at)
        }

    def _opening(self, opening: Turn) -> None:
        """Add the opening, and the messages of later turns that outlive them."""
        history, spec = self._history, self._spec
        items = [s for turn in self._turns[: spec.untouched] for s in turn.segments if s.form == "item"]
        # Without a reply to stand before, the opening stays as it is.
        moved = {
            s.at
            for s in items
            if s.turn or (len(self._turns) > 1 and opening.messages[s.at].role is Role.SYSTEM)
        }
        lasting = {s.at for s in items if s.source is Source.INSTRUCTION and s.at in moved} | self._as_sent
        lasting |= {at for at in range(self._turns[spec.untouched - 1].end) if history.entries[at].loads}
        own = [at for at in range(history.leading, opening.end) if at not in moved]
        if spec.plain:
            lasting = {at for at in lasting if history.entries[at].role is not Role.OTHER}
        if self._wire.system_follows_user:
            lasting |= {at for at in own if history.entries[at].role is Role.SYSTEM}
            own = [at for at in own if at not in lasting]
        joins = bool(own) and opening.messages[own[-1]].role is Role.USER
        joins = (
            joins
            and not opening.messages[own[-1]].results
            and (self._wire.system_follows_user or not lasting)
        )
        for at in own[: len(own) - joins]:
            if self._is_echoed_checkpoint(at):
                self._write(self._wire.with_texts_rewritten(history.raw(at), self._without_record))
            elif opening.messages[at].role is Role.USER and not spec.with_media:
                self._join(at)
                self._flush()
            else:
                self._keep(at)
        self._after_user = sorted(at for at in lasting if at >= history.leading)
        if not self._wire.system_follows_user:
            self._keep_lasting()
        if joins:
            self._join(own[-1])

    def _is_echoed_checkpoint(self, at: int) -> bool:
        """Whether this is an earlier checkpoint. A provider's own compaction returns every user message."""
        message, *later = self._turns[0].messages[at:]
        return wording.OPENS_CHECKPOINT in message.text and any(one.role is Role.OTHER for one in later)

    def _without_record(self, text: str) -> str:
        """A part of such a checkpoint. Only the user's words and instructions stay, or each would add up."""
        outdated = is_fenced(text) or text.startswith(wording.OPENS_CHECKPOINT)
        return wording.SUMMARIZED_SINCE if outdated else self._clip_words(text)

    def _join(self, at: int) -> None:
        """Begin a user's message with one of the opening."""
        message = self._turns[0].messages[at]
        self._add(*([f"[{message.name} wrote:]"] if message.name else []), *self._parts_of(message, 0))
        self._sole = at if self._spec.with_media else None

    def _keep_lasting(self) -> None:
        """Add the waiting system messages, settings and tool definitions, in a form that is valid here."""
        history = self._history
        last_of_each = {history.entries[at].fingerprint: at for at in self._after_user}
        positions = {history.raw(at): at for at in sorted(last_of_each.values())}
        before = history.raw(history.leading - 1) if history.leading and not self._draft.pieces else b""
        for raw in self._wire.lasting_items(list(positions), before):
            if raw in positions:
                self._keep(positions[raw])
            else:
                self._write(raw)
        self._after_user = []

    def _checkpoint(self) -> None:
        """Add what stands in for the folded turns."""
        spec, words = self._spec, self._spec.words
        can_unfold = has_shell(self._request, self._turns)
        self._add(wording.introduction(spec.first_kept - 1, words.left_out, can_unfold=can_unfold))
        for instruction in spec.instructions.shown:
            if instruction.turn < spec.first_kept and instruction.at not in self._as_sent:
                self._quote([instruction])
        self._add(*(wording.not_shown(one, can_unfold=can_unfold) for one in spec.instructions.named))
        if spec.summary:
            self._add(fenced(wording.summary_title(spec.summary_turns), spec.summary))
        self._outline()
        if pins := [self._clip_words(pin) for pin in words.pins]:
            self._add(wording.PINS, *pins)
        if spec.digest.details:
            self._add(fenced(wording.DETAILS, spec.digest.details))
        if words.latest and self._count(spec.digest.details) > tuning.BURYING_TOKENS:
            if words_tokens(words.latest, self._count) <= tuning.REPEATED_TOKENS:
                self._quote([said for said in words.latest if said.text], latest=True)
            else:
                self._add(wording.latest_is_above(words.latest[0].turn))
        kept = [said for turn in self._turns[spec.first_kept : spec.untouched] for said in turn.user_words]
        task = [self._clip_words(said.text) for said in (*self._turns[0].user_words, *words.task)]
        later = [self._clip_words(said.text) for said in (*words.shown, *kept) if said not in words.task]
        self._draft.words = QuotedWords(
            "\n\n".join(filter(None, task)), [*filter(None, later), *pins], words.left_out
        )

    def _outline(self) -> None:
        """Add the outline. The user's words stand in their places, but outside its fences."""
        words = self._spec.words
        entries: list[tuple[int, str | Segment]] = [*self._spec.digest.outline]
        entries += [(said.turn, said) for said in words.shown]
        entries.sort(key=lambda entry: entry[0])
        runs = [[e for _, e in run] for _, run in groupby(entries, lambda entry: isinstance(entry[1], str))]
        stretches = ["\n".join(map(str, run)) for run in runs if isinstance(run[0], str)]
        fences = iter(fenced_in_parts(wording.OUTLINE, stretches))
        for run in runs:
            if isinstance(run[0], str):
                self._add(next(fences))
            for _, said in groupby((one for one in run if isinstance(one, Segment)), lambda one: one.turn):
                self._quote(together := list(said), latest=together[0] in words.latest)

    def _rewritten(self, turn: Turn) -> None:
        """Add a kept turn that cannot stay as sent: with its tool calls as text, and without thinking."""
        spec, newest = self._spec, turn is self._turns[-1]
        if turn.all_steps:
            self._flattened.append(turn_text(turn, self._clip_output, with_notes=newest))
            if newest and spec.with_media:
                self._add(*(m for s in turn.steps if s.result for m in s.result.media if not m.loads))
        elif any(message.signed for message in turn.messages) or spec.plain:
            if turn.prose.strip():
                self._flush()
                self._write(jsonio.dumps(self._wire.assistant_message(self._clip_output(turn.prose))))
        else:
            self._flush()
            for at, message in enumerate(turn.messages, turn.start):
                if message.role is Role.ASSISTANT:
                    self._keep(at)
        for at, found in groupby(turn.segments, lambda segment: segment.at):
            self._beside(turn, at, list(found))

    def _beside(self, turn: Turn, at: int, segments: list[Segment]) -> None:
        """Add what one message of a rewritten turn holds beside output. Only the newest keeps its notes."""
        message, newest = turn.messages[at - turn.start], turn is self._turns[-1]
        wanted = [s for s in segments if s.source is Source.USER or s in self._spec.instructions.shown]
        if at in self._as_sent or message.role is Role.OTHER:
            return
        if message.role is Role.SYSTEM and newest:
            answered = any(m.role in (Role.USER, Role.TOOL) for m in turn.messages[at - turn.start :])
            if not (message.expires and answered) and at not in self._after_user and not message.setting:
                self._after_user.append(at)
        elif message.role is Role.USER and not (message.results or self._parts or self._flattened):
            # It answers plain dialogue, and roles must alternate whatever it holds.
            self._add(*self._parts_of(message, turn.number))
            self._sole = at if self._spec.with_media else None
        elif newest:
            shown = [s for s in segments if s in wanted or not s.tool or s.source is Source.INSTRUCTION]
            self._quote(shown, latest=True)
        else:
            self._quote(wanted, latest=not any(later.user_words for later in self._turns[turn.number + 1 :]))

    def _quote(self, segments: Sequence[Segment], *, latest: bool = False) -> None:
        """Add segments under their labels. The latest message is whole, with its notes and its media."""
        previous_label = previous_part = ""
        for segment in segments:
            beside = (s for s in self._turns[segment.turn].segments if s.part == segment.part)
            whole = latest and segment.part and not segment.origin and not segment.question
            whole = whole and segment.text in segment.part and all(not s.slot for s in beside)
            if whole and segment.part == previous_part:
                continue
            quoted = segment.source in (Source.USER, Source.INSTRUCTION)
            label = (
                wording.label(segment, latest=latest and not segment.tool) if quoted else wording.CLIENT_NOTE
            )
            lines = [label] * (label != previous_label)
            lines += [wording.asked(segment, self._clip_words(segment.question))] if segment.question else []
            text = segment.part if whole else segment.text
            lines.append(self._clip_words(text) if quoted or whole else self._clip_output(text))
            self._add("\n".join(lines), *(self._media(m, segment.turn, shown=latest) for m in segment.media))
            previous_label, previous_part = label, segment.part

    def _parts_of(self, message: Message, turn: int) -> list[Part]:
        return [self._clip_words(p) if isinstance(p, str) else self._media(p, turn) for p in message.parts]

    def _media(self, media: Media, turn: int, *, shown: bool = True) -> Part:
        return media if shown and self._spec.with_media else wording.media_mark(media.kind, turn)

    def _add(self, *parts: Part) -> None:
        """Add parts to the user message that is being gathered."""
        if parts and self._flattened:
            self._parts.append(fenced(wording.RECENT_TURNS, "\n\n".join(self._flattened)))
            self._flattened = []
        self._parts += parts
        self._sole = None if parts else self._sole

    def _flush(self) -> None:
        """End the user message that is being gathered."""
        if self._flattened:
            self._add(wording.END_OF_RECORD)
        parts = [part for part in self._parts if isinstance(part, Media) or part.strip()]
        if self._spec.message_cap_tokens is not None and parts:
            whole = "\n\n".join(part for part in parts if isinstance(part, str))
            parts = [clip_tokens(whole, self._spec.message_cap_tokens, self._count)]
        if self._sole is not None:
            self._keep(self._sole)
        elif parts:
            self._write(jsonio.dumps(self._wire.user_message(parts)))
        if self._parts:
            self._keep_lasting()
        self._parts, self._sole = [], None

    def _keep(self, at: int) -> None:
        """Add one of the client's messages as it was sent, unless it is too long or sets an ended mode."""
        history, spec = self._history, self._spec
        turn = self._turns[history.turns_before(at + 1)]
        lasting = [s for s in turn.segments if s.at == at and s.source in (Source.USER, Source.INSTRUCTION)]
        protected = bool(lasting) or not turn.number
        with_results = bool(history.entries[at].result_ids)
        cap = spec.words_cap_tokens if protected and not with_results else spec.output_cap_tokens
        ends_mode = any(mode.at == at for mode in spec.instructions.ended)
        if ends_mode or (cap is not None and history.entries[at].tokens > cap):

            def rewrite(text: str) -> str:
                spared = not turn.number or any(s.text and s.text in text for s in lasting)
                return self._clip_words(text) if spared else self._clip_output(text)

            self._write(self._wire.with_texts_rewritten(history.raw(at), rewrite))
            return
        pieces, at = self._draft.pieces, at - history.leading
        if pieces and isinstance(last := pieces[-1], Kept) and last.end == at:
            pieces[-1] = Kept(last.start, at + 1)
        else:
            pieces.append(Kept(at, at + 1))

    def _write(self, raw: bytes) -> None:
        """Add a message of Pleat's making."""
        self._draft.pieces.append(Written.of(raw, self._wire, self._count))
        self._draft.texts.append(counted_text(self._wire.decode(jsonio.loads(raw))))

    def _clip_output(self, text: str) -> str:
        return clip_tokens(text, self._spec.output_cap_tokens, self._count)

    def _clip_words(self, text: str) -> str:
        for mode in self._spec.instructions.ended:
            text = text.replace(mode.text, wording.MODE_ENDED)
        return clip_tokens(text, self._spec.words_cap_tokens, self._count)
