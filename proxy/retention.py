"""Forget a conversation or the past, in the database and in the data folder."""

import time
from pathlib import Path

from proxy.settings import Settings
from proxy.store import Forgotten, Store
from proxy.store.journal import Journal
from proxy.transcripts import Transcripts

_JOURNAL_WAIT_SECONDS = 3


def wait_for_journal(settings: Settings) -> None:
    """Let a running server write the records that it holds now, or they would return once deleted."""
    journal, deadline = Journal(settings), time.monotonic() + _JOURNAL_WAIT_SECONDS
    newest = journal.waiting()[-1:]
    while newest and newest[0] in journal.waiting() and time.monotonic() < deadline:
        time.sleep(0.05)


def forget_before(store: Store, data_dir: Path, before_ms: int) -> Forgotten:
    Transcripts(data_dir).delete_before(before_ms)
    return store.forget(before_ms=before_ms)


def forget_conversation(store: Store, data_dir: Path, conversation: str) -> Forgotten:
    Transcripts(data_dir).delete(conversation)
    return store.forget(conversation=conversation)
