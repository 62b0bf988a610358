"""Write out a checkpoint's messages, once what they hold has been chosen.

    the opening            as it was sent, so that it stays cached
    earlier chapters       as they were written, if the checkpoint only adds to them
    the chapter            instructions, summary, outline with the user's words, files
    the rest               the state and the kept turns, which the next checkpoint replaces
    the untouched turns

What is written is valid wherever the original was:

- Roles alternate. Text in the user's role is gathered until a reply comes, and after another message of the
  user's it is joined to that or parted from it by `wording.BRIDGE`.
- No call is parted from its result, and no signed thinking follows a change.
- System messages and settings that are still in force come straight after a message of the user's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from msgspec.structs import replace

from proxy import jsonio
from proxy.compaction import wording
from proxy.compaction.records import QuotedWords
from proxy.compaction.view import Kept, Piece, Written
from proxy.compaction.words import Instructions, UserWords, tokens_of_words, typed_turns
from proxy.history.actions import SHELL_TOOL
from proxy.history.entry import counted_text
from proxy.history.message import Media, Message, Part, Role
from proxy.history.sources import Segment, Source
from proxy.history.tokens import Count
from proxy.history.turn import Turn, turn_text
from proxy.text import clip_tokens, fenced, fenced_in_parts, without_fenced
from proxy.wire.content import tool_definitions
from proxy.wire.request import Request

_BURYING_CHARS, _REPEATED_TOKENS = 4000, 250
"""After this much of files, the user's latest message is repeated, or pointed to if it is over this size."""


@dataclass(frozen=True, slots=True)
class Contents:
    """What a checkpoint is to hold, and how far its texts are clipped."""

    folded: range
    """The turns that its chapter records. Later ones are kept."""
    untouched: int
    """The turns from this one on are forwarded as they were sent."""
    words: UserWords = field(default_factory=UserWords)
    instructions: Instructions = field(default_factory=Instructions)
    summary: str = ""
    summary_turns: int = 0
    unread: range = range(0)
    """The folded turns that a summary should have read, and has not."""
    outline: Sequence[tuple[int, str]] = ()
    excerpts: str = ""
    state: str = ""
    earlier: Sequence[Piece] = ()
    """The opening and the chapters that stay before it."""
    lasts: bool = False
    """The next checkpoint may keep its chapter."""
    plain: bool = False
    """No reply and no unknown item stays as it was sent."""
    output_cap_tokens: int | None = None
    """Longer results, replies and arguments are clipped."""
    words_cap_tokens: int | None = None
    message_cap_tokens: int | None = None
    """The last resort, for a message made of very many small things."""
    with_media: bool = True


@dataclass(slots=True)
class Rendered:
    """A checkpoint's messages: those that Pleat wrote, and the places of those that stay as sent."""

    pieces: list[Piece] = field(default_factory=list)
    end: int = 0
    """The pieces stand for the history up to this position."""
    texts: list[str] = field(default_factory=list)
    """Everything in the messages that Pleat wrote."""
    words: QuotedWords = field(default_factory=QuotedWords)
    loaded_tools: list[str] = field(default_factory=list)
    """Tools that a search had loaded, in a turn that is no longer there as sent."""


def render(request: Request, turns: Sequence[Turn], contents: Contents, count: Count) -> Rendered:
    return _Writer(request, turns, contents, count).write()


def has_shell(request: Request, turns: Sequence[Turn] = ()) -> bool:
    """Whether the agent has a shell, where a request to unfold reaches no person and has no other meaning."""
    names = {name for entry in request.history.entries for name in entry.called}
    names.update(tool.name for tool in tool_definitions(request.field(request.wire.tools_field)))
    in_prose = any(step.call is None for turn in turns for step in turn.all_steps)
    return in_prose or any(map(SHELL_TOOL.search, names))


