"""Find logs: in the agents' own folders, or among the files and folders that the user names.

A file that could be a log is taken, or is named among the omissions. A file is known by its content.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from proxy.errors import UserError
from proxy.replay.logs import READERS, saved
from proxy.replay.logs.files import NO_OBJECT, FileStart, first_records
from proxy.replay.logs.reader import Flaw, LogFile, LogReader, unreadable

_POSSIBLE_LOGS = ("*.json", "*.jsonl", "*.ndjson", "*.record", "*.db")


@dataclass(slots=True)
class Omission:
    """One kind of flaw in one file."""

    agent: str
    first: Flaw
    count: int = 0


@dataclass
class FoundLogs:
    """The logs that were written to since a given time, where they were sought, and what is not read."""

    since_seconds: float = 0
    looked_in: list[tuple[LogReader, Path]] = field(default_factory=list)
    files: list[LogFile] = field(default_factory=list)
    """Agents' logs."""
    others: list[Path] = field(default_factory=list)
    """Named files that are no agent's log, and may be saved conversations."""
    older_files: int = 0
    omissions: dict[Path, dict[str, Omission]] = field(default_factory=dict)
    """By file and problem."""
    left_out: list[str] = field(default_factory=list)
    """Why a named file or folder gave nothing."""
    _taken: set[str] = field(default_factory=set)

    def add_flaw(self, agent: str, path: Path, flaw: Flaw) -> None:
        self.omissions.setdefault(path, {}).setdefault(flaw.problem, Omission(agent, flaw)).count += 1

    def look_in_own_folders(self, reader: LogReader, home: Path, environ: Mapping[str, str]) -> None:
        for folder in dict.fromkeys(reader.folders(home, environ)):
            self.looked_in.append((reader, folder))
            for path in self._files_in(folder, reader.agent):
                try:
                    if path == folder or _matches(path, reader.patterns):
                        self._look_at_own(path, reader)
                except OSError as fault:
                    self.add_flaw(reader.agent, path, unreadable(fault))

    def look_at_named(self, path: Path) -> None:
        """Take a file of any name, or a pipe. Raises OSError."""
        is_agents = path.is_file() and self._take(path, first_records(path), READERS, named=True)
        if not is_agents and path not in self.others:
            self.others.append(path)

    def look_in_named(self, folder: Path, home: Path, environ: Mapping[str, str]) -> None:
        """Take agents' logs at any depth, and the other files that lie directly in the folder."""
        before = len(self._taken), len(self.others)
        usual = (place for reader in READERS for place in reader.folders(home, environ))
        own = {place.resolve() for place in filter(os.path.exists, usual)}
        # What lies beside an agent's own folders are its settings and its login.
        private = {above for path in own for above in path.parents} - {
            home.resolve(),
            *home.resolve().parents,
        }
        root = folder.resolve()
        for path in self._files_in(folder, ""):
            real = root / path.relative_to(folder)
            if real.parent in private and real not in own:
                continue
            try:
                if path.parent == folder and _matches(path, saved.READER.patterns) and not _is_metadata(path):
                    self.look_at_named(path)
                elif _matches(path, _POSSIBLE_LOGS):
                    self._look_at_nested(path)
            except OSError as fault:
                self.add_flaw("", path, unreadable(fault))
        if before == (len(self._taken), len(self.others)):
            self.left_out.append(
                f"{folder}: it has no agent's log, and no .json, .jsonl or .gz file directly in it"
            )

    def _look_at_own(self, path: Path, reader: LogReader) -> None:
        if reader.changed_seconds(path) < self.since_seconds:
            self.older_files += 1
        elif not self._take(path, start := first_records(path), [reader]) and path.stat().st_size:
            self.add_flaw(reader.agent, path, _damage_in(start) or Flaw("a file in an unknown format"))

    def _look_at_nested(self, path: Path) -> None:
        """Most files in subfolders are neither logs nor damaged, and need no word."""
        if self._take(path, start := first_records(path), READERS):
            return
        if damage := _damage_in(start):
            self.add_flaw("", path, damage)
        elif reader_of(path, start, [saved.READER]):
            self.add_flaw("", path, Flaw("a saved conversation in a subfolder; name that folder"))

    def _take(
        self, path: Path, start: FileStart, readers: Sequence[LogReader], *, named: bool = False
    ) -> bool:
        """Whether the file is a log of one of these. It is then taken, once."""
        if not (reader := reader_of(path, start, readers)):
            return False
        path = reader.main_file(path)
        if os.path.realpath(path) not in self._taken:
            self._taken.add(os.path.realpath(path))
            if (changed_seconds := reader.changed_seconds(path)) < self.since_seconds:
                self.older_files += 1
            else:
                self.files.append(file := LogFile(reader, path, path.stat().st_size, changed_seconds, named))
                if not file.size_bytes:
                    self.add_flaw(reader.agent, path, Flaw("an empty file"))
        return True

    def _files_in(self, folder: Path, agent: str) -> Iterator[Path]:
        """The regular files at any depth that are not hidden. The folder may be such a file itself."""

        def note(fault: OSError) -> None:
            if not isinstance(fault, FileNotFoundError | NotADirectoryError):
                self.add_flaw(agent, Path(fault.filename), unreadable(fault))

        walk = os.walk(folder, onerror=note)
        inner = (Path(parent, name) for parent, _, names in walk for name in sorted(names) if name[0] != ".")
        return filter(os.path.isfile, [folder, *inner])


