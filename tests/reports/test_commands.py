"""report, export, show, forget and copy, on ledgers whose figures are known."""

import csv
import io
import json
import os
import subprocess
import sys
from decimal import Decimal

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.settings import Settings
from proxy.store import DAY_MS, open_store
from proxy.store.journal import Journal
from proxy.store.records import EventRecord, RunRecord, ScoreRecord, StartRecord
from tests.support.ledger import NOON_MS, call, checkpoint, summary

MARKUP = "[/bold][red]:smile:\x1b[2J"


def pleat(settings, *arguments, status=0):
    where = [
        "--data-dir",
        str(settings.data_dir),
        *(["--database", settings.database] if settings.database else []),
    ]
    result = CliRunner().invoke(main, [*arguments, *where], catch_exceptions=False, color=True)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def document(settings, *arguments):
    return json.loads(pleat(settings, *arguments, "--json"), parse_float=Decimal)


def ledger(tmp_path, *records):
    settings = Settings(data_dir=tmp_path / "data")
    with open_store(settings) as store:
        store.write(records)
    return settings


def usual_records():
    usage = {"uncached_tokens": 10, "cache_read_tokens": 80, "cache_write_tokens": 10, "output_tokens": 7}
    return [
        call(
            turn=1,
            compactions=1,
            tag="nightly",
            cost_nanos=123_456_789_123_456_789,
            system_tokens=50,
            **usage,
        ),
        call(
            turn=2, tag="nightly", cost_nanos=1, saved_nanos=500, system_tokens=50, result_tokens=321, **usage
        ),
        call(turn=2, tag="nightly", purpose="summary", cost_nanos=200, saved_nanos=-200),
        call(conversation="beta", at_ms=NOON_MS + 3 * DAY_MS, request_model="mine", cost_nanos=None),
        checkpoint(topics=["parsing"]),
    ]


def test_totals_are_exact_to_the_nanodollar(store, store_settings):
    store.write(usual_records())
    totals = document(store_settings, "report")["totals"]
    expected = {"calls": 3, "summary_calls": 1, "unpriced_calls": 1, "compactions": 1}
    expected |= {"input_tokens": 200, "cached_tokens": 160, "output_tokens": 14}
    expected |= {"cost_usd": Decimal("123456789.12345699"), "saved_usd": Decimal("0.0000003")}
    assert {name: totals[name] for name in expected} == expected


def test_reports_and_exports_take_the_same_filters(tmp_path, monkeypatch):
    start = StartRecord("alpha", NOON_MS, "ann", project=str(tmp_path), title="Mend the parser")
    settings = ledger(tmp_path, *usual_records(), call(caller="bo"), start)
    monkeypatch.chdir(tmp_path)
    for flags, rows in [
        (["--tag", "nightly", "--model", "gpt-4o"], 3),
        (["--tag", "(none)", "--model", "mine"], 1),
        (["--project", ".", "--caller", "bo"], 1),
        (["--project", tmp_path.name, "--search", "PARSER"], 4),
        (["--tag", "nightly", "--conversation", "beta"], 0),
    ]:
        totals = document(settings, "report", *flags)["totals"]
        assert totals["calls"] + totals["summary_calls"] == rows
        assert len(pleat(settings, "export", "--format", "jsonl", *flags).splitlines()) == rows
    assert "All time, tag nightly" in pleat(settings, "report", "--tag", "nightly")
    assert "leave out" in pleat(settings, "export", "--request", "alpha", "--tag", "nightly", status=1)


def test_every_grouping_adds_up_to_the_total(store, store_settings):
    store.write([*usual_records(), call(conversation="")])
    for by, length in {"turn": 4, "conversation": 3, "model": 2, "day": 2, "tag": 2, "caller": 1}.items():
        found = document(store_settings, "report", "--by", by)
        assert len(found[f"by_{by}"]) == length
        assert sum(row["cost_usd"] for row in found[f"by_{by}"]) == found["totals"]["cost_usd"]
        assert found["truncated"] == []
    turns = document(store_settings, "report", "--by", "turn", "--conversation", "al", "--limit", "1")
    assert (turns["totals"]["calls"], turns["truncated"]) == (2, ["turn"])
    assert [(row["conversation"], row["turn"]) for row in turns["by_turn"]] == [("alpha", 1)]


def test_dates_are_those_of_the_local_time_zone(tmp_path):
    settings = ledger(tmp_path, call(at_ms=NOON_MS - 1, cost_nanos=1), call(cost_nanos=20))
    command = [sys.executable, "-m", "proxy", "report", "--json", "--data-dir", settings.data_dir]
    dates = ["--since", "2025-06-17", "--until", "2025-06-17"]
    found = json.loads(subprocess.check_output(command + dates, env=os.environ | {"TZ": "Pacific/Auckland"}))
    assert [(row["day"], row["cost_usd"]) for row in found["by_day"]] == [("2025-06-17", 20e-9)]
    assert found["since"] == "2025-06-17T00:00:00.000+12:00"


def test_without_a_ledger_the_totals_are_zero(store_settings):
    assert document(store_settings, "report")["totals"]["cost_usd"] == 0
    assert "no conversation yet" in pleat(store_settings, "show", status=1)
    assert not store_settings.data_dir.exists()


def test_rows_that_wait_in_the_journal_are_reported(tmp_path):
    settings = ledger(tmp_path, call())
    journal = Journal(settings)
    journal.append(call())
    journal.seal()
    assert document(settings, "report")["totals"]["calls"] == 2


