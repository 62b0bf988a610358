"""A folder of the user's own text documents, as passages for recall."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from threading import Lock

import structlog

from proxy.compaction import Corpus, Passage, split_passages, with_headings
from proxy.errors import UserError
from proxy.textfile import decode_text

_SUFFIXES = frozenset({".md", ".markdown", ".mdx", ".txt", ".text", ".rst", ".adoc", ".org", ".csv", ".tsv"})
_FILE_BYTES = 2**20
_TOTAL_BYTES = 8 * 2**20
_MOST_ENTRIES = 5000

_Version = tuple[int, int, int, int]
log = structlog.get_logger()


class Documents:
    """Reads a file again only when it has changed. Blocks, and is safe across threads."""

    def __init__(self, folder: Path, passage_tokens: int) -> None:
        self._folder, self._passage_tokens = folder, passage_tokens
        self._files: dict[Path, tuple[_Version, list[Passage]]] = {}
        self._corpus = Corpus([])
        self._warned: set[str] = set()
        self._lock = Lock()

    def corpus(self) -> Corpus:
        with self._lock:
            files: dict[Path, tuple[_Version, list[Passage]]] = {}
            left_bytes = _TOTAL_BYTES
            for path, status in self._listing():
                if status.st_size > min(_FILE_BYTES, left_bytes):
                    self._warn(f"{path} is left out: a document may have 1 MiB, and the folder 8 MiB.")
                    continue
                left_bytes -= status.st_size
                version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                known = self._files.get(path)
                files[path] = known if known and known[0] == version else (version, self._read(path))
            if files != self._files:
                self._corpus = Corpus(passage for _, passages in files.values() for passage in passages)
            self._files = files
            return self._corpus

    def _listing(self) -> Iterator[tuple[Path, os.stat_result]]:
        """Regular files only: no link is followed, and hidden entries are passed over."""
        entries = 0
        walk = os.walk(self._folder, onerror=lambda e: self._warn(f"Cannot list {e.filename}: {e.strerror}."))
        for parent, folders, names in walk:
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(names)[: _MOST_ENTRIES - entries]:
                path = Path(parent, name)
                if name.startswith(".") or path.suffix.lower() not in _SUFFIXES:
                    continue
                try:
                    status = path.lstat()
                except OSError:
                    continue
                if stat.S_ISREG(status.st_mode):
                    yield path, status
            entries += 1 + len(names)
            if entries > _MOST_ENTRIES:
                self._warn(f"Only the first {_MOST_ENTRIES} entries of {self._folder} are read.")
                return

    def _read(self, path: Path) -> list[Passage]:
        try:
            # The flags hold even if a link or a pipe has taken the file's place since it was listed.
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                text = decode_text(file.read(_FILE_BYTES) or b"", str(path))
        except (OSError, UserError) as fault:
            self._warn(str(fault))
            return []
        name = path.relative_to(self._folder).as_posix()
        return [Passage(name, piece) for piece in with_headings(split_passages(text, self._passage_tokens))]

    def _warn(self, problem: str) -> None:
        if problem not in self._warned and len(self._warned) < 100:
            self._warned.add(problem)
            log.warning("recall cannot use all documents", problem=problem)
