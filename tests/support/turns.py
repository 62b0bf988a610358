"""Builds an agent's history step by step, in no wire's format."""

import json

from proxy.agents import conventions_for
from proxy.history.attribution import read_turn
from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator import request_body
from tests.support.folding import at_limit


def turn_of(number, start, messages):
    has_calls = any(message.calls for message in messages)
    return read_turn(number, start, messages, conventions_for(), has_calls=has_calls)


class Run:
    def __init__(self, task="Fix the billing bug."):
        self.turns = [turn_of(0, 0, [Message(Role.USER, (task,))])]

    def add(self, *messages):
        self.turns.append(turn_of(len(self.turns), self.turns[-1].end, messages))
        return self

    def call(self, tool, output="ok", *, failed=False, prose="", **arguments):
        call = ToolCall(f"c{len(self.turns)}", tool, json.dumps(arguments))
        return self.add(
            Message(Role.ASSISTANT, (prose,) if prose else (), calls=(call,)),
            Message(Role.TOOL, results=(ToolResult(call.id, output, failed),)),
        )

    def observe(self, prose, output):
        return self.add(Message(Role.ASSISTANT, (prose,)), Message(Role.USER, (output,)))

    def say(self, reply, user):
        return self.add(Message(Role.ASSISTANT, (reply,)), Message(Role.USER, (user,)))

    def busy(self, turns):
        """Reads and searches that bring many names of their own, ids among them."""
        for _ in range(turns):
            n = len(self.turns)
            self.call("read_file", module(f"part{n}", 12), path=f"src/part_{n}.py")
            self.call("bash", f"request {n * 2654435761:012x} served", command=f"curl localhost/item/{n}")
        return self

    def body(self, api="messages"):
        return request_body(api, [message for turn in self.turns for message in turn.messages])

    def checkpoint(self, room_tokens=8000, **options):
        """The text of a checkpoint of all these turns, made two short steps later under a limit."""
        later = Run()
        later.turns = list(self.turns)
        later.call("bash", "here", command="pwd").call("bash", "me", command="whoami")
        return at_limit(later.body(), room_tokens, api="messages", keep_turns=1, **options).text


def module(name, functions):
    return "\n".join(
        f"def {name}_step_{n}(order):\n    total = order.amount * rate_of('{name}', {n})\n    return total\n"
        for n in range(functions)
    )


def numbered(text, first=1, last=None):
    lines = list(enumerate(text.split("\n"), 1))[first - 1 : last]
    return "\n".join(f"{number:6}\t{line}" for number, line in lines)
