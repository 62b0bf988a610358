"""Opening a store, and what happens when the database is locked, away, foreign or from another version."""

import os
import shutil
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.store import Scope, StoreUnavailable, migrations, open_store
from proxy.store.records import RunRecord
from tests.support.ledger import call, checkpoint

FORMATS = Path(__file__).parent / "formats"


def test_only_the_owner_can_read_the_files(tmp_path):
    folder = tmp_path / "a ?#% folder"
    with open_store(Settings(data_dir=folder)) as store:
        store.write([call()])
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.iterdir()]}
    assert modes == {folder.name: 0o700, "pleat.db": 0o600, "pleat.db-wal": 0o600, "pleat.db-shm": 0o600}


def test_reading_makes_no_ledger(store_settings):
    for _ in range(2):
        with open_store(store_settings, create=False) as store, store.read() as reader:
            assert not store.exists
            assert reader.totals(Scope()).calls == 0
    assert not store_settings.data_dir.exists()


@pytest.mark.parametrize("create", [True, False])
def test_a_newer_format_is_refused(store, store_settings, create):
    with store.database.reading() as session:
        session.run("INSERT INTO pleat_migrations VALUES (99, 'from the future', 0)")
    with pytest.raises(UserError, match=r"newer version of Pleat \(format 99.*upgrade"):
        open_store(store_settings, create=create)


def test_a_migration_applies_whole_or_not_at_all(store, store_settings, monkeypatch):
    store.write([call()])
    released = list(migrations.MIGRATIONS)

    def add_notes(session):
        session.define("CREATE TABLE notes (text TEXT)")

    monkeypatch.setattr(
        migrations, "MIGRATIONS", [*released, add_notes, lambda session: session.run("nonsense")]
    )
    with pytest.raises(UserError):
        open_store(store_settings)
    assert migrations.stored_version(store.database) == len(released)

    monkeypatch.setattr(migrations, "MIGRATIONS", [*released, add_notes])
    with open_store(store_settings) as upgraded:
        assert migrations.stored_version(upgraded.database) == len(released) + 1
        assert upgraded.spent_nanos("total", "", 0) == 1000


@pytest.mark.parametrize("version", sorted(folder.name for folder in FORMATS.iterdir()))
def test_a_data_folder_of_each_format_still_opens(version, tmp_path):
    """These files are never regenerated: they stand for what users have on disk."""
    shutil.copytree(FORMATS / version, tmp_path / "data")
    with open_store(Settings(data_dir=tmp_path / "data")) as store:
        store.write([call(cost_nanos=5)])
        assert store.checkpoint("checkpoint-1").text == "what the model was told"
        assert store.summary("summary-1").text == "a summary"
        assert store.run_of("root").opening == "opening"
        with store.read() as reader:
            assert [row.cost_nanos for row in reader.calls(Scope())] == [1000, None, 5]
            assert reader.totals(Scope()).cost_nanos == 1005
            assert [score.score for score in reader.scores("alpha")] == [0.5]
            assert [event.kind for event in reader.events(Scope())] == ["compaction_done"]


def test_processes_that_start_together_share_one_ledger(store_settings):
    script = """if True:
        import sys
        from proxy.settings import Settings
        from proxy.store import open_store
        from proxy.store.records import CallRecord
        settings = Settings(data_dir=sys.argv[1], database=sys.argv[2])
        print(flush=True), input()
        store = open_store(settings)
        print(sum(len(store.write([CallRecord(id=str(n), at_ms=n, cost_nanos=1)])) for n in range(40)))"""
    command = [sys.executable, "-c", script, store_settings.data_dir, store_settings.database or ""]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert sum(int(process.communicate()[0]) for process in processes) == 40
    with open_store(store_settings) as store:
        assert store.spent_nanos("total", "", 0) == 40


