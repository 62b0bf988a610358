"""Forget a conversation or the past, in the database and in the data folder."""

import time
from pathlib import Path

from proxy.ledger.transcripts import Transcripts
from proxy.settings import Settings
from proxy.store import DAY_MS, Erasure, Forgotten, Store
from proxy.store.journal import Journal

_JOURNAL_WAIT_SECONDS = 3


def forget(store: Store, data_dir: Path, erasure: Erasure) -> Forgotten:
    # The store goes first: once it has the erasure, no older call writes a file.
    forgotten = store.forget(erasure)
    if erasure.per == "total":
        Transcripts(data_dir).delete_before(erasure.before_ms)
    else:
        Transcripts(data_dir).delete(erasure.subject)
    return forgotten


def forget_expired(store: Store, settings: Settings, now_ms: int) -> Forgotten:
    """Erase what is older than `retention_days`. Its spend stays."""
    before_ms = now_ms - (settings.retention_days or 0) * DAY_MS
    return forget(store, settings.data_dir, Erasure("total", "", before_ms))


def wait_for_journal(settings: Settings) -> None:
    """Let a running server empty the journal's files, which hold their records' text until then."""
    journal, deadline = Journal(settings), time.monotonic() + _JOURNAL_WAIT_SECONDS
    newest = journal.waiting()[-1:]
    while newest and newest[0] in journal.waiting() and time.monotonic() < deadline:
        time.sleep(0.05)
