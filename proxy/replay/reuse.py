"""What a reply took from its history, and how much of that a forwarded prompt still showed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from proxy import jsonio
from proxy.history.message import Message, Role
from proxy.simulator import Tool

_WORD = re.compile(r"[A-Za-z0-9_]+(?:[./-][A-Za-z0-9_]+)*")
# What sets a name apart from a word of the language: snake_case, camelCase, a path or suffix, or digits.
_NAME_LIKE = re.compile(r"[_./]|[a-z][A-Z]|[A-Za-z]-?\d|\d[A-Za-z]")
_NAME_CHARS = range(5, 201)
_LINE_CHARS = 24


@dataclass(slots=True)
class Reuse:
    """How many names and lines a reply took from its history, and how many of them its prompt still held."""

    names: int = 0
    names_in_view: int = 0
    lines: int = 0
    lines_in_view: int = 0


class ReuseMeter:
    """A meter for the calls of one conversation."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools_text = jsonio.dumps(
            [[tool.name, tool.description, tool.parameters] for tool in tools]
        ).decode()

    def measure(self, history: Sequence[Message], forwarded: str) -> Reuse:
        """`history` ends with the reply. Its system text and the tools are never lost, and do not count."""
        *prompt, reply = history
        fixed = "\n".join(
            [self._tools_text, *(message.text for message in prompt if message.role is Role.SYSTEM)]
        )
        whole = "\n".join(text for message in prompt for text in _texts_of(message))
        said = "\n".join(
            [reply.text, *(text for call in reply.calls for text in _argument_texts(call.arguments))]
        )
        names = [name for name in _names_in(said) if _has_name(whole, name) and not _has_name(fixed, name)]
        lines = [line for line in _long_lines(said) if _has_line(whole, line) and not _has_line(fixed, line)]
        return Reuse(
            names=len(names),
            names_in_view=sum(1 for name in names if _has_name(forwarded, name)),
            lines=len(lines),
            lines_in_view=sum(1 for line in lines if _has_line(forwarded, line)),
        )


def _texts_of(message: Message) -> Iterator[str]:
    yield from (result.text for result in message.results)
    yield message.text
    yield from (f"{call.name} {call.arguments}" for call in message.calls)


def _names_in(text: str) -> set[str]:
    words = (
        word for word in _WORD.findall(text) if len(word) in _NAME_CHARS and word.lower() != word.upper()
    )
    return set(filter(_NAME_LIKE.search, words))


def _long_lines(text: str) -> set[str]:
    return {line for line in map(str.strip, text.splitlines()) if len(line) >= _LINE_CHARS}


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
