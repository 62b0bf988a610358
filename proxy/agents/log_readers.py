"""The readers of all agents' logs."""

import importlib
from pathlib import Path

from proxy.agents.log_records import first_records
from proxy.agents.logs import LogReader
from proxy.agents.registry import module_names

READERS: dict[str, LogReader] = {
    reader.agent: reader
    for name in module_names()
    if name.endswith("_log")
    for reader in [importlib.import_module(f"{__package__}.{name}").READER]
}


def reader_of(path: Path) -> LogReader | None:
    """The reader of the agent that wrote this file. Raises OSError."""
    records = first_records(path)
    return next((reader for reader in READERS.values() if reader.recognises(path, records)), None)