def find_logs(
    paths: Sequence[Path], agents: Sequence[str], since_seconds: float, home: Path, environ: Mapping[str, str]
) -> FoundLogs:
    """The logs among these paths, or with none, those in the agents' own folders. Raises UserError."""
    found, readers = FoundLogs(since_seconds), _readers_named(agents)
    for reader in () if paths else readers:
        found.look_in_own_folders(reader, home, environ)
    for path in paths:
        try:
            if path.is_dir():
                found.look_in_named(path, home, environ)
            else:
                found.look_at_named(path)
        except OSError as fault:
            found.left_out.append(f"{path}: {unreadable(fault).problem}")
    found.files = [file for file in found.files if file.reader in readers]
    return found


def reader_of(path: Path, start: FileStart, readers: Sequence[LogReader]) -> LogReader | None:
    records = [found[1] for found in start if not isinstance(found, Flaw)]
    return next((reader for reader in readers if reader.recognises(path, records)), None)


def _readers_named(names: Sequence[str]) -> list[LogReader]:
    """The readers of these agents, each by its name or its command; or all."""
    by_name = {name: reader for reader in READERS for name in (reader.agent, reader.command)}
    asked = ["-".join(name.lower().split()) for given in names for name in given.split(",") if name.strip()]
    if unknown := [name for name in asked if name not in by_name]:
        choices = ", ".join(reader.agent for reader in READERS)
        raise UserError(f"--agent: no logs of {unknown[0]!r} can be read; choose from {choices}.")
    return [reader for reader in READERS if not asked or reader in map(by_name.get, asked)]


def _matches(path: Path, patterns: Sequence[str]) -> bool:
    name = path.name.lower()
    plain = name.removesuffix(".gz").removesuffix(".zst")
    return any(fnmatch(name, pattern) or fnmatch(plain, pattern) for pattern in patterns)


def _damage_in(start: FileStart) -> Flaw | None:
    flaws = (found for found in start if isinstance(found, Flaw))
    return next((flaw for flaw in flaws if flaw.problem != NO_OBJECT), None)


def _is_metadata(path: Path) -> bool:
    """Each of Pleat's transcripts has a .json beside it, which holds no conversation."""
    has_transcript = path.suffix == ".json" and path.with_suffix(".jsonl").exists()
    return has_transcript and not reader_of(path, first_records(path), [saved.READER])
