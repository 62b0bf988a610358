"""Records with every required field filled in, and a store on each database."""

import itertools
from contextlib import closing, contextmanager

import pytest

from proxy.compaction import CheckpointRecord, Prefix, SummaryRecord
from proxy.settings import Settings
from proxy.store import migrations, open_store, opening
from proxy.store.database import Lock
from proxy.store.records import CallRecord

NOON_MS = 1_750_075_200_000  # 2025-06-16 12:00 UTC
_ids = itertools.count()


def call(**fields):
    usual = {
        "id": f"call-{next(_ids):08}",
        "at_ms": NOON_MS,
        "conversation": "alpha",
        "request_model": "gpt-4o",
        "usage_source": "reported",
        "cost_source": "catalogue",
        "cost_nanos": 1000,
        "status": 200,
    }
    return CallRecord(**usual | fields)


def checkpoint(**fields):
    usual = {
        "id": "checkpoint-1",
        "at_ms": NOON_MS,
        "conversation": "alpha",
        "call_id": "call-1",
        "turn": 9,
        "prefix": Prefix("root", "key", 20),
        "generation": 1,
        "result_hashes": b"\0\1",
        "method": "summary",
        "reason": "threshold",
        "messages_before": 20,
        "messages_after": 5,
        "tokens_before": 9000,
        "tokens_after": 2000,
        "text": "what the model was told",
        "summary": "the summary",
        "digest": "the digest",
        "layout": b"\xff layout",
    }
    return CheckpointRecord(**usual | fields)


def summary(**fields):
    usual = {
        "id": "summary-1",
        "at_ms": NOON_MS,
        "conversation": "alpha",
        "prefix": Prefix("root", "short", 12),
    }
    return SummaryRecord(**usual | {"result_hashes": b"", "text": "a summary"} | fields)


@contextmanager
def in_format(version, settings):
    """A session on an empty database that has had only so many migrations."""
    database = opening._connect(settings, create=True)
    with closing(database), database.writing(Lock.SCHEMA, 5) as session:
        session.define("CREATE TABLE pleat_migrations (version INTEGER, name TEXT, applied_ms INTEGER)")
        for number, step in enumerate(migrations.MIGRATIONS[:version], 1):
            step(session)
            session.run("INSERT INTO pleat_migrations VALUES (?, '', 0)", [number])
        yield session


@pytest.fixture(params=["sqlite", "postgres"])
def store_settings(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None
    return Settings(data_dir=tmp_path / "data", database=url)


@pytest.fixture
def store(store_settings):
    with open_store(store_settings) as opened:
        yield opened
