"""Read a turn's messages into steps and segments. This is the one place that decides whose text is whose."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, zip_longest

from proxy import jsonio
from proxy.history.message import Media, Message, Role, ToolCall, ToolResult
from proxy.history.sources import Place, Rule, Segment, Source, Step
from proxy.history.turn import Turn
from proxy.text import one_line

_MOST_WRAPPERS = 64  # at each end of a text
_OPENING_CHARS = 2000
_ARGUMENT_CHARS = 2000
_NAME_CHARS = 200
_NOTICE_CHARS = 300
_FOREIGN_TEXT = re.compile(r"\b(?:curl|wget|https?|gh|cat|bat|head|tail|less|sed|echo|printf|Get-Content)\b")
"""A command whose output ends in a page, a file or whatever else it was told to print."""


@dataclass(frozen=True, slots=True)
class _Block:
    """A stretch of text, with the name of the wrapper that was around it."""

    text: str
    wrapper: str = ""
    inline: bool = False
    """The wrapper began inside a line, as it does in a file that is shown with line numbers."""


@dataclass(frozen=True)
class Conventions:
    """How a client marks the text that it adds: its wrappers, and its rules in order."""

    wrappers: tuple[str, ...] = ()
    """Tags that it puts around text of its own. What no rule claims in one is a note."""
    rules: tuple[Rule, ...] = ()
    output_patterns: tuple[str, ...] = ()
    """From the settings: a user's message in whose opening one of these is found is a tool's output."""
    sections: tuple[str, ...] = ()
    """A paragraph of a system message that one of these matches begins a text of its own."""
    end_markers: tuple[tuple[str, str, str], ...] = ()
    """Wrappers that are not tags: a name, a first line and a last. One may stand before the closing tags."""

    def rule_for(
        self, place: Place, block: _Block, call: ToolCall | None = None, *, failed: bool = False
    ) -> tuple[Rule, dict[str, str]] | None:
        """The first rule that fits, with the groups that it matched."""
        arguments = call.arguments[:_ARGUMENT_CHARS] if call else ""
        for rule, pattern in self._compiled[place]:
            if (
                (rule.wrapper and not re.fullmatch(rule.wrapper, block.wrapper))
                or (rule.tools and not (call and re.fullmatch(rule.tools, call.name)))
                or (rule.failed and not failed)
            ):
                continue
            if (found := pattern.match(block.text)) and (given := re.search(rule.arguments, arguments)):
                groups = [*given.groupdict().items(), *found.groupdict().items()]
                return rule, {"arguments": arguments} | {name: text for name, text in groups if text}
        return None

    def opens_as_output(self, text: str, *, has_calls: bool = False) -> bool:
        """Whether a user's message is a tool's output. Clients that make real calls get real results."""
        opening = text[:_OPENING_CHARS]
        if any(re.search(pattern, opening) for pattern in self.output_patterns):
            return True
        if has_calls or not self._any_output.match(opening := opening.lstrip()):
            return False
        found = self.rule_for(Place.USER, _Block(opening))
        return bool(found and found[0].source is Source.OUTPUT)

    def is_interruption(self, result: ToolResult) -> bool:
        """Whether a result, whatever its tool, only says that the client stopped the call."""
        short = len(result.text) < _NOTICE_CHARS
        found = short and self.rule_for(Place.RESULT, _Block(result.text.strip()), failed=result.failed)
        return bool(found and found[0].says == "interrupted")

    def blocks(self, text: str) -> list[_Block]:
        """A text as the wrappers at its start, what lies between, and the wrappers at its end."""
        before: list[_Block] = []
        text = text.strip()
        while len(before) < _MOST_WRAPPERS and (tag := self._opening_tag.match(text)):
            closing = f"</{tag[1]}>"
            # A wrapped file may hold a closing tag of its own, and what follows that is not the user's.
            stray = text.count(closing) > text.count(f"<{tag[1]}")
            if (end := text.rfind(closing) if stray else _matching_close(text, tag[1])) < 0:
                break
            before.append(_Block(text[tag.end() : end].strip(), tag[1]))
            text = text[end + len(closing) :].lstrip()
        text, after = self.without_end(text)
        return [*before, *([_Block(text)] if text else []), *after]

    def system_blocks(self, text: str) -> Iterator[_Block]:
        """A system message's blocks, with each of its sections apart."""
        for block in self.blocks(text):
            starts = [found.start() for found in self._section_start.finditer(block.text) if found.start()]
            for start, end in pairwise([0, *(() if block.wrapper else starts), None]):
                yield _Block(block.text[start:end].strip(), block.wrapper)

    def without_end(self, text: str) -> tuple[str, list[_Block]]:
        """A text without the wrappers at its end, and those."""
        after: list[_Block] = []
        while len(after) < _MOST_WRAPPERS and (bare := text.rstrip()).endswith(">"):
            name = bare[bare.rfind("</", -100) + 2 : -1]
            start = max(bare.rfind(f"<{name}>"), bare.rfind(f"<{name} ")) if name in self.wrappers else -1
            if start < 0 or not (tag := self._opening_tag.match(bare, start)):
                break
            inline = bare[start - 1 : start] not in ("", "\n")
            after.append(_Block(bare[tag.end() : -len(name) - 3].strip(), name, inline))
            text = bare[:start].rstrip()
        for name, first, last in self.end_markers:
            if (bare := text.rstrip()).endswith(f"\n{last}") and (start := bare.rfind(f"\n{first}\n")) >= 0:
                after.append(_Block(bare[start + len(first) + 1 : -len(last)].strip(), name))
                text = bare[:start].rstrip()
        return text, after[::-1]

    @cached_property
    def _compiled(self) -> dict[Place, list[tuple[Rule, re.Pattern[str]]]]:
        return {
            place: [(rule, re.compile(rule.pattern, re.DOTALL)) for rule in self.rules if place in rule.place]
            for place in Place
        }

    @cached_property
    def _any_output(self) -> re.Pattern[str]:
        rules = [rule for rule, _ in self._compiled[Place.USER] if rule.source is Source.OUTPUT]
        return re.compile("|".join(f"(?:{rule.pattern})" for rule in rules) or "(?!)", re.DOTALL)

    @cached_property
    def _section_start(self) -> re.Pattern[str]:
        return re.compile(rf"(?:\A|\n\n)(?:{'|'.join(self.sections) or '(?!)'})", re.DOTALL)

    @cached_property
    def _opening_tag(self) -> re.Pattern[str]:
        return re.compile(rf"<({'|'.join(map(re.escape, self.wrappers)) or '(?!)'})(?: [^<>]{{0,500}})?>")


