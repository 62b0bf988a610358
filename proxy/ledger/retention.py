"""Forget a subject or the past, in the database and in the data folder."""

import time
from pathlib import Path

from proxy.ledger.transcripts import Transcripts
from proxy.locations import RUN_LOG
from proxy.settings import Settings
from proxy.store import DAY_MS, Erasure, Forgotten, Store
from proxy.store.journal import Journal

_JOURNAL_WAIT_SECONDS = 3


def forget(store: Store, data_dir: Path, erasure: Erasure) -> Forgotten:
    # The store goes first: once it has the erasure, no older call writes a file.
    transcripts, names = Transcripts(data_dir), [erasure.subject]

    def delete_files(conversation: str) -> None:
        transcripts.delete(conversation)
        names.append(conversation)

    forgotten = store.forget(erasure, delete_files)
    if erasure.per == "total":
        transcripts.delete_before(erasure.before_ms)
    else:
        for path in data_dir.glob(f"{RUN_LOG}*"):
            logged = path.read_text(errors="replace")
            if any(name in logged for name in names):
                path.write_text("")
    return forgotten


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
