"""The readers of all agents' logs."""

from pathlib import Path

from proxy.replay.logs import claude_code, cline, codex, gemini_cli, opencode, pi, qwen_code
from proxy.replay.logs.reader import LogReader
from proxy.replay.logs.records import first_records

READERS = {m.READER.agent: m.READER for m in (claude_code, cline, codex, gemini_cli, opencode, pi, qwen_code)}


def reader_of(path: Path) -> LogReader | None:
    """The reader of the agent that wrote this file. Raises OSError."""
    records = first_records(path)
    return next((reader for reader in READERS.values() if reader.recognises(path, records)), None)
