"""A turn: one reply of the model with the messages that answer it, and its flattened form.

Models imitate calls that appear as assistant text, and then stop calling tools. So this text always
stands in a user message, inside a fence that says what it is (`proxy.text`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from proxy import jsonio
from proxy.history.actions import Action, read_actions
from proxy.history.message import Message, Role, ToolCall
from proxy.history.sources import Segment, Source, Step

_QUOTED_APART = {Source.USER: "the user's answer", Source.INSTRUCTION: "an instruction"}
Shorten = Callable[[str], str]


@dataclass(frozen=True)
class Turn:
    """A turn as `attribution.read_turn` has read it."""

    number: int
    """From 1. Turn 0 is the opening: everything before the first reply."""
    start: int
    """The position of its first message in the history."""
    messages: Sequence[Message]
    all_steps: Sequence[Step]
    segments: Sequence[Segment]

    @property
    def end(self) -> int:
        return self.start + len(self.messages)

    @cached_property
    def prose(self) -> str:
        """The text of the reply, without its tool calls."""
        return "\n".join(m.text for m in self.messages if m.role is Role.ASSISTANT and m.text)

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that the client did not interrupt."""
        return [step for step in self.all_steps if step.says != "interrupted"]

    @cached_property
    def actions(self) -> list[Action]:
        """What each of those steps did."""
        return read_actions(self.number, self.steps, self.prose)

    @cached_property
    def user_words(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.source is Source.USER]

    @property
    def user_text(self) -> str:
        """All that the user said in this turn, with the questions that it answers."""
        return "\n".join(text for said in self.user_words for text in (said.question, said.text) if text)


def turn_text(turn: Turn, shorten: Shorten = str, *, with_notes: bool = False) -> str:
    """A turn's reply, steps and reports as text, without the user's words and instructions.

    `with_notes` keeps what the client added to the results, and the calls that it interrupted.
    """
    lines = [f"[turn {turn.number}]"]
    if turn.prose:
        lines.append(f"The assistant wrote: {shorten(turn.prose)}")
    lines += [step_text(step, shorten, with_notes) for step in (turn.all_steps if with_notes else turn.steps)]
    reports = [
        segment
        for segment in turn.segments
        if segment.source is Source.AGENT and not segment.tool and not with_notes
    ]
    return "\n".join([*lines, *(f"A sub-agent reported: {shorten(report.text)}" for report in reports)])


def step_text(step: Step, shorten: Shorten = str, with_notes: bool = True) -> str:
    """A call and its result as text."""
    lines = [f"The assistant called {step.call.name}{_arguments(step.call, shorten)}"] if step.call else []
    if step.source in (Source.USER, Source.INSTRUCTION):
        lines.append(f"Its result is {_QUOTED_APART[step.source]}, quoted outside this record.")
    elif step.result:
        text = shorten(step.result.text if with_notes else step.output)
        shown = "".join(f"\n[{media.kind}]" for media in step.result.media if not media.loads)
        loaded = f"\nNow loaded: {', '.join(step.result.loads)}" if step.result.loads else ""
        state = "It failed" if step.result.failed else "Still running" if step.result.is_running else "Result"
        lines.append(f"{state}:\n{text}{shown}{loaded}")
    return "\n".join(lines)


def _arguments(call: ToolCall, shorten: Shorten) -> str:
    """A call's arguments without JSON's escapes, which cost tokens and hide the lines of an edit."""
    try:
        lines = _fields(jsonio.loads_exact(call.arguments), "")
    except (ValueError, RecursionError):
        lines = [call.arguments]
    return " with\n" + shorten("\n".join(lines)) if any(lines) else ""


def _fields(value: object, path: str) -> list[str]:
    if isinstance(value, dict):
        return [
            line for key, inner in value.items() for line in _fields(inner, f"{path}.{key}" if path else key)
        ]
    if isinstance(value, list) and any(isinstance(inner, dict | list | str) for inner in value):
        return [line for at, inner in enumerate(value) for line in _fields(inner, f"{path}[{at}]")]
    text = value if isinstance(value, str) else jsonio.dumps(value).decode()
    gap = "\n" if "\n" in text else " "
    return [f"{path}:{gap}{text}" if path else text]
