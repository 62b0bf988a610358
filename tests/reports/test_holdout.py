"""The comparison in `pleat report`, on both databases: from real calls, and from made-up ledgers."""

import csv
import io
import json
from collections import Counter
from decimal import Decimal
from operator import attrgetter

import pytest
from msgspec.structs import replace

from proxy.settings import Settings
from proxy.simulator import Tariff
from proxy.store import DAY_MS, Assignment, Erasure, Scope, open_store
from proxy.store.records import CallRecord, ScoreRecord, StartRecord
from tests.reports.test_commands import document, pleat
from tests.server.test_holdout import NAMES, named
from tests.support.histories import TOOLS, agent_run, growing, tool_turn
from tests.support.ledger import NOON_MS, call, in_format


def by_name(holdout):
    return {one["name"]: one for one in holdout["measures"]}


def near(expected):
    return pytest.approx(Decimal(expected), rel=Decimal("1e-6"), abs=Decimal("1e-9"))


async def test_the_report_agrees_with_what_the_provider_billed(start_proxy, provider, store_settings):
    provider.prices = Tariff.of("2.5", "10", "1.25")
    proxy = await start_proxy(
        holdout_share=0.5,
        threshold=2500,
        context_window=12_000,
        keep_turns=1,
        database=store_settings.database,
    )
    billed, calls = Counter(), Counter()
    for group, names in NAMES.items():
        for at, name in enumerate(names[:12]):
            turns = 1 if at >= 10 else 22 if at == 0 else 5
            run = [*agent_run(turns, task=f"Fix {name}.", words=500), *tool_turn(99, "Error: no such file")]
            before, untouched = len(provider.received), []
            for history in growing(run):
                body = {"model": "gpt-4o", "messages": history, "tools": TOOLS}
                reply = await proxy.post(sent := json.dumps(body, indent=1).encode(), headers=named(name))
                assert reply.status == 200
                await proxy.summaries_done()
                if sent in [one.raw for one in provider.received[before:]]:
                    untouched.append(int(reply.headers["x-pleat-tokens-original"]))
            if group == "held_out" and at == 0:  # it outgrows the window
                assert 10_000 < max(untouched) < 12_000 and len(untouched) < len(growing(run))
            else:
                assert (len(untouched) == len(growing(run))) == (group == "held_out" or at >= 10)
            if at < 10:
                billed[group] += sum(one.cost_usd for one in provider.received[before:])
                calls[group] += len(growing(run))
                bought_summary = any(one.purpose for one in provider.received[before:])
                assert bought_summary == (group == "compacted" or at == 0)
    await proxy.stop()

    holdout = document(proxy.settings, "report")["holdout"]
    assert holdout["conversations"] == {
        "held_out": 10,
        "compacted": 10,
        "running": 20,
        "unmatched": 0,
        "short": 4,
    }
    found = by_name(holdout)
    for group, names in NAMES.items():
        assert found["cost"][group] == near(billed[group] / 10)
        assert found["calls"][group] == near(calls[group] / 10)
        assert found["tool_errors"][group] == near(10 / (calls[group] - 10))
        assert document(proxy.settings, "show", names[0])["holdout_group"] == group
    assert (
        found["cost"]["low"] < found["cost"]["change"] == near(billed["compacted"] / billed["held_out"] - 1)
    )
    text = pleat(proxy.settings, "report")
    assert holdout["headline"][:60] in text and found["cost"]["words"]["range"] in text
    assert "Hold-out: held out" in pleat(proxy.settings, "show", NAMES["held_out"][0])
    exported = csv.DictReader(io.StringIO(pleat(proxy.settings, "export")))
    assert {(row["conversation"], row["holdout_group"]) for row in exported} == {
        (name, group) for group, names in NAMES.items() for name in names[:12]
    }


def conversation(name, group, cost_nanos, at_ms=NOON_MS):
    """A title call the day before compaction comes due, and a summary and one more call the day after."""
    own = {"conversation": name, "holdout_group": group, "holdout_ppm": 500_000, "cost_nanos": cost_nanos}
    main = {"tokens_original": 50_000, "holdout_due": True, "tag": "ci", **own}
    return [
        call(at_ms=at_ms - DAY_MS, turn=1, request_model="small", tokens_original=100, **own),
        call(at_ms=at_ms, turn=2, **main),
        call(at_ms=at_ms + DAY_MS, purpose="summary", request_model="small", **main),
        call(at_ms=at_ms + DAY_MS, turn=3, **main),
        StartRecord(name, at_ms - DAY_MS, "", project="/src/shop", title=f"Fix {name}"),
    ]


