"""The data folder of each release, and one written today, opens whole, and its conversations carry on."""

import json
import shutil
import sqlite3
import tarfile
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from proxy.cli import main
from proxy.cli.check import check
from proxy.cli.handoff import load_handoff
from proxy.cli.serve import read_env_file
from proxy.cli.service import MARK, Systemd, default_env_file
from proxy.ledger.money import usd
from proxy.ledger.transcripts import FORMAT, Transcripts
from proxy.settings import Settings
from proxy.simulator import coding_run
from proxy.store import DAY_MS, Scope, Sums, migrations, open_store, rollups
from proxy.store.records import CallRecord, Stop
from tests.formats.make import AGENTS_SETTINGS, GROUPS, SECRETS, SETTINGS, api_of, make
from tests.reports.test_commands import document
from tests.support.ledger import in_format

VERSIONS = sorted(int(path.name.partition(".")[0]) for path in Path(__file__).parent.glob("*.tar.gz"))
ARCHIVES = [f"{version}.tar.gz" for version in VERSIONS]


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
    calls = json.loads((tmp_path / "calls.json").read_text())
    assert len(proxy.rows("client")) == len(calls) * 14 + 1
    assert [row.cost_nanos for row in proxy.rows() if row.conversation == "journal"] == [5]
    for name, call in calls.items():
        history = "input" if name == "responses" else "messages"
        restored = json.loads(Transcripts(tmp_path / "data").load(name).request_body())
        assert len(restored[history]) == len(json.loads(call["sent"])[history])
        client = await proxy.client(api_of(name))
        assert not (await client.post(call["sent"].encode(), headers={"x-pleat-conversation": name})).error
        assert provider.received[-1].raw.decode() == call["forwarded"]

    await proxy.stop()
    shutil.rmtree(tmp_path / "data" / "transcripts")
    with open_store(proxy.settings) as store:
        handoff = load_handoff(proxy.settings, store, "chat")
    assert "made from the latest checkpoint" in handoff
    assert coding_run(14).messages[1].text in handoff
    assert "## Last successful step\n\nTurn " in handoff


@pytest.mark.parametrize("folder", ARCHIVES[1:], indirect=True)
async def test_all_that_came_after_the_first_release_is_read_back(folder, start_proxy, tmp_path):
    settings = Settings(data_dir=tmp_path / "data")
    names, rows = rows_of(settings.data_dir / "pleat.db", "calls")
    report = document(settings, "report")
    assert report["totals"]["cost_usd"] == usd(sum(row[names.index("cost_nanos")] for row in rows) + 5)
    assert document(settings, "status")["stops"] == 1
    assert [report["holdout"]["conversations"][group] for group in ("held_out", "compacted")] == [1, 3]
    with open_store(settings) as store, store.read() as reader:
        assert [quota.used_ppm for quota in reader.quotas()] == [250_000]
        assert store.stops() == [Stop("tag", "stopped", 1)]
        assert {name: store.holdout_of(name).group for name in GROUPS} == GROUPS
        assert [score.score for score in reader.scores("chat")] == [0.5]
        assert reader.conversation("chat").title
    assert Transcripts(settings.data_dir).load("messages").main_call["headers"]["anthropic-version"]

    proxy = await start_proxy()
    await proxy.chat([{"role": "user", "content": "Hello"}], model="listed")
    assert proxy.rows()[-1].uncached_nanos == 10**6 * proxy.rows()[-1].uncached_tokens > 0

    environ = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    assert MARK in Systemd(environ).path.read_text()
    assert read_env_file(default_env_file(environ)) == SECRETS


@pytest.mark.parametrize("folder", [*ARCHIVES[2:], "today"], indirect=True)
def test_an_erasure_and_a_connection_are_read_back(folder, tmp_path, monkeypatch):
    with open_store(Settings(data_dir=tmp_path / "data")) as store:
        assert store.spent_nanos("end_user", "gone", 0) == 7
        assert store.is_forgotten(CallRecord(id="late", at_ms=2, end_user="gone"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    assert CliRunner().invoke(main, ["disconnect", "codex"]).exit_code == 0
    assert (tmp_path / "agent.toml").read_text() == AGENTS_SETTINGS


@pytest.mark.parametrize("folder", ["today"], indirect=True)
def test_the_stability_page_names_all_that_is_stored(folder, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
    for path in (tmp_path / "data").iterdir():
        assert f"`{path.name}{'/' * path.is_dir()}`" in page
    assert all(f"`{name}`" in page for name in ARCHIVES)
    assert f"| `pleat.db`, or PostgreSQL | {len(migrations.MIGRATIONS)}," in page
    assert f"| `transcripts/` | {FORMAT}," in page


def rows_of(path, table):
    with closing(sqlite3.connect(path)) as released:
        found = released.execute(f"SELECT * FROM {table}")
        return [column[0] for column in found.description], found.fetchall()


def as_released_in_postgres(settings, path):
    """The same tables in PostgreSQL, but for the earlier `slices`, which the migration drops unread."""
    with in_format(version := len(rows_of(path, "pleat_migrations")[1]), settings) as session:
        if version >= 12:  # from then on, no step makes the tables of sums
            rollups.rebuild(session)
        tables = {name for kind, name, *_ in rows_of(path, "sqlite_master")[1] if kind == "table"}
        for table in tables - {"pleat_migrations", "secrets", *["slices"] * (version < 12)}:
            session.insert(table, *rows_of(path, table))


@pytest.mark.parametrize("folder", ARCHIVES, indirect=True)
async def test_a_check_migrates_nothing_and_a_migration_changes_no_total(
    folder, store_settings, provider, tmp_path
):
    settings, released = (
        store_settings.model_copy(update={"upstream": provider.url}),
        tmp_path / "released.db",
    )
    shutil.copy(tmp_path / "data" / "pleat.db", released)
    if settings.database:
        as_released_in_postgres(settings, released)

    calls = sum("client" in row for row in rows_of(released, "calls")[1])
    is_older = len(rows_of(released, "pleat_migrations")[1]) < len(migrations.MIGRATIONS)
    for _ in range(2):  # the second would find the first's migration
        (found,) = [finding for finding in await check(settings, None, {}) if finding.subject == "Database"]
        assert found.level == "ok" and f"holds {calls} calls" in found.text
        assert ("will be migrated" in found.text) == is_older
    assert (tmp_path / "data" / "pleat.db").read_bytes() == released.read_bytes()

    names, rows = rows_of(released, "rollups")
    expected = defaultdict(Counter)
    for row in (dict(zip(names, row, strict=True)) for row in rows):
        if row["span_ms"] == DAY_MS:
            expected[row["per"], row["subject"]].update(
                {name: row[name] for name in names[4:] if name != "compactions"}
            )
    assert expected["total", ""]["cost_nanos"] > 0 and expected["total", ""]["saved_nanos"]
    with open_store(settings) as store, store.read() as reader:
        assert migrations.stored_version(store.database) == len(migrations.MIGRATIONS)
        for (per, subject), sums in expected.items():
            assert replace(reader.sums(per, Scope())[subject], compactions=0) == Sums(**sums)
            assert store.spent_nanos(per, subject, 0) == sums["cost_nanos"]
        # These are added up from the rows, and not from the stored sums.
        parts = [reader.totals(Scope(conversation=name)) for name in ("", *reader.recent(Scope()))]
        assert replace(Sums.together(parts), compactions=0) == Sums(**expected["total", ""])
        assert (
            reader.totals(Scope()).compactions
            == sum(row[7] for row in rows_of(released, "checkpoints")[1])
            > 0
        )
