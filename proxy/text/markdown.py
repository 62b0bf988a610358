"""Markdown in which a conversation's text stays text: it cannot open a heading, a link or an HTML tag."""

import re
from collections.abc import Iterable, Mapping

from proxy.textfile import printable


def document(title: str, lead: str, sections: Mapping[str, str]) -> str:
    """A whole file: a title, an opening paragraph, and each section under its heading."""
    body = "".join(f"\n## {heading}\n\n{text or 'None recorded.'}\n" for heading, text in sections.items())
    # These files get printed to terminals too. Half a character would make one invalid UTF-8.
    return printable(f"# {title}\n\n{lead}\n{body}".replace("\r\n", "\n"))


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def block(text: str) -> str:
    """The text as a code block, or nothing for a blank one."""
    text = text.strip()
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}" if text else ""


def code(text: str) -> str:
    """The text as inline code."""
    text = " ".join(text.split()) or "nothing"
    gap = " " if "`" in text else ""
    return f"{_ticks(text, 1)}{gap}{text}{gap}{_ticks(text, 1)}"


def escaped(text: str) -> str:
    """The text on one line with its markup escaped, to follow something else on that line."""
    return re.sub(r"([\\<\[\]])", r"\\\1", " ".join(text.split()))


def _ticks(text: str, least: int) -> str:
    """A run of backticks longer than any in the text."""
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
