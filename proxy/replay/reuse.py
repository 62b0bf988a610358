"""What a reply took from its history, and how much of that a forwarded prompt still showed.

A recorded agent cannot look again at what Pleat has folded, and a real one would. So a call is a re-read if
its reply needs text that is out of view: it makes an edit that quotes such a line, or it repeats several.
The newest text that held the line then counts as fetched, until the next compaction.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from proxy import jsonio
from proxy.history.file_use import file_use
from proxy.history.invocations import structured_call
from proxy.history.message import Message, Role
from proxy.simulator import Tool

_WORD = re.compile(r"[A-Za-z0-9_]+(?:[./-][A-Za-z0-9_]+)*")
# What sets a name apart from a word of the language: snake_case, camelCase, a path or suffix, or digits.
_NAME_LIKE = re.compile(r"[_./]|[a-z][A-Z]|[A-Za-z]-?\d|\d[A-Za-z]")
_NAME_CHARS = range(5, 201)
_LINE_CHARS = 24
_QUOTED_LINES = 3
"""A model may well write fewer from memory."""


@dataclass(slots=True)
class Reuse:
    """How many names and lines a reply took from its history, and how many of them its prompt still held."""

    names: int = 0
    names_in_view: int = 0
    lines: int = 0
    lines_in_view: int = 0
    reread_tokens: int = 0
    """The text that it would have had to fetch first. None of it is in `carried_tokens`."""
    carried_tokens: int = 0
    """What earlier re-reads would have added to its prompt."""


class ReuseMeter:
    """A meter for the calls of one conversation, in order. It remembers what they would have fetched."""

    def __init__(self, tools: Sequence[Tool], count: Callable[[str], int]) -> None:
        declared = [[tool.name, tool.description, tool.parameters] for tool in tools]
        self._tools_text, self._count = jsonio.dumps(declared).decode(), count
        self._fetched: dict[str, int] = {}
        """Each text, with its tokens."""
        self._forwarded_chars = 0

    def measure(self, history: Sequence[Message], forwarded: str) -> Reuse:
        """`history` ends with the reply. Its system text and the tools are never lost, and do not count."""
        *prompt, reply = history
        texts = [text for message in prompt for text in _texts_of(message)]
        system_texts = [message.text for message in prompt if message.role is Role.SYSTEM]
        whole, fixed = "\n".join(texts), "\n".join([self._tools_text, *system_texts])
        arguments = (text for call in reply.calls for text in _argument_texts(call.arguments))
        said = "\n".join([reply.text, *arguments])
        names = [name for name in _names_in(said) if _has_name(whole, name) and not _has_name(fixed, name)]
        lines = [line for line in _long_lines(said) if _has_line(whole, line) and not _has_line(fixed, line)]
        lost = [line for line in lines if not _has_line(forwarded, line)]

        if len(forwarded) < self._forwarded_chars:
            self._fetched.clear()
        self._forwarded_chars, carried_tokens = len(forwarded), sum(self._fetched.values())
        repeated = [line for line in lost if not self._has_fetched(line)]
        edited = [line for line in _lines_to_edit(reply) if not _has_line(forwarded, line)]
        for line in edited + repeated if len(repeated) >= _QUOTED_LINES else edited:
            # A line that the history never held is no loss of Pleat's.
            if not self._has_fetched(line) and (text := _first_with(line, reversed(texts))):
                self._fetched[text] = self._count(text)
        return Reuse(
            names=len(names),
            names_in_view=sum(1 for name in names if _has_name(forwarded, name)),
            lines=len(lines),
            lines_in_view=len(lines) - len(lost),
            reread_tokens=sum(self._fetched.values()) - carried_tokens,
            carried_tokens=carried_tokens,
        )

    def _has_fetched(self, line: str) -> bool:
        return bool(_first_with(line, self._fetched))


def _lines_to_edit(reply: Message) -> list[str]:
    """The lines that a reply's edits quote from their files."""
    edits = (edit for call in reply.calls for edit in file_use(structured_call(call)).edits)
    return [line.strip() for edit in edits for line in edit.before.splitlines() if line.strip()]


def _texts_of(message: Message) -> Iterator[str]:
    yield from (result.text for result in message.results)
    yield message.text
    yield from (f"{call.name} {call.arguments}" for call in message.calls)


def _names_in(text: str) -> set[str]:
    words = (
        word for word in _WORD.findall(text) if len(word) in _NAME_CHARS and word.lower() != word.upper()
    )
    return set(filter(_NAME_LIKE.search, words))


def _long_lines(text: str) -> list[str]:
    return [line for line in dict.fromkeys(map(str.strip, text.splitlines())) if len(line) >= _LINE_CHARS]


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
    return bool(_first_with(line, [text]))


def _first_with(line: str, texts: Iterable[str]) -> str:
    """The first text that holds the line, as it is or escaped as in a call's arguments."""
    spellings = {line, jsonio.dumps_spaced(line)[1:-1], jsonio.dumps_spaced(line, ascii_only=False)[1:-1]}
    return next((text for text in texts for spelling in spellings if spelling in text), "")
