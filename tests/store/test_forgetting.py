"""Forgetting takes text and names, for good, and leaves the money unless it is told otherwise."""

import threading
import time

import pytest
from msgspec.structs import replace

from proxy.compaction import Prefix
from proxy.settings import Settings
from proxy.store import Cap, Erasure, Scope, copy_records, forgetting, open_store
from proxy.store.records import (
    EventRecord,
    NameRecord,
    ObjectRecord,
    RefusalRecord,
    RunRecord,
    ScoreRecord,
    StartRecord,
    alias,
)
from tests.reports.test_commands import document, pleat
from tests.support.ledger import call, checkpoint, in_format, summary

BOTH = [Erasure("conversation", "doomed"), Erasure("total", "", 2)]
TEXTS = ("task", "thread", "exchange", "error_message", "cache_miss", "unused_tools", "checkpoint_id")


def everything_of(name, at_ms):
    labels, prefix = {"at_ms": at_ms, "conversation": name}, Prefix(f"root-{name}", "key", 20)
    texts = dict.fromkeys(TEXTS, name)
    return [
        call(tag="ci", caller="ann", holdout_group="compacted", cache_miss_cause="tools", **texts, **labels),
        checkpoint(id=name, prefix=prefix, text=f"{name} " * 3000, topics=[name], **labels),
        summary(id=name, prefix=prefix, text=name, **labels),
        RefusalRecord(name, at_ms, name, prefix),
        EventRecord(id=name, kind="compaction_done", **labels),
        ScoreRecord(score=1, **labels),
        RunRecord(alias(name), "opening", 0, at_ms, alias(name)[-16:]),
        StartRecord(name, at_ms, "ann", title=name, project=name),
        NameRecord(name, "ann", name, at_ms),
        ObjectRecord(alias(name), "ann", at_ms, name, 70),
    ]


def contents(store):
    """Every row of every table."""
    with open_store(Settings(), create=False) as empty, empty.database.reading() as session:
        tables = [row[0] for row in session.rows("SELECT name FROM sqlite_master WHERE type = 'table'")]
    with store.database.reading() as session:
        return {table: sorted(map(repr, session.rows(f"SELECT * FROM {table}"))) for table in tables}


def tables_with(store, text):
    return [table for table, rows in contents(store).items() if text in "".join(rows)]


def spent(store):
    subjects = {"total": "", "tag": "ci", "caller": "ann", "conversation": "doomed"}
    return [store.spent_nanos(per, subject, 0) for per, subject in subjects.items()]


@pytest.mark.parametrize("erasure", BOTH)
def test_text_leaves_every_table_and_money_none(store, erasure):
    store.write(everything_of("doomed", 1) + everything_of("spared", 2))
    spared = tables_with(store, "spared")
    with store.read() as reader:
        totals = reader.totals(Scope())
    gone = store.forget(erasure)
    assert (gone.calls, gone.checkpoints) == (1, 1)
    assert (tables_with(store, "doomed"), tables_with(store, "spared")) == ([], spared)
    assert spent(store) == [2000, 2000, 2000, 1000]
    assert store.objects([alias("doomed")]) == [ObjectRecord(alias("doomed"), "ann", 1, "", 70)]
    with store.read() as reader:
        assert reader.totals(Scope()) == reader.totals(Scope(tag="ci", caller="ann")) == totals
        assert reader.totals(Scope(project="")).cost_nanos == 1000
        assert reader.spent_by("conversation", 0, ["doomed", "other"]) == {"doomed": 1000}
    scope = {"conversation": "doomed", "tag": "", "caller": ""}
    cap = Cap("conversation", "doomed", 0, 1000)
    assert store.hold("next", **scope, nanos=1, now_ms=3, expires_at_ms=9, caps=[cap]) == [1000]

    assert store.forget(erasure).calls == 0
    assert store.forget(erasure._replace(spend=True)).calls == 1
    assert spent(store) == [1000, 1000, 1000, 0]


@pytest.mark.parametrize("spend", [False, True])
@pytest.mark.parametrize("erasure", BOTH)
def test_work_that_began_earlier_stores_no_text_by_any_way(store, erasure, spend):
    records = row, made, summarized, refusal, _, _, run, start, name, _ = everything_of("doomed", 1)
    store.hold(row.id, conversation="doomed", tag="", caller="", nanos=1, now_ms=1, expires_at_ms=9, caps=[])
    store.forget(erasure._replace(spend=spend))
    store.write(records)
    assert store.add_checkpoint(made) == made
    store.add_summary(summarized)
    store.add_refusal(refusal)
    store.add_starts([start])
    assert store.claim_start(run, [start], again=True) == store.claim_name(name, ["doomed"]) == "doomed"
    assert store.is_forgotten(row)
    assert (tables_with(store, "doomed"), contents(store)["holds"]) == ([], [])
    assert spent(store) == [0 if spend else 1000] * 4
    assert [one.caller for one in store.objects([alias("doomed")])] == ["ann"]