NO_CONVENTIONS = Conventions()


def _matching_close(text: str, name: str) -> int:
    """Where the tag that opens a text is closed, or -1. Its text may quote the same pair of tags."""
    depth = 0
    for tag in re.finditer(rf"<(/?){re.escape(name)}[ >]", text):
        depth += -1 if tag[1] else 1
        if not depth:
            return tag.start() if text.startswith(f"</{name}>", tag.start()) else -1
    return text.find(f"</{name}>")


def read_turn(
    number: int,
    start: int,
    messages: Sequence[Message],
    conventions: Conventions,
    *,
    has_calls: bool,
    earlier_calls: Mapping[str, ToolCall] | None = None,
) -> Turn:
    """A turn with a source for all of its text.

    `has_calls`: it or an earlier one has real tool calls. `earlier_calls`: those that it answers late.
    """
    steps = [Step(call, None) for message in messages for call in message.calls]
    waiting: dict[str, list[int]] = {}
    for index, step in enumerate(steps):
        waiting.setdefault(step.call.id if step.call else "", []).append(index)
    segments: list[Segment] = []
    answered: ToolCall | None = None  # the call whose result is the last thing read
    for at, message in enumerate(messages, start):
        blank = Segment(Source.NOTE, "", at, number)
        for result in message.results:
            indexes = waiting.get(result.call_id)
            call = steps[indexes[0]].call if indexes else (earlier_calls or {}).get(result.call_id)
            step, found = _read_result(call, result, blank, conventions)
            segments += found
            answered = step.call
            if indexes:
                steps[indexes.pop(0)] = step
            else:
                steps.append(step)
        if message.role is Role.USER:
            unanswered = [at for at, step in enumerate(steps) if step.call and not step.result]
            if (
                number
                and not message.results
                and conventions.opens_as_output(message.text, has_calls=has_calls and not unanswered)
            ):
                _read_output(message, steps, unanswered, conventions)
            else:
                # A client may repeat beside a result what the user said in it.
                said = {
                    segment.text for segment in segments if segment.tool and segment.source is Source.USER
                }
                beside = _user_segments(message, blank, conventions, answered, messages)
                segments += [segment for segment in beside if segment.media or segment.text not in said]
            answered = None
        elif message.role in (Role.SYSTEM, Role.OTHER):
            segments += _system_segments(message, blank, conventions)
    return Turn(number, start, messages, steps, segments)


def _read_output(
    message: Message, steps: list[Step], unanswered: list[int], conventions: Conventions
) -> None:
    """Add a user's message that is a tool's output to the steps. It answers any calls that have no result."""
    texts: list[str] = []
    for part in (part for part in message.parts if isinstance(part, str)):
        if not texts or (len(texts) < len(unanswered) and conventions.opens_as_output(part)):
            texts.append(part)
        else:
            texts[-1] += f"\n{part}"
    for text, at in zip_longest(texts, unanswered[: len(texts)]):
        result = ToolResult("", text, media=tuple(message.media) if text is texts[-1] else ())
        step = Step(None if at is None else steps[at].call, result, conventions.without_end(text)[0])
        if at is None:
            steps.append(step)
        else:
            steps[at] = step


