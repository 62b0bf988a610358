"""A turn: one model reply with the messages that answer it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from proxy.history.message import Message, Role, ToolCall, ToolResult


@dataclass(slots=True)
class Step:
    """A tool call with its result. An observation has no call: its command is in the turn's prose."""

    call: ToolCall | None
    result: ToolResult | None


@dataclass
class Turn:
    number: int
    """From 1. Turn 0 is the opening: everything before the first reply."""
    start: int
    """The position of its first message in the history."""
    messages: Sequence[Message]

    @property
    def end(self) -> int:
        return self.start + len(self.messages)

    @cached_property
    def prose(self) -> str:
        """The text of the reply, without its tool calls."""
        return "\n".join(m.text for m in self.messages if m.role is Role.ASSISTANT and m.text)

    @cached_property
    def user_messages(self) -> list[Message]:
        """The user's own words. In the opening, that is every user message."""
        opening = self.number == 0
        return [m for m in self.messages if m.is_user_words or (opening and m.role is Role.USER)]

    @cached_property
    def all_steps(self) -> list[Step]:
        """Every call paired with its result, then results without a call, then observations."""
        unclaimed: dict[str, list[ToolResult]] = {}
        for message in self.messages:
            for result in message.results:
                unclaimed.setdefault(result.call_id, []).append(result)
        steps = [
            Step(call, unclaimed[call.id].pop(0) if unclaimed.get(call.id) else None)
            for message in self.messages
            for call in message.calls
        ]
        steps += [Step(None, result) for results in unclaimed.values() for result in results]
        observations = (m for m in self.messages if m.observation and self.number)
        return steps + [Step(None, ToolResult("", m.text, media=tuple(m.media))) for m in observations]

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that were not cancelled."""
        return [step for step in self.all_steps if not (step.result and step.result.cancelled)]
