"""Whose text it is. A message's role does not say, so each part of a message is given a source."""

from dataclasses import dataclass
from enum import Flag, StrEnum, auto
from typing import Literal

from proxy.history.message import Media, ToolCall, ToolResult

MODE = "mode"
"""The slot of the agent's current mode, such as planning."""


class Source(StrEnum):
    USER = "user"
    """What the user typed, answered or approved."""
    INSTRUCTION = "instruction"
    """What stays in force beyond its turn: rules, skills, a mode, settings."""
    NOTE = "note"
    """What the client adds for one turn: hook output, reminders, retrieved context."""
    AGENT = "agent"
    """A sub-agent's report. The model's own replies need no rule."""
    OUTPUT = "output"


class Place(Flag):
    """Where a client can put text."""

    USER = auto()
    """In a user's message, which includes the text beside a tool's result."""
    SYSTEM = auto()
    """In a system or developer message after the leading ones."""
    RESULT = auto()
    """As a tool's whole result."""
    RESULT_END = auto()
    """In a wrapper at the very end of a tool's result."""
    ITEM = auto()
    """As the text of an item whose type is the client's own."""
    MESSAGE = USER | SYSTEM


@dataclass(frozen=True, slots=True)
class Rule:
    """Gives a source to the text in one place. The first rule that fits decides.

    Every condition is a regular expression, and an empty one always holds. `{name}` in `origin` and `slot`
    stands for the group `name` of `pattern` or `arguments`, and `{arguments}` for the call's arguments.
    """

    source: Source
    place: Place
    pattern: str = ""
    """Matches at the start of the text, inside any wrapper. A group `text` narrows what is carried."""
    wrapper: str = ""
    """The name of the tag that must be around the text."""
    tools: str = ""
    """The whole name of the tool that gave the result. Name them, or any web page could fit the rule.

    In a user's message, the text must be the first thing after that result.
    """
    arguments: str = ""
    """Is found in the arguments of that call."""
    failed: bool = False
    """The client must have marked the result as an error."""

    origin: str = ""
    """What the text is, for its label: "the skill {name}"."""
    slot: str = ""
    """An instruction replaces the earlier one in the same slot. Unset, the slot is its origin."""
    ends: str = ""
    """The slot whose instruction is no longer in force after this text."""
    asked_in: tuple[str, ...] = ()
    """The arguments, at any depth, that hold the question which the user answers or the plan approved."""
    answers_reply: bool = False
    """The question or plan is in the reply that the text follows."""
    says: Literal["", "interrupted", "unchanged"] = ""
    """A note in place of a result: the call was stopped, or its output is the same as an earlier one's."""
    presumed: bool = False
    """See `Segment.presumed`."""


@dataclass(frozen=True, slots=True)
class Segment:
    """A part of a message that is neither a tool's output nor the model's reply."""

    source: Source
    text: str
    at: int
    """The position of its message in the history."""
    turn: int
    origin: str = ""
    slot: str = ""
    ends: str = ""
    question: str = ""
    speaker: str = ""
    tool: str = ""
    """The tool in whose result it came, if it did."""
    media: tuple[Media, ...] = ()
    part: str = ""
    """The whole text part that it was cut from."""
    form: Literal["text", "system", "item"] = "text"
    """`system` came in the system's role. An `item` is a message with more to it than text."""
    presumed: bool = False
    """Text of the client's whose wording no rule knows. It may be a standing instruction, or a note."""


@dataclass(frozen=True, slots=True)
class Step:
    """A tool call with its result. Where output came as a user's message, the call is in the turn's prose."""

    call: ToolCall | None
    result: ToolResult | None
    output: str = ""
    """The result's text, without the wrappers that the client added at its end."""
    source: Source = Source.OUTPUT
    says: str = ""
    """See `Rule.says`."""
