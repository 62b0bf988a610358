"""Reading logs that are one JSON document, an item at a time, so that size and damage cost little."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.replay.logs.reader import Unread

ITEM = "[]"
"""The name under which `json_members` yields each item of the document's long list."""

_CHUNK_CHARS, _LONGEST_VALUE_CHARS = 2**16, 2**26
_LONGEST_TOKEN_CHARS = 16
_SEPARATORS = re.compile(r"[\s,:]*")
_OBJECT_START = re.compile(r'\{\s*"')
_CUT_OFF = Unread("a file that is cut off or damaged")


def json_members(
    path: Path, is_item: Callable[[JsonObject], bool], long_list: str = "messages"
) -> Iterator[tuple[str, Any] | Unread]:
    """A document's members by name, with its `long_list` item by item. Raises OSError.

    A document that is a list has only items. After damage, reading goes on at the next object that `is_item`.
    """
    with _opened(path) as file:
        text = _Text(file)
        with suppress(ValueError):
            yield from _members(text, is_item, long_list)
            if text.has_ended():
                return
        yield _CUT_OFF
        while (item := text.next_object(is_item)) is not None:
            yield ITEM, item


def opening(path: Path, records: list[JsonObject]) -> JsonObject:
    """A document's members as far as its first item, which is under `ITEM`. Empty for other kinds of file."""
    found: JsonObject = {}
    if len(records) > 1 and path.suffix != ".json":
        return found
    for member in json_members(path, lambda _: True):
        if isinstance(member, Unread):
            break
        found[member[0]] = member[1]
        if member[0] == ITEM:
            break
    return found


def small_document(path: Path) -> Any:
    """The value in a file beside a log. None if there is no such file, or it cannot be read."""
    try:
        return jsonio.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _members(
    text: "_Text", is_item: Callable[[JsonObject], bool], long_list: str
) -> Iterator[tuple[str, Any] | Unread]:
    if text.take("["):
        yield from _items(text, is_item)
        return
    if not text.take("{"):
        raise ValueError("no JSON document")
    has_list = False
    while not text.take("}"):
        name = text.value()
        if name == long_list and text.take("["):
            has_list = True
            yield from _items(text, is_item)
        else:
            yield str(name), text.value()
    if not has_list:
        yield Unread("a file without its messages")


def _items(text: "_Text", is_item: Callable[[JsonObject], bool]) -> Iterator[tuple[str, Any] | Unread]:
    number = 0
    while not text.take("]"):
        number += 1
        item = text.value()
        if isinstance(item, dict) and is_item(item):
            yield ITEM, item
        else:
            yield Unread("a message of an unknown shape", f"message {number}")


def _opened(path: Path) -> IO[str]:
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith(b"\x1f\x8b"):
        return io.TextIOWrapper(gzip.GzipFile(path), "utf-8-sig", "replace")
    return path.open(encoding=jsonio.detect_encoding(start), errors="replace")


class _Text:
    """The part of a file that has not been parsed yet."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._held, self._at = file, "", 0

    def take(self, marks: str) -> str:
        """Pass and return the next character if it is one of these."""
        self._pass_separators()
        mark = self._held[self._at : self._at + 1]
        if mark and mark in marks:
            self._at += 1
            return mark
        return ""

    def has_ended(self) -> bool:
        self._pass_separators()
        return self._at == len(self._held)

    def value(self) -> Any:
        """Parse the next value, or raise ValueError and stay before it."""
        self._pass_separators()
        while True:
            try:
                value, end = jsonio.loads_at(self._held, self._at)
            except RecursionError:
                raise ValueError("nested too deeply") from None
            except ValueError as fault:
                near_end = len(self._held) - getattr(fault, "pos", 0) < _LONGEST_TOKEN_CHARS
                if (near_end or str(fault).startswith("Unterminated")) and self._read_more():
                    continue
                raise
            # A number may go on in the next chunk.
            if len(self._held) - end >= _LONGEST_TOKEN_CHARS or not self._read_more():
                self._at = end
                return value

    def next_object(self, wanted: Callable[[JsonObject], bool]) -> JsonObject | None:
        """Search for the next whole object that is wanted."""
        while True:
            if found := _OBJECT_START.search(self._held, self._at):
                self._at = found.start()
                try:
                    if wanted(value := self.value()):
                        return dict(value)
                except ValueError:
                    self._at += 1
                continue
            brace = self._held.rfind("{", self._at)
            self._at = brace if brace >= 0 and not self._held[brace + 1 :].strip() else len(self._held)
            if not self._read_more():
                return None

    def _pass_separators(self) -> None:
        while True:
            if passed := _SEPARATORS.match(self._held, self._at):
                self._at = passed.end()
            if self._at < len(self._held) or not self._read_more():
                return

    def _read_more(self) -> bool:
        waiting = len(self._held) - self._at
        if waiting > _LONGEST_VALUE_CHARS:
            return False
        try:
            more = self._file.read(max(_CHUNK_CHARS, 3 * waiting))
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return False
        if more:
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)