class _Writer:
    """Writes one checkpoint."""

    def __init__(self, request: Request, turns: Sequence[Turn], contents: Contents, count: Count) -> None:
        self._request, self._wire, self._history = request, request.wire, request.history
        self._turns, self._contents, self._count = turns, contents, count
        self._out = Rendered()
        self._parts: list[Part] = []  # the user's message that is being gathered
        self._sole: int | None = None  # the position of the one message that the parts came from
        self._flattened: list[str] = []  # tool turns that wait to be fenced together
        self._after_user: list[int] = []  # system messages that wait for the end of the user's
        self._last_role = self._last_speaker = Role.SYSTEM
        self._as_sent = self._instructions_as_sent()
        self._latest_turn = next((turn.number for turn in reversed(typed_turns(turns))), 0)

    def write(self) -> Rendered:
        turns, contents, out = self._turns, self._contents, self._out
        self._opening()
        if contents.folded:
            self._chapter()
            if contents.lasts:
                self._write_gathered(is_chapter=True)
            self._reminders()
            out.words = self._quoted_words()
        for turn in turns[contents.folded.stop : contents.untouched]:
            self._rewritten(turn)
        self._flush()
        out.end = turns[contents.untouched - 1].end
        out.loaded_tools = list(
            dict.fromkeys(n for entry in self._history.entries[: out.end] for n in entry.loads)
        )
        if contents.output_cap_tokens is not None:
            for at in range(out.end, len(self._history)):
                self._keep(at)
            out.end = len(self._history)
        return out

    def _instructions_as_sent(self) -> set[int]:
        """The system messages that hold nothing but instructions to be shown. They keep their role."""
        shown = [segment for segment in self._contents.instructions.shown if segment.form == "system"]
        return {
            segment.at
            for segment in shown
            if all(other in shown for other in self._turns[segment.turn].segments if other.at == segment.at)
        }

    def _opening(self) -> None:
        """Add the opening, and line up the messages of later turns that outlive them."""
        history, contents, opening = self._history, self._contents, self._turns[0]
        items = [s for turn in self._turns[: contents.untouched] for s in turn.segments if s.form == "item"]
        own = list(range(history.leading, opening.end))
        lasting = {s.at for s in items if s.source is Source.INSTRUCTION and s.turn} | self._as_sent
        lasting |= {at for at in range(self._turns[contents.untouched - 1].end) if history.entries[at].loads}
        if contents.plain:
            lasting = {at for at in lasting if history.entries[at].role is not Role.OTHER}
        if self._wire.system_follows_user and contents.untouched > 1:
            lasting |= {
                at
                for at in own
                if history.entries[at].role is Role.SYSTEM and not opening.messages[at].expires
            }
            own = [at for at in own if history.entries[at].role is not Role.SYSTEM]
        self._after_user = sorted(at for at in lasting if at >= history.leading)
        if contents.earlier:
            self._out.pieces = list(contents.earlier)
            written = (piece.raw for piece in contents.earlier if isinstance(piece, Written))
            self._out.texts = [counted_text(self._wire.decode(jsonio.loads(raw))) for raw in written]
            self._last_role = self._last_speaker = Role.USER
            return
        for at in own:
            message = opening.messages[at]
            if self._is_echoed_checkpoint(at):
                self._write(self._wire.with_texts_rewritten(history.raw(at), self._without_record))
            elif message.role is Role.USER and not contents.with_media:
                self._add(
                    *([f"[{message.name} wrote:]"] if message.name else []), *self._parts_of(message, 0)
                )
            else:
                self._write_gathered()
                self._keep(at)

    def _is_echoed_checkpoint(self, at: int) -> bool:
        """Whether this is an earlier checkpoint. A provider's own compaction returns every user message."""
        message, *later = self._turns[0].messages[at:]
        return wording.OPENS_CHECKPOINT in message.text and any(after.role is Role.OTHER for after in later)

    def _without_record(self, text: str) -> str:
        """A part of such a checkpoint. Only the user's words and instructions stay, or each would add up."""
        return self._clip_words(without_fenced(wording.INTRODUCTION.sub("", text), wording.SUMMARIZED_SINCE))

    def _keep_lasting(self) -> None:
        """Add the waiting system messages, settings and tool definitions, in a form that is valid here."""
        history = self._history
        last_of_each = {history.entries[at].fingerprint: at for at in self._after_user}
        positions = {history.raw(at): at for at in sorted(last_of_each.values())}
        for raw in self._wire.lasting_items(list(positions)):
            if raw in positions:
                self._keep(positions[raw])
            else:
                self._write(raw)
        self._after_user = []

    def _chapter(self) -> None:
        """Add what stands in for the folded turns."""
        contents, words = self._contents, self._contents.words
        can_unfold = has_shell(self._request, self._turns)
        self._add(
            wording.introduction(contents.folded, words.left_out, contents.unread, can_unfold=can_unfold)
        )
        for instruction in contents.instructions.shown:
            if instruction.turn in contents.folded and instruction.at not in self._as_sent:
                self._quote([instruction])
        named = [rule for rule in contents.instructions.named if rule.turn >= contents.folded.start]
        self._add(*(wording.not_shown(rule, can_unfold=can_unfold) for rule in named))
        if contents.summary:
            self._add(fenced(wording.summary_title(contents.summary_turns), contents.summary))
        self._outline()
        if pins := [self._clip_words(pin) for pin in words.pins]:
            self._add(wording.PINS, *pins)
        if contents.excerpts:
            self._add(fenced(wording.EXCERPTS, contents.excerpts))

    def _quoted_words(self) -> QuotedWords:
        """The user's words that the checkpoint holds, in its chapters and in the turns that it rewrites."""
        turns, contents, words = self._turns, self._contents, self._contents.words
        first = next((turn for turn in turns if turn.user_words), turns[0])
        before, after = turns[: contents.folded.start], turns[contents.folded.stop : contents.untouched]
        said = [word for turn in before for word in turn.user_words] + words.shown
        said += [word for turn in after for word in turn.user_words]
        later = [
            self._clip_words(segment.text)
            for segment in said
            if segment.text and segment.turn != first.number
        ]
        task = "\n\n".join(self._clip_words(segment.text) for segment in first.user_words if segment.text)
        return QuotedWords(task, [*later, *map(self._clip_words, words.pins)], words.left_out)

    def _outline(self) -> None:
        """Add the outline. The user's words stand in their places, but outside its fences."""
        entries: list[tuple[int, str | Segment]] = [*self._contents.outline]
        entries += [(said.turn, said) for said in self._contents.words.shown]
        entries.sort(key=lambda entry: entry[0])
        runs = [[e for _, e in run] for _, run in groupby(entries, lambda entry: isinstance(entry[1], str))]
        stretches = ["\n".join(map(str, run)) for run in runs if isinstance(run[0], str)]
        fences = iter(fenced_in_parts(wording.OUTLINE, stretches))
        for run in runs:
            if isinstance(run[0], str):
                self._add(next(fences))
            for turn, said in groupby(
                (part for part in run if isinstance(part, Segment)), lambda said: said.turn
            ):
                self._quote(list(said), latest=turn == self._latest_turn)

    def _reminders(self) -> None:
        """Add the state, and the user's latest message if that lies far above."""
        contents = self._contents
        if contents.state:
            self._add(fenced(wording.state_title(contents.folded[-1]), contents.state))
        is_buried = self._latest_turn < contents.folded.start or len(contents.excerpts) > _BURYING_CHARS
        if 0 < self._latest_turn < contents.folded.stop and is_buried:
            latest = [said for said in self._turns[self._latest_turn].user_words if said.text]
            if tokens_of_words(latest, self._count) <= _REPEATED_TOKENS:
                self._add(
                    wording.latest_again(self._latest_turn), *(self._clip_words(s.text) for s in latest)
                )
            else:
                self._add(wording.latest_is_above(self._latest_turn))

    def _rewritten(self, turn: Turn) -> None:
        """Add a kept turn that cannot stay as sent: with its tool calls as text, and without thinking."""
        contents, newest = self._contents, turn is self._turns[-1]
        if turn.all_steps:
            self._flattened.append(turn_text(turn, self._clip_output, with_notes=newest))
            if newest and contents.with_media:
                self._add(*(m for s in turn.steps if s.result for m in s.result.media if not m.loads))
        elif any(message.signed for message in turn.messages) or contents.plain:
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
        wanted = [s for s in segments if s.source is Source.USER or s in self._contents.instructions.shown]
        if at in self._as_sent or message.role is Role.OTHER:
            return
        if message.role is Role.SYSTEM and newest:
            answered = any(m.role in (Role.USER, Role.TOOL) for m in turn.messages[at - turn.start :])
            if not (message.expires and answered) and at not in self._after_user and not message.setting:
                self._after_user.append(at)
        elif message.role is Role.USER and not (message.results or self._parts or self._flattened):
            # It answers plain dialogue, and roles must alternate whatever it holds.
            self._add(*self._parts_of(message, turn.number))
            self._sole = at if self._contents.with_media else None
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
            label = wording.label(segment) if quoted else wording.CLIENT_NOTE
            lines = [] if label == previous_label else [label]
            lines += [wording.asked(segment, self._clip_words(segment.question))] if segment.question else []
            text = segment.part if whole else segment.text
            lines.append(self._clip_words(text) if quoted or whole else self._clip_output(text))
            staying = segment.media if latest else self._contents.words.media
            self._add(
                "\n".join(lines), *(self._media(m, segment.turn, shown=m in staying) for m in segment.media)
            )
            previous_label, previous_part = label, segment.part

    def _parts_of(self, message: Message, turn: int) -> list[Part]:
        return [self._clip_words(p) if isinstance(p, str) else self._media(p, turn) for p in message.parts]

    def _media(self, media: Media, turn: int, *, shown: bool = True) -> Part:
        return media if shown and self._contents.with_media else wording.media_mark(media, turn)

    def _add(self, *parts: Part) -> None:
        """Add parts to the user message that is being gathered."""
        if parts and self._flattened:
            self._parts.append(fenced(wording.RECENT_TURNS, "\n\n".join(self._flattened)))
            self._flattened = []
        self._parts += parts
        self._sole = None if parts else self._sole

    def _flush(self) -> None:
        """End the user's turn to speak."""
        if self._flattened:
            self._add(wording.END_OF_RECORD)
        self._write_gathered()
        if self._last_role is Role.USER or not self._wire.system_follows_user:
            self._keep_lasting()

    def _write_gathered(self, *, is_chapter: bool = False) -> None:
        """Write the user's message that has been gathered. Texts in a row become one block."""
        parts: list[Part] = []
        for is_text, run in groupby(self._parts, lambda part: isinstance(part, str)):
            found = [part for part in run if isinstance(part, Media) or part.strip()]
            parts += ["\n\n".join(map(str, found))] if is_text and found else found
        if self._contents.message_cap_tokens is not None and parts:
            whole = "\n\n".join(part for part in parts if isinstance(part, str))
            parts = [clip_tokens(whole, self._contents.message_cap_tokens, self._count)]
        if self._sole is not None and self._last_speaker is not Role.USER:
            self._keep(self._sole)
        elif parts:
            if self._wire.caches_whole_messages and self._last_speaker is Role.USER:
                self._write(jsonio.dumps(self._wire.assistant_message(wording.BRIDGE)))
            joins = self._last_role is Role.USER
            self._write(jsonio.dumps(self._wire.user_message(parts)), joins=joins, is_chapter=is_chapter)
        self._parts, self._sole = [], None

    def _keep(self, at: int) -> None:
        """Add one of the client's messages as it was sent, unless it is too long or sets an ended mode."""
        history, contents = self._history, self._contents
        turn = self._turns[history.turns_before(at + 1)]
        lasting = [s for s in turn.segments if s.at == at and s.source in (Source.USER, Source.INSTRUCTION)]
        protected = bool(lasting) or not turn.number
        with_results = bool(history.entries[at].result_ids)
        cap = contents.words_cap_tokens if protected and not with_results else contents.output_cap_tokens
        ends_mode = any(mode.at == at for mode in contents.instructions.ended)
        if ends_mode or (cap is not None and history.entries[at].tokens > cap):

            def rewrite(text: str) -> str:
                spared = not turn.number or any(s.text and s.text in text for s in lasting)
                return self._clip_words(text) if spared else self._clip_output(text)

            self._write(self._wire.with_texts_rewritten(history.raw(at), rewrite))
            return
        pieces, at = self._out.pieces, at - history.leading
        if pieces and isinstance(last := pieces[-1], Kept) and last.end == at:
            pieces[-1] = Kept(last.start, at + 1)
        else:
            pieces.append(Kept(at, at + 1))
        self._note_role(history.entries[history.leading + at].role)

    def _write(self, raw: bytes, *, joins: bool = False, is_chapter: bool = False) -> None:
        """Add a message of Pleat's making."""
        written, message = Written.of(raw, self._wire, self._count), self._wire.decode(jsonio.loads(raw))
        self._out.pieces.append(replace(written, joins=joins, is_chapter=is_chapter))
        self._out.texts.append(counted_text(message))
        self._note_role(message.role)

    def _note_role(self, role: Role) -> None:
        self._last_role = role
        if role not in (Role.SYSTEM, Role.OTHER):
            self._last_speaker = role

    def _clip_output(self, text: str) -> str:
        return clip_tokens(text, self._contents.output_cap_tokens, self._count)

    def _clip_words(self, text: str) -> str:
        for mode in self._contents.instructions.ended:
            text = text.replace(mode.text, wording.MODE_ENDED)
        return clip_tokens(text, self._contents.words_cap_tokens, self._count)
