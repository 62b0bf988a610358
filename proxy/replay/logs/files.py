"""The one reader of JSON files: a record on each line, indented records, or one document.

- A file is opened once, so it may be a pipe. Only one top-level value is in memory at a time.
- A file reads the same in any Unicode encoding, with any line ends, and compressed.
- Text that yields no record yields a `Flaw`. Reading goes on at the next line that starts with `{`.
"""

import gzip
import io
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.replay.logs.reader import Flaw

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Record = tuple[int, JsonObject]
"""An object, after the number of the line on which it or its list begins."""
FileStart = list[Record | Flaw]

HALF_WRITTEN, NO_OBJECT = "a half-written or damaged line", "a value that is no JSON object"
_GZIP_MARK, _ZSTD_MARK, _SQLITE_MARK = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"SQLite format 3\0"
_LONGEST_VALUE_CHARS = 2**28
_FIRST_RECORDS = 20
# What editors, exports and `cat` leave between values: marks, separators, comments and Markdown fences.
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a\x1e\0]|(?:#|//|```).*)*+")
_UNDECODED = re.compile("[\udc80-\udcff]")
_NUMBER = re.compile(r"\s*[+-]?[\d.]+(?:[eE][+-]?\d+)?\s*")
_LARGEST_UNIX_SECONDS = 10**11


def json_records(path: Path) -> Iterator[Record | Flaw]:
    """The objects at a file's top level, and those of a list there. Raises OSError."""
    line = 0
    try:
        with _opened(path) as file:
            for line, text in _top_level_texts(file):
                yield from _records_in(text, line)
    except (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError):
        yield Flaw("a damaged gzip or zstd file", f"after line {line}")
    except UnicodeError:
        yield Flaw("damaged UTF-16 or UTF-32 text", f"after line {line}")


def first_records(path: Path) -> FileStart:
    """Enough of a regular file to tell whose log it is. Empty for a database. Raises OSError."""
    return [] if is_database(path) else list(islice(json_records(path), _FIRST_RECORDS))


def json_items(
    path: Path, is_item: Callable[[JsonObject], bool]
) -> Iterator[tuple[JsonObject, JsonObject] | Flaw]:
    """The items of a list, or of a document's `messages`, each after its document. Raises OSError."""
    for found in json_records(path):
        if isinstance(found, Flaw):
            yield found
            continue
        line, record = found
        is_document = isinstance(record.get("messages"), list)
        for number, item in enumerate(record["messages"] if is_document else [record], 1):
            if isinstance(item, dict) and is_item(item):
                yield record, item
            else:
                where = f"message {number}" if is_document else f"line {line}"
                yield Flaw("a message of an unknown shape", where)


def small_document(path: Path) -> Any:
    """The value in a file beside a log. None if there is no such file, or it cannot be read."""
    try:
        return jsonio.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def is_database(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MARK)) == _SQLITE_MARK


def unix_seconds(value: object) -> float | None:
    """A time in seconds, from seconds, Unix milliseconds or an ISO time."""
    if not isinstance(value, str | int | float):
        return None
    try:
        if isinstance(value, str) and not _NUMBER.fullmatch(value):
            moment = datetime.fromisoformat(value.strip())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        number = float(value)
    except (ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    return number / 1000 if number > _LARGEST_UNIX_SECONDS else number


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    with path.open("rb") as file:
        stream: Any = file
        if file.peek(4).startswith(_GZIP_MARK):
            stream = gzip.GzipFile(fileobj=file)
        elif file.peek(4).startswith(_ZSTD_MARK):
            stream = zstd.ZstdFile(file)
        yield io.TextIOWrapper(stream, jsonio.detect_encoding(stream.peek(4)[:4]), "surrogateescape")


def _top_level_texts(file: IO[str]) -> Iterator[tuple[int, str]]:
    """A file's text, cut before each line that begins a top-level object, with that line's number.

    An object inside another value always follows a comma, a colon or a bracket.
    """
    lines: list[str] = []
    first, chars, is_inside = 1, 0, True
    for number, line in enumerate(iter(partial(file.readline, _LONGEST_VALUE_CHARS), ""), 1):
        if line.startswith("{") and not is_inside:
            yield first, "".join(lines)
            lines, first, chars = [], number, 0
        if chars < _LONGEST_VALUE_CHARS:
            lines.append(line)
            chars += len(line)
        if not line.isspace():
            is_inside = line.rstrip().endswith((",", ":", "["))
    text, lines = "".join(lines), []  # a document's lines take more memory than its text
    yield first, text


def _records_in(text: str, line: int) -> Iterator[Record | Flaw]:
    if len(text) >= _LONGEST_VALUE_CHARS:
        yield Flaw("a record of over 256 MB", f"line {line}")
        return
    try:
        value = jsonio.loads(text.encode())
    except ValueError:
        yield from _records_among_other_text(text, line)
    else:
        yield from _objects_of(value, line)


def _records_among_other_text(text: str, line: int) -> Iterator[Record | Flaw]:
    if undecoded := _UNDECODED.search(text, 0, len(text) - 3):  # the last character may be half written
        yield Flaw("text that is not UTF-8", _line_of(text, undecoded.start(), 0, line))
    start = end = 0
    while (between := _BETWEEN.match(text, end)) and between.end() < len(text):
        line += text.count("\n", start, between.end())
        start = between.end()
        try:
            value, end = jsonio.loads_at(text, start)
        except (ValueError, RecursionError) as fault:
            yield _damage(text, start, line, fault)
            end = text.find("\n{", start) + 1 or len(text)
        else:
            yield from _objects_of(value, line)


def _damage(text: str, start: int, line: int, fault: Exception) -> Flaw:
    """What is wrong with the value that begins at `start`, on that line."""
    if isinstance(fault, RecursionError):
        return Flaw("JSON that is nested too deeply", f"line {line}")
    if text.startswith("{", start) and text.find("\n", start) < 0:
        return Flaw(HALF_WRITTEN, f"line {line}")
    at = min(getattr(fault, "pos", start), len(text.rstrip()))
    return Flaw("text that is not JSON, or is cut off", _line_of(text, at, start, line))


def _line_of(text: str, at: int, start: int, start_line: int) -> str:
    line = start_line + text.count("\n", start, at)
    return f"line {line}"


def _objects_of(value: object, line: int) -> Iterator[Record | Flaw]:
    for item in value if isinstance(value, list) else [value]:
        yield (line, item) if isinstance(item, dict) else Flaw(NO_OBJECT, f"line {line}")
