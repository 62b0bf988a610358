"""Find agents' logs: in their usual folders, or among the files and folders that the user names."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from proxy.errors import UserError
from proxy.replay.logs.reader import LogReader, Unread
from proxy.replay.logs.records import first_records
from proxy.replay.logs.registry import READERS, reader_of


@dataclass(frozen=True, eq=False, slots=True)
class LogFile:
    """One log, with the reader of the agent that wrote it."""

    reader: LogReader
    path: Path
    size_bytes: int
    changed_seconds: float


@dataclass(frozen=True, slots=True)
class Flaw:
    """Something in a log, or a whole file or folder, that could not be read."""

    agent: str
    path: Path
    unread: Unread


@dataclass
class Findings:
    """The logs that were written to since a given time, and where they were sought."""

    since_seconds: float
    looked_in: list[tuple[LogReader, Path]] = field(default_factory=list)
    files: list[LogFile] = field(default_factory=list)
    older_files: int = 0
    flaws: list[Flaw] = field(default_factory=list)
    _taken: set[str] = field(default_factory=set)

    def holds(self, path: Path) -> bool:
        return os.path.realpath(path) in self._taken

    def look_in_own_folders(self, reader: LogReader, home: Path, environ: Mapping[str, str]) -> None:
        for folder in dict.fromkeys(reader.folders(home, environ)):
            self.looked_in.append((reader, folder))
            self._try(folder, [reader], reader.agent)
            self.look_in(folder, [reader])

    def look_in(self, folder: Path, readers: Sequence[LogReader]) -> None:
        """Take the logs at any depth."""
        agent = readers[0].agent if len(readers) == 1 else ""
        for path in self._files_in(folder, agent):
            fitting = [one for one in readers if any(fnmatch(path.name, name) for name in one.patterns)]
            if fitting:
                self._try(path, fitting, agent)

    def add_named(self, path: Path) -> None:
        """Take a file of any name, if it is an agent's log."""
        try:
            if path.is_file() and not self.holds(path) and (reader := reader_of(path)):
                self._add(reader, path)
        except OSError as fault:
            raise UserError(f"Cannot read {path}: {fault.strerror}; name a log file.") from None

    def _try(self, path: Path, readers: Sequence[LogReader], agent: str) -> None:
        """Take the path, if it is a file and a log of one of these."""
        try:
            if not self.holds(path) and path.is_file():
                self._look_at(path, readers)
        except OSError as fault:
            self.flaws.append(Flaw(agent, path, _unreadable(fault)))

    def _look_at(self, path: Path, readers: Sequence[LogReader]) -> None:
        if all(reader.changed_seconds(path) < self.since_seconds for reader in readers):
            self.older_files += 1
            return
        records = first_records(path)
        if reader := next((reader for reader in readers if reader.recognises(path, records)), None):
            self._add(reader, path)
        elif self._is_in_own_folder(path, readers[0]) and path.suffix == ".jsonl" and path.stat().st_size:
            self.flaws.append(Flaw(readers[0].agent, path, Unread("a file in an unknown format")))

    def _is_in_own_folder(self, path: Path, reader: LogReader) -> bool:
        return any(owner is reader and path.is_relative_to(folder) for owner, folder in self.looked_in)

    def _add(self, reader: LogReader, path: Path) -> None:
        self._taken.add(os.path.realpath(path))
        self.files.append(LogFile(reader, path, path.stat().st_size, reader.changed_seconds(path)))

    def _files_in(self, folder: Path, agent: str) -> Iterator[Path]:
        def note(fault: OSError) -> None:
            if not isinstance(fault, FileNotFoundError | NotADirectoryError):
                self.flaws.append(Flaw(agent, Path(fault.filename), _unreadable(fault)))

        for inner, _, names in os.walk(folder, onerror=note):
            yield from (Path(inner, name) for name in sorted(names))


def readers_named(names: Sequence[str]) -> list[LogReader]:
    """The readers of these agents, each by its name or its command; or all. Raises UserError."""
    chosen = []
    for name in filter(
        None, ("-".join(part.lower().split()) for given in names for part in given.split(","))
    ):
        reader = next((one for one in READERS.values() if name in (one.agent, one.command)), None)
        if not reader:
            raise UserError(f"--agent: no logs of {name!r} can be read; choose from {', '.join(READERS)}.")
        chosen.append(reader)
    return [reader for reader in READERS.values() if reader in chosen or not chosen]


def _unreadable(fault: OSError) -> Unread:
    return Unread(f"cannot be opened ({fault.strerror})")
