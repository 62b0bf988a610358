"""Files that a command writes where the user asks. They hold a conversation's text, so they are private."""

import os
from pathlib import Path

from proxy.errors import UserError


def write_file(path: Path, data: bytes) -> None:
    """In place, so that a link, a pipe or /dev/stdout works too."""
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
    except OSError as fault:
        raise UserError(f"Cannot write {path}: {fault.strerror}; choose another --out.") from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as fault:
        reason = "it is not a folder" if isinstance(fault, FileExistsError) else fault.strerror
        raise UserError(f"Cannot write into {path}: {reason}; choose another --out.") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write into {path}: it is read-only; choose another --out.")