def _read_result(
    call: ToolCall | None, result: ToolResult, blank: Segment, conventions: Conventions
) -> tuple[Step, list[Segment]]:
    """A result's step, and whatever in it is not output."""
    blank = replace(blank, tool=one_line(call.name, _NAME_CHARS) if call else "")
    output, wrapped = conventions.without_end(result.text)
    segments: list[Segment] = []
    step = Step(call, result, output)
    block = _Block(output.strip())
    if not result.cleared and (
        found := conventions.rule_for(Place.RESULT, block, call, failed=result.failed)
    ):
        rule = found[0]
        # A command can print anything, but only the client can mark a result as an error.
        forged = rule.source is Source.USER and not result.failed and _prints_foreign_text(call)
        if not forged and (rule.source is Source.NOTE or rule.failed or not result.failed):
            step = Step(call, result, output, rule.source, rule.says)
            if rule.source is not Source.OUTPUT:
                segments.append(_segment(blank, block, *found, call))
    for block in wrapped:
        found = conventions.rule_for(Place.RESULT_END, block, call, failed=result.failed)
        if found and call and not block.inline and not _prints_foreign_text(call):
            segments.append(_segment(blank, block, *found, call))
    return step, segments


def _prints_foreign_text(call: ToolCall | None) -> bool:
    return bool(call and _FOREIGN_TEXT.search(_texts_under(call.arguments, ("command", "cmd"))))


def _user_segments(
    message: Message,
    blank: Segment,
    conventions: Conventions,
    answered: ToolCall | None,
    turn: Sequence[Message],
) -> Iterator[Segment]:
    blank = replace(blank, speaker=one_line(message.name, _NAME_CHARS))
    for part in message.parts:
        if isinstance(part, Media):
            yield replace(blank, source=Source.USER, media=(part,))
            continue
        for block in conventions.blocks(part):
            found = conventions.rule_for(Place.USER, block, None if block.wrapper else answered)
            answered = None
            if found and found[0].source is not Source.OUTPUT:
                segment = replace(_segment(blank, block, *found), part=part)
                yield replace(segment, question=_reply_in(turn)) if found[0].answers_reply else segment
            else:
                source = Source.NOTE if block.wrapper else Source.USER
                yield replace(blank, source=source, text=block.text, part=part)


def _reply_in(turn: Sequence[Message]) -> str:
    return "\n".join(message.text for message in turn if message.role is Role.ASSISTANT).strip()


def _system_segments(message: Message, blank: Segment, conventions: Conventions) -> Iterator[Segment]:
    if message.expires:
        yield replace(blank, text=message.text, form="item")
    elif message.role is Role.OTHER and (
        found := conventions.rule_for(Place.ITEM, inner := _Block(_texts_under(message.text, ("text",))))
    ):
        yield _segment(blank, inner, *found)
    elif message.role is Role.OTHER or message.setting or message.media:
        yield replace(blank, source=Source.INSTRUCTION, text=message.text, form="item", slot=message.setting)
        if message.role is Role.SYSTEM:  # it is carried whole, but its text can still begin or end a mode
            yield from (
                segment
                for segment in _system_texts(message, blank, conventions)
                if segment.slot or segment.ends
            )
    else:
        yield from _system_texts(message, blank, conventions)


def _system_texts(message: Message, blank: Segment, conventions: Conventions) -> Iterator[Segment]:
    blank = replace(blank, form="system")
    for part in message.parts:
        for block in conventions.system_blocks(part) if isinstance(part, str) else ():
            if found := conventions.rule_for(Place.SYSTEM, block):
                yield _segment(blank, block, *found)
            elif block.wrapper:
                yield replace(blank, text=block.text)
            else:
                yield replace(blank, source=Source.INSTRUCTION, text=block.text, presumed=True)


def _segment(
    blank: Segment, block: _Block, rule: Rule, groups: dict[str, str], call: ToolCall | None = None
) -> Segment:
    text = groups.get("text", block.text).strip()
    names = {"name": one_line(groups.get("name", ""), _NAME_CHARS), "arguments": groups["arguments"]}
    origin = rule.origin.format_map(names).strip()
    question = _texts_under(call.arguments, rule.asked_in) if call and rule.asked_in else ""
    return replace(
        blank,
        source=rule.source,
        text=text,
        origin=origin,
        slot=rule.slot.format_map(names) or (origin if rule.source is Source.INSTRUCTION else ""),
        ends=rule.ends,
        presumed=rule.presumed,
        question="" if all(line in text for line in question.split("\n")) else question,
    )


def _texts_under(json_text: str, keys: Sequence[str]) -> str:
    """The texts that a JSON value holds under these keys, at any depth."""
    try:
        pending: list[tuple[object, bool]] = [(jsonio.loads(json_text), False)]
    except ValueError:
        return json_text
    texts = []
    while pending:
        value, wanted = pending.pop()
        if isinstance(value, dict):
            pending += [(inner, key in keys) for key, inner in reversed(value.items())]
        elif isinstance(value, list):
            pending += [(inner, wanted) for inner in reversed(value)]
        elif wanted and isinstance(value, str):
            texts.append(value.strip())
    return "\n".join(texts)
