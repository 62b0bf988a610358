"""What the simulated model says: stock replies, and a made-up coding agent's run for each seed."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from proxy import jsonio
from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator.client import Tool
from proxy.simulator.exchange import Received, ScriptedReply

_NOUNS = (
    "invoice",
    "refund",
    "ledger",
    "coupon",
    "parcel",
    "tariff",
    "account",
    "receipt",
    "basket",
    "depot",
)
_VERBS = ("load", "settle", "round", "merge", "check", "split", "quote", "audit", "close", "index")
_FIELDS = ("amount", "currency", "due_date", "tax_rate", "owner_id", "status", "weight", "region")
_SYSTEM = (
    "You are a coding agent in a Python repository. Read code before you change it, keep edits small, "
    "and run the tests after each change. Use the tools; do not guess what a file holds."
)
_TASK = (
    "Ticket SHOP-{ticket}: the shop rounds with floats and loses cents. Move every module under src/shop "
    "to exact amounts and get the tests passing. Leave the folder vendor/ alone."
)
_REMARKS = (
    "Keep the public function names as they are; other teams import them.",
    "When you are done with {path}, note in your answer what changed there.",
    "Do not add a dependency for this.",
)
_REMARK_EVERY_TURNS = 37
SUMMARY_HEADINGS = ("Context", "Decisions", "Progress", "Blockers", "Topics", "Next steps")
_SUMMARY_TOKENS = 800
_LINE_TOKENS = 16


def _tool(name: str, description: str, *arguments: str) -> Tool:
    properties = {argument: {"type": "string"} for argument in arguments}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(arguments)})


TOOLS = (
    _tool("read_file", "Show a file with line numbers.", "path"),
    _tool("edit_file", "Replace one exact piece of a file.", "path", "old_text", "new_text"),
    _tool("bash", "Run a shell command and return its output.", "command"),
)


@dataclass
class ScriptedRun:
    """A finished history, to be played again call by call."""

    messages: list[Message]
    tools: Sequence[Tool] = ()
    _next: ScriptedReply = field(default=ScriptedReply("Done."), init=False, repr=False)

    def histories(self) -> Iterator[list[Message]]:
        """The history before each reply. Meanwhile `script` gives that reply."""
        for at, message in enumerate(self.messages):
            if message.role is Role.ASSISTANT:
                self._next = ScriptedReply(message.text, message.calls, message.reasoning)
                yield self.messages[:at]

    def script(self, received: Received) -> ScriptedReply:
        return self._next


def coding_run(turns: int, seed: int = 0, *, file_functions: int = 24, thinking: bool = False) -> ScriptedRun:
    """A run of `turns` replies. A turn averages some 750 tokens, about in proportion to `file_functions`."""
    agent = _Agent(random.Random(seed), file_functions, thinking)
    task = _TASK.format(ticket=agent.random.randrange(1000, 10_000))
    history = [Message(Role.SYSTEM, (_SYSTEM,)), Message(Role.USER, (task,))]
    work = agent.work()
    for number in range(1, turns):
        history += agent.remark() if number % _REMARK_EVERY_TURNS == 0 else agent.turn(*next(work))
    history.append(Message(Role.ASSISTANT, ("The modules now use exact amounts, and the tests pass.",)))
    return ScriptedRun(history, TOOLS)


_Step = tuple[str, dict[str, str], str]
"""A tool, its arguments and its output."""


class _Agent:
    """Writes the turns of a made-up run."""

    def __init__(self, source: random.Random, file_functions: int, thinking: bool) -> None:
        self.random, self._file_functions, self._thinking = source, file_functions, thinking
        self._files: dict[str, list[str]] = {}

    def work(self) -> Iterator[tuple[str, list[_Step]]]:
        while True:
            noun = self.random.choice(_NOUNS)
            path = f"src/shop/{noun}/{self.random.choice(_VERBS)}_{self.random.choice(_FIELDS)}.py"
            if path not in self._files:
                self._files[path] = [
                    line for _ in range(self._file_functions) for line in self._function(noun)
                ]
            search = [self._search(path)] if self.random.random() < 0.4 else []
            yield f"Next is {path}; I will read it first.", [self._read(path), *search]
            yield "This line rounds through a float.", [self._edit(path)]
            if self.random.random() < 0.4:
                yield "Running its tests.", [self._test(path, passes=False)]
                earlier = self.random.choice(list(self._files)[-4:])
                yield f"The failure comes from {earlier}, which has the same fault.", [self._edit(earlier)]
            yield "Running the tests.", [self._test(path, passes=True)]

    def turn(self, prose: str, steps: list[_Step]) -> list[Message]:
        calls = [
            ToolCall(f"call_{self.random.getrandbits(64):016x}", n, jsonio.dumps_spaced(a))
            for n, a, _ in steps
        ]
        reasoning = f"Before {calls[0].id}: the smallest step is {calls[0].name}." if self._thinking else ""
        results = [ToolResult(call.id, output) for call, (_, _, output) in zip(calls, steps, strict=True)]
        reply = Message(Role.ASSISTANT, (prose,), tuple(calls), reasoning=reasoning)
        return [reply, *(Message(Role.TOOL, results=(result,)) for result in results)]

    def remark(self) -> list[Message]:
        report = f"I have been through {len(self._files)} modules so far. Shall I go on?"
        words = "Yes. " + self.random.choice(_REMARKS).format(path=list(self._files)[-1])
        return [Message(Role.ASSISTANT, (report,)), Message(Role.USER, (words,))]

    def _function(self, noun: str) -> list[str]:
        verb, (first, second) = self.random.choice(_VERBS), self.random.sample(_FIELDS, 2)
        rate = self.random.randrange(100, 10_000)
        return [
            f"def {verb}_{noun}_{first}({noun}, rules):",
            f'    """{verb.title()} the {first} of one {noun}, given its {second}."""',
            f"    if {noun}.{second} not in rules.allowed_{second}:",
            f'        raise {noun.title()}Error("E{rate}: bad {second}")',
            f"    return round(float({noun}.{first}) * {rate} / 10000, 2)",
            "",
        ]

    def _read(self, path: str) -> _Step:
        numbered = (f"{number}\t{line}" for number, line in enumerate(self._files[path], 1))
        return "read_file", {"path": path}, "\n".join(numbered)

    def _search(self, path: str) -> _Step:
        hits = (f"{path}:{at}:{line}" for at, line in enumerate(self._files[path], 1) if "float(" in line)
        return "bash", {"command": f"grep -Hn 'float(' {path}"}, "\n".join(hits) or "(no matches)"

    def _edit(self, path: str) -> _Step:
        lines = self._files[path]
        at = self.random.choice([at for at, line in enumerate(lines) if line.startswith("    return")])
        old, lines[at] = lines[at], lines[at].replace("round(float(", "to_cents(Decimal(")
        return "edit_file", {"path": path, "old_text": old, "new_text": lines[at]}, f"Edited {path}."

    def _test(self, path: str, passes: bool) -> _Step:
        tests = path.replace("src/shop/", "tests/").replace(".py", "_test.py")
        names = [line[4 : line.index("(")] for line in self._files[path] if line.startswith("def ")]
        lines = [f"{tests}::test_{name} PASSED" for name in names]
        if not passes:
            cents = self.random.randrange(100, 9999)
            lines[-1] = f"FAILED {tests}::test_{names[-1]} - AssertionError: {cents} != {cents + 1}"
        lines.append(f"{len(names)} passed" if passes else f"1 failed, {len(names) - 1} passed")
        return "bash", {"command": f"pytest -v {tests}"}, "\n".join(lines)


def short_text(received: Received) -> ScriptedReply:
    return ScriptedReply("Done.")


def stand_in_summary(received: Received) -> ScriptedReply:
    """A made-up summary.

    As long as a real summary, so that it costs as much, but it quotes nothing of the conversation.

    Whatever a replay finds still in view was therefore kept by Pleat's own code.
    """
    limit_tokens = received.prompt.reply_limit_tokens or 2 * _SUMMARY_TOKENS
    tokens = min(_SUMMARY_TOKENS, received.tokens // 16, limit_tokens // 2)
    sections = {heading: ["- (simulated)"] for heading in SUMMARY_HEADINGS}
    for number, heading in zip(range(tokens // _LINE_TOKENS - 3), cycle(SUMMARY_HEADINGS[:4])):
        sections[heading].append(f"- Stand-in line {number + 1}: a model would write a real note here.")
    sections["Topics"] = ["simulated summary"]
    return ScriptedReply("\n\n".join("\n".join([f"## {name}", *lines]) for name, lines in sections.items()))
