"""A turn: one model reply with the messages that answer it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from proxy.activity.actions import Action, read_actions
from proxy.history.message import Message, Role
from proxy.history.sources import Segment, Source, Step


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
