"""What `pleat connect` has changed, kept in the user's config folder for `disconnect` and `status`.

A settings file can hold keys, so a record has only the parts of it that were replaced.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from proxy import jsonio
from proxy.errors import UserError
from proxy.locations import user_file
from proxy.textfile import read_text, write_privately


class Edit(Struct, frozen=True):
    """One value that was set."""

    keys: tuple[str, ...]
    old: str | None
    new: str
    kept_tables: int
    """How many of the tables on its way were there before."""
    splice: tuple[int, str, str]
    """Where the text was changed, and its old and new characters there."""


class FileChange(Struct, frozen=True):
    """The edits of one file, in order."""

    path: str
    edits: list[Edit]
    created: list[str]
    """The file and the folders that were not there before, innermost first."""


def _path(environ: Mapping[str, str]) -> Path:
    return user_file(environ).with_name("connections.json")


def load(environ: Mapping[str, str] = os.environ) -> dict[str, list[FileChange]]:
    """By agent. Its own file is the last. Raises UserError."""
    if not (path := _path(environ)).exists():
        return {}
    try:
        return msgspec.convert(jsonio.loads(read_text(path)), dict[str, list[FileChange]])
    except ValueError:
        raise UserError(f"{path} is damaged; delete it, and mend the agents' settings yourself.") from None


def save(connections: Mapping[str, list[FileChange]], environ: Mapping[str, str] = os.environ) -> None:
    if connections:
        write_privately(_path(environ), jsonio.dumps(msgspec.to_builtins(connections)))
    else:
        _path(environ).unlink(missing_ok=True)


def given_urls() -> set[str]:
    """The base URLs that agents have been given. Raises UserError."""
    return {edit.new for *_, own in load().values() for edit in own.edits if edit.new.startswith("http")}


def connected() -> list[str]:
    """The agents whose settings still have the address that they were given. Raises UserError."""
    files = {agent: (Path(own.path), own.edits[0].new) for agent, (*_, own) in load().items()}
    return [agent for agent, (path, url) in files.items() if path.is_file() and url in read_text(path)]
