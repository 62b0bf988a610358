"""The readers of all agents' logs."""

import importlib
from pathlib import Path

from proxy.agents.logs.reader import LogReader
from proxy.agents.logs.records import first_records

READERS: dict[str, LogReader] = {
    reader.agent: reader
    for path in sorted(Path(__file__).parents[1].glob("*/log.py"))
    for reader in [importlib.import_module(f"proxy.agents.{path.parent.name}.log").READER]
}


def reader_of(path: Path) -> LogReader | None:
    """The reader of the agent that wrote this file. Raises OSError."""
    records = first_records(path)
    return next((reader for reader in READERS.values() if reader.recognises(path, records)), None)