def test_a_locked_sqlite_can_be_opened_and_read_but_not_written(tmp_path):
    settings, run = Settings(data_dir=tmp_path), RunRecord("root", "opening", 4, 0)
    with open_store(settings) as first:
        first.write([checkpoint(), run])
    with closing(sqlite3.connect(tmp_path / "pleat.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        with open_store(settings) as store:
            assert [anchor.id for anchor in store.anchors("root", 99)] == ["checkpoint-1"]
            assert store.run_of("root") == run
            with pytest.raises(StoreUnavailable, match="locked"):
                store.add_checkpoint(checkpoint(id="second"))
            other.rollback()
            assert store.add_checkpoint(checkpoint(id="second")).id == "second"


def test_a_write_that_fills_the_disk_leaves_nothing_behind(tmp_path):
    calls = [call() for _ in range(2000)]
    with open_store(Settings(data_dir=tmp_path)) as store:
        with store.database.reading() as session:
            session.rows(f"PRAGMA max_page_count = {session.value('PRAGMA page_count') + 5}")
        with pytest.raises(StoreUnavailable, match="full"):
            store.write(calls)
        assert store.spent_nanos("total", "", 0) == 0
        with store.database.reading() as session:
            session.rows("PRAGMA max_page_count = 1000000")
        assert store.write(calls) == calls


def test_the_look_up_of_anchors_reads_only_indexes(tmp_path):
    statements = []
    with open_store(Settings(data_dir=tmp_path)) as store:
        with store.database.reading() as session:
            session.connection.set_trace_callback(statements.append)
        store.anchors("root", 5)
        steps = [row[3] for row in session.rows(f"EXPLAIN QUERY PLAN {statements[0]}")]
    assert sum("USING COVERING INDEX" in step for step in steps) == 2


def test_postgres_is_used_again_after_a_restart(postgres):
    with open_store(Settings(database=postgres.new_database())) as store:
        store.write([call()])
        postgres.stop()
        try:
            with pytest.raises(StoreUnavailable):
                store.write([call()])
        finally:
            postgres.start()
        store.write([call()])
        postgres.restart()  # this time the store does not see it go
        assert store.spent_nanos("total", "", 0) == 2000


def test_no_thread_waits_for_ever_on_a_frozen_postgres(postgres, monkeypatch):
    with open_store(Settings(database=postgres.new_database())) as store:
        with store.database.reading() as session:
            backend = session.value("SELECT pg_backend_pid()")
        os.kill(backend, signal.SIGSTOP)
        try:
            with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="does not answer"):
                patch.setattr("proxy.store.postgres._STATEMENT_SECONDS", 0)
                patch.setattr("proxy.store.postgres._SLACK_SECONDS", 0.2)
                store.write([call()])
            assert len(store.write([call()])) == 1
        finally:
            os.kill(backend, signal.SIGCONT)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("postgresql://ann:hunter2@127.0.0.1:{port}/books", "check that PostgreSQL is running"),
        (
            "Postgres+asyncpg://ann@127.0.0.1:{port}/books?password=hunter2",
            "check that PostgreSQL is running",
        ),
        ("postgresql://ann:hunter2%zz@127.0.0.1:{port}/books", "cannot be read"),
        ("postgresql://ann:x@hunter2@127.0.0.1:{port}/books", "cannot be read"),
        ("postgresql://127.0.0.1:hunter2/x@127.0.0.1:{port}/books", "cannot be read"),
        ("mysql://ann:hunter2@127.0.0.1:{port}/books", "not a PostgreSQL URL"),
        ("pleat.db", "not a PostgreSQL URL"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, advice):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=advice) as raised:
            open_store(Settings(database=url.format(port=deaf.getsockname()[1])))
    assert "hunter2" not in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "proxy.store.postgres", raising=False)
    with pytest.raises(UserError, match=r"pleat-proxy\[postgres\]"):
        open_store(Settings(database="postgresql://127.0.0.1/books"))


@pytest.mark.parametrize("create", [True, False])
def test_a_file_that_is_no_database_is_left_alone(tmp_path, create):
    (tmp_path / "pleat.db").write_text("my notes\n" * 100)
    with pytest.raises(UserError, match="not a database; restore"):
        open_store(Settings(data_dir=tmp_path), create=create)
    assert (tmp_path / "pleat.db").read_text() == "my notes\n" * 100
    with pytest.raises(UserError, match="Cannot use the data folder"):
        open_store(Settings(data_dir=tmp_path / "pleat.db"), create=create)


@pytest.mark.parametrize("older_format", [False, True])
def test_a_read_only_folder_can_be_read_but_not_served_from(tmp_path, older_format):
    script = """if True:
        import os, sys
        from proxy.settings import Settings
        from proxy.store import open_store
        settings = Settings(data_dir=sys.argv[1])
        open_store(Settings(data_dir=sys.argv[2])).close()  # its imports, which another user may not reach
        if os.geteuid() == 0:  # to root, no folder is read-only
            os.setuid(65534)
        print(open_store(settings, create=False).spent_nanos("total", "", 0))
        open_store(settings)"""
    with tempfile.TemporaryDirectory() as folder:
        if older_format:
            shutil.copy(FORMATS / "1" / "pleat.db", folder)
        else:
            with open_store(Settings(data_dir=folder)) as store:
                store.write([call()])
        Path(folder, "pleat.db").chmod(0o444)
        Path(folder).chmod(0o555)
        done = subprocess.run(
            [sys.executable, "-c", script, folder, tmp_path], capture_output=True, text=True
        )
    assert done.stdout == "1000\n"
    assert "UserError: Cannot use the data folder" in done.stderr
    assert "read-only; choose a writable one" in done.stderr
