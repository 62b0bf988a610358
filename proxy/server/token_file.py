"""The token that Pleat makes for itself where no `admin_token` is set, and the address that carries one."""

import contextlib
import os
import secrets
from pathlib import Path
from urllib.parse import quote

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.textfile import read_text, write_privately

_FILE = "admin-token"
_LEAST_CHARS = 8


def token_of(settings: Settings) -> str:
    """The `admin_token`, or else the data folder's token, which is made if need be. Raises UserError."""
    if settings.admin_token:
        return settings.admin_token
    path = settings.data_dir / _FILE
    try:
        if not path.exists():
            _create(path)
    except OSError as fault:
        raise UserError(f"Cannot make {path}: {fault.strerror}; set admin_token.") from None
    token = read_text(path).strip()
    if len(token) < _LEAST_CHARS:
        raise UserError(f"{path} holds no token; delete it, and Pleat makes a new one.")
    return token


def sign_in_address(origin: str, token: str) -> str:
    """The dashboard's address. The token is in the fragment, which a browser sends to no server."""
    return f"{origin}/pleat/#token={quote(token, safe='', errors='surrogatepass')}"


def _create(path: Path) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    write_privately(draft, f"{secrets.token_hex(16)}\n".encode())
    try:
        # Unlike a rename, a link never replaces the token of a process that came first.
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()
