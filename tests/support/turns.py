"""Builds neutral histories for the digest's and recall's tests."""

import json

from proxy.agents import conventions_for
from proxy.compaction.fold.digest import DigestWriter
from proxy.history.attribution import read_turn
from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.store.records import DigestItems


def count(text):
    return (len(text.encode("utf-8", "replace")) + 2) // 3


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

    def cleared(self, before):
        """The same history after the client has cleared its older results."""
        run = Run()
        run.turns = [
            turn_of(
                turn.number, turn.start, [_cleared(m) if turn.number < before else m for m in turn.messages]
            )
            for turn in self.turns
        ]
        return run

    def write_digest(self, budget_tokens=4000, *, kept=0, visible="", earlier=None):
        writer = DigestWriter(self.turns, count, earlier.items if earlier else DigestItems())
        return writer.write(
            folded=len(self.turns) - kept, breaks=(), visible=visible, budget_tokens=budget_tokens
        )

    def digest(self, *arguments, **options):
        return self.write_digest(*arguments, **options).text


def _cleared(message):
    results = tuple(ToolResult(r.call_id, "[Old tool result content cleared]") for r in message.results)
    return Message(message.role, message.parts, message.calls, results)


def module(name, functions):
    return "\n".join(
        f"def {name}_step_{n}(order):\n    total = order.amount * rate_of('{name}', {n})\n    return total\n"
        for n in range(functions)
    )


def numbered(text, first=1, last=None):
    lines = list(enumerate(text.split("\n"), 1))[first - 1 : last]
    return "\n".join(f"{number:6}\t{line}" for number, line in lines)
