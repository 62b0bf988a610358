"""A settings file that is edited, and the undoing of that."""

import contextlib
import os
from pathlib import Path

from proxy.agents.agent import Keys
from proxy.connecting import documents
from proxy.connecting.records import Edit, FileChange
from proxy.errors import UserError
from proxy.hashing import encoded, short_hash
from proxy.jsonio import JsonObject
from proxy.textfile import write_privately

_BYTE_ORDER_MARK = "\ufeff"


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
        before, self._text = self._text, documents.with_value(self._text, self.path.suffix, keys, new)
        if self.value(keys) != new:
            raise UserError(f"Pleat cannot edit {self.path}, and left it alone; see docs/agents.md.")
        start = _shared_chars(before, self._text)
        shared = _shared_chars(before[start:][::-1], self._text[start:][::-1])
        splice = (start, len(self._text) - shared, before[start : len(before) - shared])
        self.edits.append(Edit(keys, old, new, tables, splice))

    def change(self) -> FileChange:
        created = [str(path) for path in (self.path, *self.path.parents) if not os.path.lexists(path)]
        return FileChange(str(self.path), self.edits, self._digest(), created)

    def undo(self, change: FileChange) -> list[Edit]:
        """Take the edits back, on disk too. Returns those whose value the user has changed, which stays."""
        is_untouched, overruled = self._digest() == change.digest, []
        for edit in reversed(change.edits):
            start, end, old_text = edit.splice
            if is_untouched:
                self._text = self._text[:start] + old_text + self._text[end:]
            elif self.value(edit.keys) != edit.new:
                overruled.append(edit)
            else:
                self._text = documents.with_value(self._text, self.path.suffix, edit.keys, edit.old)
                for depth in range(len(edit.keys) - 1, edit.kept_tables, -1):
                    if self.value(edit.keys[:depth]) == {}:
                        self._text = documents.with_value(
                            self._text, self.path.suffix, edit.keys[:depth], None
                        )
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

    def _digest(self) -> str:
        return short_hash(encoded(self._text)).hex()


def _shared_chars(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  # these are no paths
