"""Text on its way in and out: files as people save them, private files, and terminals."""

import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

from proxy.errors import UserError
from proxy.jsonio import detect_encoding

# Escape sequences, marks that reverse the direction of text, and halves of characters.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def decode_text(data: bytes, name: str) -> str:
    """The text of UTF-8, UTF-16 or UTF-32 bytes, with or without a byte order mark. Lines end in `\\n`."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), detect_encoding(data)).read()
    except UnicodeDecodeError as fault:
        line = fault.object.count(b"\n", 0, fault.start) + 1
        raise UserError(f"{name}, line {line}: this is not UTF-8 text; save the file as UTF-8.") from None


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as fault:
        raise UserError(f"Cannot read {path}: {fault.strerror}; check the path.") from None


def write_privately(path: Path, data: bytes) -> None:
    """Replace a file atomically, readable by its owner only."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    unfinished.touch(0o600)
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    except OSError:
        unfinished.unlink(missing_ok=True)
        raise


def write_output(path: Path, chunks: Iterable[bytes]) -> None:
    """Write a private file that the user named. In place, so that a link, a pipe or /dev/stdout works too."""
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(chunks)
    except OSError as fault:
        raise UserError(f"Cannot write {path}: {fault.strerror}; choose another --out.") from None


def printable(text: str) -> str:
    """Text that cannot steer a terminal. Tabs and line ends stay."""
    return _UNSAFE.sub("\ufffd", text)
