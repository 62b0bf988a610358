"""Forget a conversation or the past, in the database and in the data folder."""

from pathlib import Path

from proxy.store import Store
from proxy.store.forgetting import Forgotten
from proxy.store.transcripts import Transcripts


def forget_before(store: Store, data_dir: Path, before_ms: int) -> Forgotten:
    Transcripts(data_dir).delete_before(before_ms)
    return store.forget(before_ms=before_ms)


def forget_conversation(store: Store, data_dir: Path, conversation: str) -> Forgotten:
    Transcripts(data_dir).delete(conversation)
    return store.forget(conversation=conversation)
