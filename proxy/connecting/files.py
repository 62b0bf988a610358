"""A settings file that is edited, and the undoing of that."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from proxy.agents.agent import Keys
from proxy.connecting import documents
from proxy.connecting.records import Edit, FileChange
from proxy.errors import UserError
from proxy.jsonio import JsonObject
from proxy.textfile import write_privately

_BYTE_ORDER_MARK = "\ufeff"
_MOST_PLACES = 20


class EditedFile:
    """A file's text, which nothing changes on disk until `save`. All methods raise UserError."""

    def __init__(self, path: Path, *, allows_comments: bool = True) -> None:
        self.path, self._allows_comments = path, allows_comments
        self.edits: list[Edit] = []
        try:
            whole = path.read_bytes().decode() if path.exists() else ""
        except OSError as fault:
            raise UserError(f"Cannot read {path}: {fault.strerror}. It was left alone.") from None
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text, and was left alone; save it as UTF-8.") from None
        self._text = whole.removeprefix(_BYTE_ORDER_MARK)
        self._mark = whole[: len(whole) - len(self._text)]

    @property
    def settings(self) -> JsonObject:
        try:
            return documents.parsed(self._text, self.path.suffix, allows_comments=self._allows_comments)
        except (ValueError, RecursionError) as fault:
            raise UserError(f"{self.path} does not parse, and was left alone: {fault}") from None

    def value(self, keys: Keys) -> object:
        try:
            return documents.value_at(self.settings, keys)
        except ValueError as fault:
            raise UserError(f"{self.path} was left alone, since {fault}.") from None

    def set(self, keys: Keys, new: str) -> None:
        if (old := self.value(keys)) == new:
            return
        if not isinstance(old, str | None):
            raise UserError(f"{self.path} was left alone, since its {'.'.join(keys)} is not text.")
        tables = sum(self.value(keys[:depth]) is not None for depth in range(1, len(keys)))
        before, wanted = self._text, self._values_with(keys, new)
        with contextlib.suppress(ValueError):
            self._text = documents.with_value(before, self.path.suffix, keys, new)
        if self._values(self._text) != wanted:
            raise UserError(
                f"Pleat cannot edit {self.path} as it is written; see docs/agents.md for the setting."
            )
        start = _shared_chars(before, self._text)
        shared = _shared_chars(before[start:][::-1], self._text[start:][::-1])
        old_text, new_text = (text[start : len(text) - shared] for text in (before, self._text))
        self.edits.append(Edit(keys, old, new, tables, (start, old_text, new_text)))

    def change(self) -> FileChange:
        created = [str(path) for path in (self.path, *self.path.parents) if not os.path.lexists(path)]
        return FileChange(str(self.path), self.edits, created)

    def undo(self, change: FileChange, is_needed: Callable[[Edit], bool] = lambda _: False) -> list[Edit]:
        """Take the edits back, on disk too. Returns those that stay: the needed, and the user's own."""
        overruled = []
        for edit in reversed(change.edits):
            if self.value(edit.keys) != edit.new or is_needed(edit):
                overruled.append(edit)
            else:
                self._take_back(edit)
        if change.created and not self._text.strip():
            self.path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # a folder has other files by now
                for folder in change.created[1:]:
                    Path(folder).rmdir()
        elif len(overruled) < len(change.edits):
            self.save()
        return overruled

    def save(self) -> None:
        """Write through a link, and keep the file's mode."""
        real = self.path.resolve()
        try:
            mode = real.stat().st_mode if real.exists() else 0o600
            write_privately(real, (self._mark + self._text).encode())
            real.chmod(mode)
        except OSError as fault:
            raise UserError(f"Cannot write {self.path}: {fault.strerror}.") from None

    def _take_back(self, edit: Edit) -> None:
        """Put the old characters back, or where the new ones are no longer whole, the old value."""
        (start, old_text, new_text), text, suffix = edit.splice, self._text, self.path.suffix
        wanted, places = self._values_with(edit.keys, edit.old), re.finditer(re.escape(new_text), text)
        for at in sorted((place.start() for place in places), key=lambda at: abs(at - start))[:_MOST_PLACES]:
            if self._values(spliced := text[:at] + old_text + text[at + len(new_text) :]) == wanted:
                self._text = spliced
                return
        try:
            self._text = documents.with_value(text, suffix, edit.keys, edit.old)
            for depth in range(len(edit.keys) - 1, edit.kept_tables, -1):
                if self.value(edit.keys[:depth]) == {}:
                    self._text = documents.with_value(self._text, suffix, edit.keys[:depth], None)
        except ValueError as fault:
            raise UserError(f"{self.path} was left alone, since {fault}.") from None

    def _values(self, text: str) -> dict[Keys, str] | None:
        try:
            return documents.flattened(documents.parsed(text, self.path.suffix))
        except ValueError:
            return None

    def _values_with(self, keys: Keys, value: str | None) -> dict[Keys, str]:
        others = {way: text for way, text in documents.flattened(self.settings).items() if way != keys}
        return others if value is None else others | {keys: repr(value)}


def _shared_chars(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  # these are no paths