def both_groups(count=12):
    costs = {"held_out": 10**9, "compacted": 10**9 // 2}
    return [
        record
        for group, cost in costs.items()
        for n in range(count)
        for record in conversation(f"{group}-{n}", group, cost)
    ]


def sample(store, scope=Scope()):  # noqa: B008
    with store.read() as reader:
        return reader.holdout_sample(scope)


def test_a_period_and_its_filters_choose_whole_conversations_by_where_compaction_came_due(
    store, store_settings
):
    for record in [*both_groups(), call(conversation="from before", turn=1, cost_nanos=10**12)]:
        store.write([record])
    day = ["--since", "2025-06-16T00:00Z", "--until", "2025-06-16T23:00Z"]
    for flags in ([], day, ["--model", "gpt-4o", "--tag", "ci"], ["--project", "shop", "--search", "fix"]):
        found = by_name(document(store_settings, "report", *flags)["holdout"])
        assert (found["cost"]["held_out"], found["cost"]["compacted"], found["calls"]["held_out"]) == (
            4,
            2,
            3,
        )
        assert (found["call_cost"]["change"], found["call_cost"]["verdict"]) == (Decimal("-0.5"), "lower")
    for flags in (["--since", "2025-06-17T00:00Z"], ["--model", "small"], ["--conversation", "held_out-0"]):
        assert document(store_settings, "report", *flags)["holdout"] is None
    assert "Too early to tell. 3 held-out and 3 compacted" in pleat(
        store_settings, "report", "--search", "-1"
    )


def test_failed_unpriced_and_repriced_calls_and_scores_are_summed_rightly(store):
    own = {"conversation": "one", "holdout_group": "compacted", "holdout_ppm": 1, "tokens_original": 9}
    unpriced = call(cost_nanos=None, cost_source="unknown", **own)
    store.write(
        [
            call(holdout_due=True, tool_calls=3, tool_errors=1, **own),
            call(cost_nanos=None, cost_source="unknown", stand_in_model="near", stand_in_nanos=70, **own),
            call(at_ms=NOON_MS + 1, outcome="incomplete", tool_calls=3, tool_errors=1, **own),
            unpriced,
            ScoreRecord(at_ms=1, conversation="one", call_id="a", score=1, success=True),
            ScoreRecord(at_ms=1, conversation="one", call_id="b", score=2, success=False),
            ScoreRecord(at_ms=1, conversation="one", score=0.25),
        ]
    )
    (found,) = sample(store).compared
    assert (found.cost_nanos, found.calls, found.failed_calls, found.ended_in_failure) == (2070, 3, 1, True)
    assert (found.unpriced_calls, found.estimated_calls, found.tool_calls, found.tool_errors) == (1, 1, 3, 1)
    assert (found.score, found.success, found.sizes) == (0.25, 0.5, [("gpt-4o", 11, 2, 18, 1070)])
    store.set_costs([replace(unpriced, cost_nanos=5000, cost_source="catalogue")])
    (found,) = sample(store).compared
    assert (found.cost_nanos, found.unpriced_calls, found.sizes) == (7070, 0, [("gpt-4o", 11, 3, 27, 6070)])


def test_a_conversation_that_has_lost_its_start_keeps_its_group_but_is_not_compared(store):
    store.write([*both_groups(1), *conversation("later", "held_out", 5, NOON_MS + DAY_MS)])
    store.forget(Erasure("total", "", NOON_MS))
    assert [one.cost_nanos for one in sample(store).compared] == [20]
    assert store.holdout_of("held_out-0") == Assignment("held_out", 500_000)
    store.forget(Erasure("conversation", "later"))
    store.forget(Erasure("total", "", NOON_MS + 2 * DAY_MS))
    with store.database.reading() as session:
        assert not session.rows("SELECT 1 FROM holdout_sums")


def test_a_conversation_that_lost_its_start_in_an_earlier_release_is_not_compared(store_settings):
    with in_format(11, store_settings) as session:
        columns = CallRecord.__struct_fields__[: CallRecord.__struct_fields__.index("end_user")]
        rows = [record for record in both_groups(1) if isinstance(record, CallRecord)]
        session.insert(
            "calls", ["seq", *columns], [(seq, *attrgetter(*columns)(row)) for seq, row in enumerate(rows)]
        )
        for name, is_cut in (("held_out-0", True), ("compacted-0", False)):
            session.run("INSERT INTO conversations VALUES (?, '', 0, ?)", [name, NOON_MS])
            session.run("INSERT INTO holdouts (conversation, cut) VALUES (?, ?)", [name, is_cut])
    with open_store(store_settings) as store:
        assert [whole.group for whole in sample(store).compared] == ["compacted"]


def test_the_groups_survive_a_copy(tmp_path, postgres):
    source = Settings(data_dir=tmp_path / "data")
    target = Settings(data_dir=tmp_path / "data", database=postgres.new_database())
    with open_store(source) as store:
        store.write(both_groups())
    for _ in range(2):
        pleat(target, "copy")
    assert document(target, "report")["holdout"] == document(source, "report")["holdout"] is not None
    with open_store(target) as store:
        assert store.holdout_of("held_out-3").group == "held_out"


def test_a_ledger_without_a_hold_out_says_nothing_of_it(store, store_settings, monkeypatch):
    store.write([call(turn=1)])
    assert document(store_settings, "report")["holdout"] is None
    assert "Hold-out" not in pleat(store_settings, "report") + pleat(store_settings, "show")
    monkeypatch.setenv("PLEAT_HOLDOUT_SHARE", "20%")
    assert "Too early to tell. 0 held-out" in pleat(store_settings, "report")
