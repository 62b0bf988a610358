"""The data folder of each release, and one written today, opens whole, and its conversations carry on."""

import json
import shutil
import sqlite3
import tarfile
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import pytest

from proxy.checkup.checks import check
from proxy.handoff import load_handoff
from proxy.simulator import coding_run
from proxy.store import DAY_MS, Scope, Sums, migrations, open_store
from proxy.store.database import Lock
from proxy.transcripts.reading import Transcripts
from tests.formats.make import SETTINGS, make

ARCHIVES = sorted(path.name for path in Path(__file__).parent.glob("*.tar.gz"))


@pytest.fixture(params=[*ARCHIVES, "today"])
async def folder(request, tmp_path):
    if request.param == "today":
        return await make(tmp_path)
    with tarfile.open(Path(__file__).parent / request.param) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        return archive.extractall(tmp_path)


@pytest.mark.usefixtures("folder")
async def test_a_stored_folder_carries_on(start_proxy, provider, tmp_path):
    proxy = await start_proxy(**SETTINGS | {"threshold": "auto"})
    assert len(proxy.rows("client")) == 3 * 14 + 1
    assert [row.cost_nanos for row in proxy.rows() if row.conversation == "journal"] == [5]
    for api, call in json.loads((tmp_path / "calls.json").read_text()).items():
        history = "input" if api == "responses" else "messages"
        restored = json.loads(Transcripts(tmp_path / "data").load(api).request_body())
        assert len(restored[history]) == len(json.loads(call["sent"])[history])
        assert not (
            await (await proxy.client(api)).post(call["sent"].encode(), headers={"x-pleat-conversation": api})
        ).error
        assert provider.received[-1].raw.decode() == call["forwarded"]

    await proxy.stop()
    shutil.rmtree(tmp_path / "data" / "transcripts")
    with open_store(proxy.settings) as store:
        handoff = load_handoff(proxy.settings, store, "chat")
    assert "made from the latest checkpoint" in handoff
    assert coding_run(14).messages[1].text in handoff
    assert "## Last successful step\n\nTurn " in handoff


def rows_of(path, table):
    with closing(sqlite3.connect(path)) as released:
        found = released.execute(f"SELECT * FROM {table}")
        return [column[0] for column in found.description], found.fetchall()


def as_released_in_postgres(settings, path, monkeypatch):
    """The same tables in PostgreSQL, made by the migrations that the release had."""
    version = len(rows_of(path, "pleat_migrations")[1])
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:version])
        with open_store(settings) as store, store.database.writing(Lock.SCHEMA, 5) as session:
            for table in ("calls", "rollups", "conversations", "checkpoints", "summaries", "runs", "events"):
                session.insert(table, *rows_of(path, table))


@pytest.mark.parametrize("folder", ARCHIVES, indirect=True)
async def test_a_check_migrates_nothing_and_a_migration_changes_no_total(
    folder, store_settings, provider, tmp_path, monkeypatch
):
    settings, released = (
        store_settings.model_copy(update={"upstream": provider.url}),
        tmp_path / "released.db",
    )
    shutil.copy(tmp_path / "data" / "pleat.db", released)
    if settings.database:
        as_released_in_postgres(settings, released, monkeypatch)

    for _ in range(2):  # the second would find the first's migration
        (found,) = [finding for finding in await check(settings, None, {}) if finding.subject == "Database"]
        assert found.level == "ok" and "holds 42 calls" in found.text and "will be migrated" in found.text
    assert (tmp_path / "data" / "pleat.db").read_bytes() == released.read_bytes()

    names, rows = rows_of(released, "rollups")
    expected = defaultdict(Counter)
    for per, span_ms, _, subject, *sums in rows:
        if span_ms == DAY_MS:
            expected[per, subject].update(dict(zip(names[4:], sums, strict=True)))
    assert expected["total", ""]["cost_nanos"] > 0 and expected["total", ""]["saved_nanos"]
    with open_store(settings) as store, store.read() as reader:
        assert migrations.stored_version(store.database) == len(migrations.MIGRATIONS)
        for (per, subject), sums in expected.items():
            assert reader.sums(per, Scope())[subject] == Sums(**sums)
            assert store.spent_nanos(per, subject, 0) == sums["cost_nanos"]
        # These are added up from the rows, and not from the stored sums.
        for name in reader.recent(Scope()):
            assert reader.totals(Scope(conversation=name)) == Sums(**expected["conversation", name])
        assert reader.compactions(Scope()) == sum(row[7] for row in rows_of(released, "checkpoints")[1]) > 0
