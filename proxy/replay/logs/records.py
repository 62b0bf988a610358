"""Reading agents' log files, which may be huge, compressed or half written."""

import gzip
import io
import math
import re
import sys
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import IO, cast

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.replay.logs.reader import Unread

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_GZIP_MARK, _ZSTD_MARK, _BYTE_ORDER_MARK = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xef\xbb\xbf"
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_BUFFER_BYTES = 2**18
_LONGEST_LINE_BYTES = 2**26
_FIRST_LINES = 20
_NUMBER = re.compile(r"\s*[+-]?[\d.]+(?:[eE][+-]?\d+)?\s*")
_LARGEST_UNIX_SECONDS = 10**11
_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError, UnicodeError)


def json_lines(path: Path) -> Iterator[tuple[int, JsonObject] | Unread]:
    """Each object of a JSONL file with its line's number, one at a time. Raises OSError."""
    number = 0
    try:
        for number, line in enumerate(_lines(path), 1):
            if line is None:
                yield Unread("a line of over 64 MB", f"line {number}")
            elif (record := _object(line)) is not None:
                yield number, record
            elif line.strip(b" \t\r\n\0\x1a"):
                problem = "a line that is no JSON object" if line.endswith(b"\n") else "a half-written line"
                yield Unread(problem, f"line {number}")
    except _DAMAGE:
        yield Unread("a file that is cut off or damaged", f"after line {number}")


def first_records(path: Path) -> list[JsonObject]:
    """The objects on a file's first lines. Empty for a database, or for JSON that is spread over lines."""
    return [found[1] for found in islice(json_lines(path), _FIRST_LINES) if not isinstance(found, Unread)]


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


def _lines(path: Path) -> Iterator[bytes | None]:
    """A file's lines in UTF-8, with None for one that is too long to hold."""
    with io.BufferedReader(io.FileIO(path), _BUFFER_BYTES) as file:
        stream = _decompressed(file, file.peek(4))
        if cast(io.BufferedReader, stream).peek(2).startswith(_UTF16_MARKS):
            with io.TextIOWrapper(stream, "utf-16") as text:
                yield from (line.encode() for line in text)
            return
        while line := stream.readline(_LONGEST_LINE_BYTES):
            if len(line) < _LONGEST_LINE_BYTES:
                yield line.removeprefix(_BYTE_ORDER_MARK)
                continue
            while line and not line.endswith(b"\n"):
                line = stream.readline(_BUFFER_BYTES)
            yield None


def _decompressed(file: IO[bytes], start: bytes) -> IO[bytes]:
    if start.startswith(_GZIP_MARK):
        return cast(IO[bytes], gzip.GzipFile(fileobj=file))
    return cast(IO[bytes], zstd.ZstdFile(file)) if start.startswith(_ZSTD_MARK) else file


def _object(line: bytes) -> JsonObject | None:
    try:
        value = jsonio.loads(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
