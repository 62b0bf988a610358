"""Sort what the user names into agents' own logs and other saved conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from proxy.errors import UserError
from proxy.replay.logs.reader import LogReader
from proxy.replay.logs.registry import READERS
from proxy.replay.logs.saved import Log, read_logs
from proxy.replay.recorded.finding import Findings
from proxy.replay.replay import logs_in


@dataclass
class Inputs:
    """What there is to replay."""

    found: Findings
    saved: list[Log] = field(default_factory=list)
    """Conversations that record no usage."""
    notes: list[str] = field(default_factory=list)


def gather(
    paths: Sequence[Path],
    readers: Sequence[LogReader],
    since_seconds: float,
    home: Path,
    environ: Mapping[str, str],
) -> Inputs:
    """The logs among these paths, or with none, those in the agents' own folders. Raises UserError."""
    inputs = Inputs(Findings(since_seconds))
    for reader in () if paths else readers:
        inputs.found.look_in_own_folders(reader, home, environ)
    own_folders = [folder.resolve() for one in READERS.values() for folder in one.folders(home, environ)]
    for path in paths:
        if path.is_dir():
            _add_folder(inputs, path, any(own.is_relative_to(path.resolve()) for own in own_folders))
            continue
        inputs.found.add_named(path)
        if not inputs.found.holds(path):
            inputs.saved += read_logs(path)
    inputs.found.files = [file for file in inputs.found.files if file.reader in readers]
    return inputs


def _add_folder(inputs: Inputs, folder: Path, is_an_agents: bool) -> None:
    found = inputs.found
    found.look_in(folder, list(READERS.values()))
    has_agents_logs = found.older_files or any(file.path.is_relative_to(folder) for file in found.files)
    if has_agents_logs and is_an_agents:
        return  # what lies beside its logs are its settings and its login
    try:
        others = logs_in(folder)
    except UserError:
        if not has_agents_logs:
            raise
        return
    for path in others:
        try:
            found.add_named(path)
            inputs.saved += [] if found.holds(path) else read_logs(path)
        except UserError as fault:
            if not has_agents_logs:
                raise
            inputs.notes.append(f"Left out: {fault}")
