"""The folder that `analyze --out` fills. It holds conversations' text, so it is private."""

import os
from pathlib import Path

from proxy.errors import UserError


def make_folder(path: Path) -> None:
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as fault:
        reason = "it is not a folder" if isinstance(fault, FileExistsError) else fault.strerror
        raise UserError(f"Cannot write into {path}: {reason}; choose another --out.") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write into {path}: it is read-only; choose another --out.")