def test_tables_mark_what_is_estimated_or_unpriced(tmp_path):
    rows = [
        call(usage_source="estimated", cost_nanos=1_500_000_000),
        call(request_model="mine", cost_nanos=None),
    ]
    lines = [" ".join(line.split()) for line in pleat(ledger(tmp_path, *rows), "report").splitlines()]
    assert "Cost ~$1.50+, of which summaries $0.00" in lines
    assert "mine 1 0 - 0 unknown $0.00" in lines
    assert any(line.startswith("+ Unpriced 1 call") for line in lines)


@pytest.mark.parametrize("command", [["report", "--by", "tag"], ["show"], ["show", "--checkpoint", "1"]])
def test_markup_and_escape_codes_stay_text(tmp_path, command):
    kept = checkpoint(conversation=MARKUP, topics=[MARKUP], text=MARKUP + "\ud83d")
    shown = pleat(ledger(tmp_path, call(conversation=MARKUP, tag=MARKUP), kept), *command)
    assert "[/bold][red]:smile:" in shown
    assert "\x1b" not in shown


def test_show_lists_calls_checkpoints_and_growth(tmp_path):
    settings = ledger(tmp_path, *usual_records())
    found = document(settings, "show", "al")
    assert [row["purpose"] for row in found["calls"]] == ["client", "client", "summary"]
    assert [(row["system_tokens"], row["result_tokens"]) for row in found["growth"]] == [(50, 0), (0, 321)]
    shown = pleat(settings, "show", "al")
    assert all(text in shown for text in ("(summary call)", "parsing"))
    assert document(settings, "show", "last")["conversation"] == "beta"
    assert "has 1" in pleat(settings, "show", "al", "--checkpoint", "2", status=1)


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"compaction": "none: under the limit"}, "not compacted: under the limit"),
        ({"compaction": "reused: under the limit"}, "checkpoint reused: under the limit"),
        ({"compaction": "shadow: none: under the limit"}, "shadow: not compacted: under the limit"),
        (
            {"compaction": "none", "outcome": "refused", "error_class": "budget", "status": 0},
            "refused (budget)",
        ),
        (
            {"compaction": "reused", "outcome": "error", "error_class": "service", "status": 503},
            "reused, error (service 503)",
        ),
    ],
)
def test_show_gives_a_calls_billed_input_and_what_happened(tmp_path, fields, note):
    usage = {"uncached_tokens": 1, "cache_read_tokens": 20, "cache_write_tokens": 300, "output_tokens": 7}
    row = call(tokens_original=900, tokens_forwarded=310, **usage, **fields)
    lines = pleat(ledger(tmp_path, row, checkpoint(call_id="compacting")), "show").splitlines()
    (cells,) = [line.split() for line in lines if " 900 " in line]
    assert cells[2:6] == ["900", "321", "20", "7"]
    assert " ".join(cells[7:]) == note
    assert not any(line.endswith(" ") for line in lines)


@pytest.mark.parametrize(
    "tag", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", 'a;"=1', "＝1"]
)
def test_no_cell_of_a_csv_is_a_formula(tmp_path, tag):
    settings = ledger(tmp_path, call(tag=tag, cost_nanos=None, saved_nanos=-1))
    text = pleat(settings, "export")
    (row,) = csv.DictReader(io.StringIO(text, newline=""))
    assert row["tag"].replace("'", "") == tag
    assert row["tag"].rpartition(";")[2].startswith("'")
    assert (row["cost_usd"], row["saved_usd"]) == ("", "-0.000000001")


def test_jsonl_keeps_the_text_and_follows_the_filters(tmp_path):
    settings = ledger(tmp_path, *usual_records(), call(conversation="beta", tag="=1", cost_nanos=3))
    out = tmp_path / "calls.jsonl"
    pleat(settings, "export", "--out", str(out), "--conversation", "b", "--until", "2025-06-17")
    (row,) = [json.loads(line, parse_float=Decimal) for line in out.read_text().splitlines()]
    assert (row["tag"], row["cost_usd"]) == ("=1", Decimal("3e-9"))
    assert "Cannot write" in pleat(settings, "export", "--out", str(tmp_path), status=1)
    assert "no transcript" in pleat(settings, "export", "--request", "last", status=1)


def test_forget_takes_a_conversation_or_a_date(store, store_settings):
    store.write([*usual_records(), call(conversation="gamma")])
    assert "Say what" in pleat(store_settings, "forget", status=1)
    assert "'alpha': 3 ledger rows and 1 checkpoint" in pleat(store_settings, "forget", "al", "--spend")
    assert "1 ledger row and" in pleat(store_settings, "forget", "--before", "2025-06-18", "--spend")
    assert [row["conversation"] for row in document(store_settings, "report")["by_conversation"]] == ["beta"]


def test_copy_brings_everything_and_can_be_repeated(tmp_path, postgres):
    notes = [
        EventRecord(id="e", at_ms=1, kind="budget_warning"),
        ScoreRecord(at_ms=1, conversation="a", score=1),
    ]
    records = [*usual_records(), summary(), RunRecord("root", "opening", 2, 1), *notes]
    source = ledger(tmp_path, *records)
    target = Settings(data_dir=source.data_dir, database=postgres.new_database())
    assert "Copied 9 records" in pleat(target, "copy")
    again = pleat(target, "copy")
    assert "9 were there already" in again
    assert "the same secret" in again
    assert document(target, "report") == document(source, "report")
    with open_store(source) as old, open_store(target) as new:
        assert new.secret() == old.secret()
        assert new.write(records) == []


def test_copy_leaves_the_secret_of_a_database_in_use(tmp_path, postgres):
    target = Settings(data_dir=ledger(tmp_path, call()).data_dir, database=postgres.new_database())
    with open_store(target) as store:
        store.write([call()])
        secret = store.secret()
        assert "another secret, and keeps it" in pleat(target, "copy")
        assert (store.secret(), store.spent_nanos("total", "", 0)) == (secret, 2000)