@pytest.mark.parametrize("erasure", [*BOTH, Erasure("total", "", spend=True)])
def test_later_work_is_stored_as_usual(store, erasure):
    store.forget(erasure)
    records = everything_of("doomed", time.time_ns() // 10**6 + 1000)
    assert store.write(records) == records
    assert not store.is_forgotten(records[0])


def test_a_write_that_has_missed_an_erasure_ends_before_the_erasing_begins(store, monkeypatch):
    remains, eraser = forgetting.remains, threading.Thread(target=store.forget, args=BOTH[:1])

    def overtaken(session, records):
        left = remains(session, records)
        eraser.start()
        eraser.join(0.5)
        return left

    monkeypatch.setattr(forgetting, "remains", overtaken)
    store.add_summary(summary(conversation="doomed"))
    eraser.join()
    assert store.summary("summary-1") is None


def test_a_second_round_of_retention_changes_no_row(store):
    store.write([*everything_of("doomed", 1), call(at_ms=1, conversation=""), call(conversation="doomed")])
    assert store.forget(BOTH[1]).calls == 2
    before = contents(store)
    again = store.forget(BOTH[1])
    assert (again.calls, again.scrubbed, contents(store)) == (0, True, before)
    with store.read() as reader:
        assert dict(reader.spenders("conversation", 0))["doomed"] == 2000


def test_an_erased_name_stays_its_callers(store):
    store.write(everything_of("doomed", 1))
    store.forget(BOTH[0])
    for caller, name, expected in (
        ("bo", "doomed", "other"),
        ("bo", alias("future"), "other"),
        ("ann", "doomed", "doomed"),
    ):
        assert store.claim_name(NameRecord(name, caller, name, 5), [name, "other"]) == expected


def test_the_command_keeps_the_figures_and_finds_an_erased_name_again(store, store_settings):
    store.write([call(conversation="run-10", at_ms=1), call(conversation="run-1", at_ms=2)])
    totals = document(store_settings, "report")["totals"]
    assert "--spend removes" in pleat(store_settings, "forget", "last")
    report = document(store_settings, "report")
    assert report["totals"] == totals
    assert {row["conversation"] for row in report["by_conversation"]} == {alias("run-1"), "run-10"}
    assert alias("run-1") in pleat(store_settings, "export")
    assert document(store_settings, "show", "erased")["totals"]["calls"] == 1
    assert document(store_settings, "show", "last")["conversation"] == "run-10"
    assert "'run-1': 1 ledger row" in pleat(store_settings, "forget", "run-1", "--spend")
    assert [row["conversation"] for row in document(store_settings, "report")["by_conversation"]] == [
        "run-10"
    ]


def test_a_copy_has_the_spend_and_the_erasures(store, tmp_path):
    records = everything_of("doomed", 1)
    with open_store(Settings(data_dir=tmp_path / "source")) as source:
        source.write(records)
        source.forget(BOTH[0])
        copy_records(source, store, lambda done: None)
    store.write(records)
    assert (tables_with(store, "doomed"), spent(store)) == ([], [1000] * 4)
    assert store.forget(BOTH[0]).calls == 0


def test_what_an_earlier_release_carried_over_still_counts(store_settings):
    carried = [("total", ""), ("tag", "ci"), ("caller", "ann"), ("conversation", "doomed")]
    with in_format(11, store_settings) as session:
        for key in carried:
            session.run("INSERT INTO carried_spend VALUES (?, ?, 0, 1, 7)", key)
    with open_store(store_settings) as store:
        for erasure in BOTH:
            store.forget(erasure)
        assert (tables_with(store, "doomed"), spent(store)) == ([], [7] * 4)
        store.forget(BOTH[0]._replace(spend=True))
        assert spent(store) == [7, 7, 7, 0]
        store.forget(BOTH[1]._replace(spend=True))
        assert spent(store) == [0] * 4


def test_a_late_row_with_an_erased_ones_labels_is_erased(store):
    (row,) = store.write([call(conversation=alias("doomed"), purpose="extra", error_message="doomed")])
    assert row == replace(row, erased=True, error_message="")


def test_forgotten_text_leaves_the_files_while_a_server_has_them_open(tmp_path):
    with (
        open_store(Settings(data_dir=tmp_path)) as server,
        open_store(Settings(data_dir=tmp_path)) as command,
    ):
        for number in range(60):
            server.write(everything_of(f"{number}-doomed", 1) + everything_of(f"{number}-spared", 2))
        assert command.forget(BOTH[1]).scrubbed
        assert not any(b"doomed" in path.read_bytes() for path in tmp_path.iterdir())
        assert server.checkpoint("7-spared").topics == ["7-spared"]
