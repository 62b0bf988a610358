"""Markdown in which a conversation's text stays text: it cannot open a heading, a link or an HTML tag."""

import re
from collections.abc import Iterable, Mapping

from proxy.textfile import printable

# These files get printed to terminals too. Half a character would make one invalid UTF-8.


def document(title: str, lead: str, sections: Mapping[str, str]) -> str:
    body = "".join(f"\n## {heading}\n\n{text or 'None recorded.'}\n" for heading, text in sections.items())
    return printable(f"# {title}\n\n{lead}\n{body}".replace("\r\n", "\n"))


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def block(text: str) -> str:
    text = text.strip()
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}" if text else ""


def code(text: str) -> str:
    text = " ".join(text.split()) or "nothing"
    gap = " " if "`" in text else ""
    return f"{_ticks(text, 1)}{gap}{text}{gap}{_ticks(text, 1)}"


def escaped(text: str) -> str:
    """For the rest of a line that has already begun."""
    return re.sub(r"([\\<\[\]])", r"\\\1", " ".join(text.split()))


def _ticks(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
