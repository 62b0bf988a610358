"""Forget a subject or the past, in the database and in the data folder."""

import time
from itertools import chain
from pathlib import Path

from proxy import jsonio
from proxy.hashing import encoded
from proxy.ledger.transcripts import Transcripts
from proxy.locations import RUN_LOG
from proxy.settings import Settings
from proxy.store import DAY_MS, Erasure, Forgotten, Store
from proxy.store.journal import Journal

_JOURNAL_WAIT_SECONDS = 3


def forget(store: Store, data_dir: Path, erasure: Erasure) -> Forgotten:
    # The store goes first: once it has the erasure, no older call writes a file.
    transcripts, names = Transcripts(data_dir), [erasure.subject] if erasure.subject else []

    def delete_files(conversation: str) -> None:
        transcripts.delete(conversation)
        names.append(conversation)

    forgotten = store.forget(erasure, delete_files)
    if erasure.per == "total":
        transcripts.delete_before(erasure.before_ms)
    for path in (*data_dir.glob(f"{RUN_LOG}*"), *data_dir.glob("journal*/*.damaged")):
        _forget_lines(path, names, erasure.before_ms)
    return forgotten


def _forget_lines(path: Path, names: list[str], before_ms: int) -> None:
    """Take the lines with these names out of a file. With no names, all of them, if the file is that old."""
    lines = path.read_bytes().splitlines(keepends=True)
    if names:
        # A whole value, as JSON or the console writes it.
        forms = [(jsonio.dumps(name), encoded(repr(name)), encoded(f"={name} ")) for name in names]
        spellings = set(chain.from_iterable(forms))
        kept = [line for line in lines if not any(spelled in line for spelled in spellings)]
    else:
        kept = [] if path.stat().st_mtime * 1000 < before_ms else lines
    if kept != lines:
        path.write_bytes(b"".join(kept))  # in place, since a run may be appending to its log


def forget_expired(store: Store, settings: Settings, now_ms: int) -> None:
    """Erase what `retention_days` and `text_retention_days` say. The spend stays."""
    if days := settings.retention_days:
        forget(store, settings.data_dir, Erasure("total", "", now_ms - days * DAY_MS))
    if days := settings.text_retention_days:
        store.forget_text(now_ms - days * DAY_MS)
        Transcripts(settings.data_dir).delete_before(now_ms - days * DAY_MS)


def wait_for_journal(settings: Settings) -> None:
    """Let a running server empty the journal's files, which hold their records' text until then."""
    journal, deadline = Journal(settings), time.monotonic() + _JOURNAL_WAIT_SECONDS
    newest = journal.waiting()[-1:]
    while newest and newest[0] in journal.waiting() and time.monotonic() < deadline:
        time.sleep(0.05)
