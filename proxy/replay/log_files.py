"""Read a file as JSON values, however it was saved."""

import gzip
import re
import zlib
from pathlib import Path
from typing import Any

from proxy import jsonio
from proxy.errors import UserError
from proxy.textfile import decode_text

_GZIP_MARK = b"\x1f\x8b"
# What editors, exports and `cat` leave between values: marks, separators, comments and Markdown fences.
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a\x1e\0]|(?:#|//|```).*)*+")


def read_log_text(path: Path) -> str:
    """A log file's text. Decompressed where the content is gzip, whatever the file's name says."""
    data = _read_bytes(path)
    whole_lines, _, last_line = data.rpartition(b"\n")
    if whole_lines and last_line.startswith(b'{"') and not last_line.rstrip().endswith(b"}"):
        # A half-written line can end inside a character.
        data = whole_lines + b"\n" + last_line.decode(errors="ignore").encode()
    return decode_text(data, str(path))


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if data.startswith(_GZIP_MARK) else data
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{path} is a damaged gzip file; copy or compress it again.") from None
    except OSError as fault:
        raise UserError(f"Cannot read {path}: {fault.strerror}; name a log file.") from None


def read_values(text: str, name: str) -> tuple[list[Any], list[str]]:
    """The JSON values in a text, and notes for the user. JSON has one value, and JSONL several."""
    values: list[Any] = []
    at = _skip(text, 0)
    while at < len(text):
        try:
            value, end = jsonio.loads_at(text, at)
        except RecursionError:
            raise UserError(
                f"{name} is nested too deeply to be a log; check that it is the right file."
            ) from None
        except ValueError as fault:
            line = text.count("\n", 0, at) + 1
            # A log that is still being written may end in half a line.
            if values and text[at] == "{" and "\n" not in text[at:]:
                return values, [f"line {line} is cut off, and was left out"]
            where = f"{name}, line {getattr(fault, 'lineno', line)}"
            problem = (
                getattr(fault, "msg", "a number is too long").removesuffix(" at").removesuffix(" starting")
            )
            raise UserError(
                f"{where}: this is not JSON ({problem}); mend it, or save the log again."
            ) from None
        values.append(value)
        at = _skip(text, end)
    return values, []


def _skip(text: str, at: int) -> int:
    found = _BETWEEN.match(text, at)
    return found.end() if found else at
