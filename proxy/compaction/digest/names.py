"""Exact names: what a model cannot guess, ranked by how likely the agent is to need each again."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.compaction.digest.sources import Kind, Source
from proxy.compaction.digest.text import SCAN_CHARS

# Letters of alphabets are kept (the lead bytes C3 to D4). Scripts without spaces separate names.
_WORD_BYTES = bytes(
    byte
    if (chr(byte).isalnum() and byte < 128) or byte in b"_.-" or 0x80 <= byte < 0xC0 or 0xC3 <= byte <= 0xD4
    else 32
    for byte in range(256)
)
_LONGEST_CHARS = 200
_COINED = re.compile(r"[^\W_]_+[^\W_]|^_+\w|[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[A-Za-z]\d|\d[A-Za-z]|\d{5}")
_FILE_NAME = re.compile(r"[\w.-]*\w\.(?:[a-z]{1,4}|[a-z]\d)")
_ID = re.compile(r"\d[A-Za-z]+-?\d|[A-Za-z]\d+[A-Za-z]|\d{5}|[A-Z]{2}-?\d\d|[A-Z]\d[A-Z]|^\d\w*[A-Z]{2}")


class NameFinder:
    """Remembers the words that it has judged: most recur many times in one history."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, ...]] = {}

    def find(self, text: str) -> dict[str, None]:
        """In order of appearance."""
        found: dict[str, None] = {}
        known = self._known
        for at in range(0, len(text), SCAN_CHARS):
            spaced = text[at : at + SCAN_CHARS].encode("utf-8", "replace").translate(_WORD_BYTES)
            for word in dict.fromkeys(spaced.decode("utf-8", "ignore").split()):
                names = known.get(word)
                if names is None:
                    names = known[word] = _names_in_word(word)
                for name in names:
                    found[name] = None
        return found


def _names_in_word(word: str) -> tuple[str, ...]:
    word = word.strip(".-")
    if not 4 < len(word) <= _LONGEST_CHARS or (word.isalpha() and word[1:].islower()):
        return ()
    if "-" in word and "." not in word:
        return (word,) if _COINED.search(word) or _ID.search(word) else ()
    parts = [part for part in word.split(".") if len(part) > 4 and _COINED.search(part)]
    return (word, *parts) if _FILE_NAME.fullmatch(word) else tuple(parts)


@dataclass(slots=True)
class Name:
    text: str
    source: Source
    """Where it first appeared."""
    weight: float = 0.0


_WEIGHTS = {
    Kind.USER: 4.0,
    Kind.PROSE: 4.0,
    Kind.ARGUMENTS: 4.0,
    Kind.WRITTEN: 4.0,
    Kind.READ: 1.0,
    Kind.OUTPUT: 1.0,
}


def ranked_names(sources: Sequence[Source], finder: NameFinder, newest_turn: int) -> list[Name]:
    names: dict[str, Name] = {}
    for source in sources:
        found = finder.find(source.text)
        weight = _WEIGHTS[source.kind] / (20 + newest_turn - source.turn) / (10 + len(found)) ** 0.5
        for text in found:
            if (name := names.get(text)) is None:
                name = names[text] = Name(text, source)
                if len(found) <= 20 and _ID.search(text):
                    name.weight = 1.0
            name.weight += weight
    return sorted(names.values(), key=lambda name: -name.weight / (8 + len(name.text)))
