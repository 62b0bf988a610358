"""What a reply took from its history, and how much of that a forwarded prompt still showed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from proxy import jsonio
from proxy.history.message import Message
from proxy.simulator import Prompt

_WORD = re.compile(r"[A-Za-z0-9_]+(?:[./-][A-Za-z0-9_]+)*")
# What sets a name apart from a word of the language: snake_case, camelCase, a path or suffix, or digits.
_NAME_LIKE = re.compile(r"[_./]|[a-z][A-Z]|[A-Za-z]-?\d|\d[A-Za-z]")
_NAME_CHARS = range(5, 201)
_LINE_CHARS = 24


@dataclass(frozen=True, slots=True)
class Reused:
    """The names and lines that a reply took from its history."""

    names: Sequence[str] = ()
    lines: Sequence[str] = ()

    def still_in(self, prompt_text: str) -> "Reused":
        return Reused(
            [name for name in self.names if _has_name(prompt_text, name)],
            [line for line in self.lines if _has_line(prompt_text, line)],
        )


def reused_by(reply: Message, whole: Prompt) -> Reused:
    """What the reply took from its prompt.

    `whole` is the uncompacted prompt. Its system text and tools are never lost, so they do not count.
    """
    texts = [reply.text, *(text for call in reply.calls for text in _argument_texts(call.arguments))]
    words = {word for text in texts for word in _WORD.findall(text)}
    names = {w for w in words if len(w) in _NAME_CHARS and _NAME_LIKE.search(w) and w.lower() != w.upper()}
    lines = {line.strip() for text in texts for line in text.splitlines() if len(line.strip()) >= _LINE_CHARS}
    system_text = "\n".join(block.text for block in whole.blocks if block.role in ("system", "developer"))
    fixed = Reused(list(names), list(lines)).still_in(system_text)
    return Reused(sorted(names - {*fixed.names}), sorted(lines - {*fixed.lines})).still_in(whole.text)


def _argument_texts(arguments: str) -> Iterator[str]:
    try:
        pending = [jsonio.loads(arguments)]
    except ValueError:
        pending = [arguments]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | dict):
            pending += value.values() if isinstance(value, dict) else value


def _has_name(text: str, name: str) -> bool:
    """Whether the text holds the name as a whole word.

    In a call's arguments a line may begin after the two characters of an escape.
    """
    at = text.find(name)
    while at >= 0:
        before, after = text[max(0, at - 2) : at], text[at + len(name) : at + len(name) + 1]
        if not _WORD.match(after) and (not _WORD.match(before[-1:]) or before in ("\\n", "\\t")):
            return True
        at = text.find(name, at + 1)
    return False


def _has_line(text: str, line: str) -> bool:
    """Whether the text holds the line, as it is or escaped as in a call's arguments."""
    spellings = {line, jsonio.dumps_spaced(line)[1:-1], jsonio.dumps_spaced(line, ascii_only=False)[1:-1]}
    return any(spelling in text for spelling in spellings)
