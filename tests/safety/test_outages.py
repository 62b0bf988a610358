"""While the database is locked, full or away, calls go on and their rows wait."""

import contextlib
import sqlite3

import pytest

from proxy.ledger import write_queue as ledger
from proxy.store import Scope, open_store, sqlite, store
from tests.support.histories import agent_run, compactions, play, tool_turns, user
from tests.support.proxy import eventually


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(store, "_LEDGER_WAIT_SECONDS", 0.02)
    monkeypatch.setattr(store, "_CALL_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(ledger, "_WRITE_EVERY_SECONDS", 0.02)
    monkeypatch.setattr(ledger, "_LOOK_EVERY_SECONDS", 0.05)


def connection(proxy):
    return contextlib.closing(sqlite3.connect(proxy.settings.data_dir / "pleat.db", isolation_level=None))


@contextlib.contextmanager
def locked(proxy):
    with connection(proxy) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def full(monkeypatch):
    """SQLite's own "database or disk is full", for every write: the file may not grow by a page."""
    run = sqlite.SqliteSession.run

    def run_without_room(session, sql, values=()):
        if sql.startswith("INSERT"):
            session.rows("PRAGMA max_page_count = 1")
            try:
                run(session, "INSERT INTO secrets VALUES ('filler', zeroblob(1000000))")
            finally:
                session.rows(f"PRAGMA max_page_count = {2**30}")
        return run(session, sql, values)

    with monkeypatch.context() as patch:
        patch.setattr(sqlite.SqliteSession, "run", run_without_room)
        yield


@contextlib.contextmanager
def away(postgres):
    postgres.stop("immediate")
    try:
        yield
    finally:
        postgres.start()


@contextlib.contextmanager
def unwritable_journal(proxy):
    (folder := proxy.settings.data_dir / "journal").write_text("a file is in the way")
    yield
    folder.unlink()


async def says(proxy, **expected):
    async def check():
        health = await proxy.health()
        return all(text in health[name] for name, text in expected.items())

    await eventually(check)


def stored_ids(proxy):
    """Without catching up from the journal, as a report would."""
    with open_store(proxy.settings) as opened, opened.read() as reader:
        return sorted(row.id for row in reader.calls(Scope()) if row.purpose == "client")


def ids(responses):
    return sorted(response.headers["x-pleat-call-id"] for response in responses)


@pytest.mark.parametrize(
    ("trouble", "cause"), [("locked", "locked"), ("full", "full"), ("away", "connection")]
)
async def test_calls_and_compaction_go_on_and_rows_arrive_later(
    start_proxy, provider, request, monkeypatch, trouble, cause
):
    postgres = request.getfixturevalue("postgres") if trouble == "away" else None
    proxy = await start_proxy(threshold=3000, database=postgres and postgres.new_database())
    history = agent_run(9)
    with {"locked": locked(proxy), "full": full(monkeypatch), "away": away(postgres)}[trouble]:
        responses = await play(proxy, history)
        await says(proxy, status="degraded", database="rows are waiting")
        responses += await play(proxy, history, start=-1)
        assert [r.headers["x-pleat-compaction"][:18] for r in compactions(responses)] == [
            "compacted (summary"
        ]
        assert provider.calls[-1].raw == provider.calls[-2].raw
        (line,) = proxy.logged("the database is unavailable")
        assert cause in line["cause"].lower()
    await says(proxy, status="ok")
    assert stored_ids(proxy) == ids(responses)
    assert proxy.logged("the database is back")

    await proxy.stop()
    restarted = await start_proxy(threshold=3000, database=proxy.settings.database)
    assert not compactions(await play(restarted, history, start=-1))
    assert provider.calls[-1].raw == provider.calls[-2].raw


async def test_rows_wait_in_memory_when_the_journal_is_full_too(start_proxy, monkeypatch):
    proxy = await start_proxy()
    with unwritable_journal(proxy):
        with full(monkeypatch):
            responses = await play(proxy, agent_run(3))
            await says(proxy, status="degraded", database="waiting", journal="in memory")
        await says(proxy, status="degraded", database="ok", journal="unwritable")
        assert stored_ids(proxy) == ids(responses)
        assert len(proxy.logged("the journal cannot be written")) == 1
    await proxy.chat([user("Hello")])
    await says(proxy, status="ok")


async def test_rows_outlive_a_stop_during_an_outage(start_proxy):
    first = await start_proxy()
    with locked(first):
        responses = await play(first, agent_run(2))
        await first.stop()
        assert not stored_ids(first)
        second = await start_proxy()
        await says(second, status="degraded")
    await says(second, status="ok")
    assert stored_ids(second) == ids(responses)


async def test_a_damaged_line_in_the_journal_costs_no_other_row(start_proxy):
    first = await start_proxy()
    with locked(first):
        responses = await play(first, agent_run(2))
        await first.stop()
    for path in first.settings.data_dir.glob("journal/*.jsonl"):
        path.write_bytes(b"\xff\0\0\n" + path.read_bytes() + b'{"type":"call","id":"half')
    second = await start_proxy()
    await eventually(lambda: stored_ids(second) == ids(responses))
    await eventually(lambda: second.logged("set aside"))


async def test_a_budget_holds_during_an_outage(start_proxy):
    proxy = await start_proxy(budgets={"small": {"usd": "0.002"}})
    with locked(proxy):
        statuses = [(await proxy.chat(agent_run(2), max_tokens=10)).status for _ in range(6)]
    assert statuses[0] == 200
    assert statuses[-1] == 429


@pytest.mark.parametrize("damage", ["body = x'00'", "facts = 'text'", "checksum = x'00'", "generation = 7"])
async def test_a_damaged_checkpoint_is_rebuilt(start_proxy, provider, damage):
    first, history = await start_proxy(threshold=3000), agent_run(9)
    assert compactions(await play(first, history))
    await first.stop()
    with connection(first) as other:
        assert other.execute(f"UPDATE checkpoints SET {damage}").rowcount
    second = await start_proxy(threshold=3000)
    rebuilt, next_one = await play(second, history + tool_turns(9, 10, words=20), start=-2)
    assert compactions([rebuilt, next_one]) == [rebuilt]
    assert provider.calls[-1].tokens < 3000
    assert "Fix the parser." in provider.calls[-1].prompt.text
