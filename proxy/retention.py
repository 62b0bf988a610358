"""Forget a conversation or the past, in the database and in the data folder."""

import time
from pathlib import Path

from proxy.settings import Settings
from proxy.spend.budget_scope import budget_period_start_ms
from proxy.store import DAY_MS, Carry, Forgotten, Per, Store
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


def forget_expired(store: Store, settings: Settings, now_ms: int) -> Forgotten:
    """Delete what is older than `retention_days`. Budgets go on counting its spend."""
    before_ms = now_ms - (settings.retention_days or 0) * DAY_MS
    kinds: set[Per] = {"total", *(budget.per for budget in settings.budgets.values())}
    Transcripts(settings.data_dir).delete_before(before_ms)
    return store.forget(before_ms=before_ms, carry=Carry(kinds, budget_period_start_ms("month", now_ms)))


def forget_conversation(store: Store, data_dir: Path, conversation: str) -> Forgotten:
    Transcripts(data_dir).delete(conversation)
    return store.forget(conversation=conversation)
