"""Whatever the filters, every figure is that of the rows which pass them."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from proxy.store import DAY_MS, QUARTER_MS, Erasure, Scope, Sums, rollups
from proxy.store.database import Lock
from proxy.store.records import EventRecord, StartRecord
from tests.store.test_forgetting import contents
from tests.support.ledger import NOON_MS, call

PROJECTS = {"alpha": "/src/shop", "beta": "/old/shop", "gamma": "/src/workshop", "delta": "", "": ""}
CHOICES = {
    "conversation": list(PROJECTS),
    "tag": ["", "a", "A"],
    "caller": ["ann", "bo"],
    "request_model": ["big", "small"],
}


def some_time(source):
    return (
        NOON_MS + source.randrange(3 * 96) * QUARTER_MS + source.choice([0, -1, source.randrange(QUARTER_MS)])
    )


def some_calls(source):
    return [
        call(
            at_ms=some_time(source),
            cost_nanos=source.choice([None, source.randrange(10**12)]),
            purpose=source.choice(["client", "client", "summary", "attempt", "extra", "analysis"]),
            outcome=source.choice(["ok", "ok", "error", "refused"]),
            usage_source=source.choice(["reported", "estimated"]),
            subscription=source.choice(["", "claude"]),
            cache_miss_cause=source.choice(["", "", "system"]),
            tool_set=source.choice(["", "tools"]),
            in_loop=source.random() < 0.2,
            **{name: source.randrange(3) for name in ("tokens_original", "files_reread", "unfoldings")},
            **{name: source.choice(values) for name, values in CHOICES.items()},
        )
        for _ in range(600)
    ]


def labels_of(row):
    own = {name: getattr(row, name) for name in ("conversation", "tag", "caller")}
    return own | {"model": row.request_model, "project": PROJECTS[row.conversation]}


def check(store, calls, source):
    for _ in range(25):
        wanted = dict(source.sample(sorted(labels_of(source.choice(calls)).items()), source.randint(1, 3)))
        period = source.choice([Scope(), Scope(*sorted([some_time(source), some_time(source)]))])
        scope = period._replace(**wanted)
        inside = [
            row
            for row in sorted(calls, key=lambda row: row.at_ms)
            if scope.since_ms <= row.at_ms < scope.until_ms and wanted.items() <= labels_of(row).items()
        ]
        with store.read() as reader:
            assert {row.id for row in reader.each_call(scope)} == {row.id for row in inside}
            assert reader.totals(scope).calls == sum(row.purpose == "client" for row in inside)
            assert reader.extent(scope) == ((inside[0].at_ms, inside[-1].at_ms) if inside else None)
            assert set(reader.recent(scope)) == {row.conversation for row in inside} - {""}
            missed = sum(row.purpose == "client" for row in inside if row.cache_miss_cause)
            assert reader.sums("miss_cause", scope).get("system", Sums()).calls == missed
            for per in ("conversation", "tag", "caller", "model", "project"):
                expected = Counter()
                for row in inside:
                    expected[labels_of(row)[per]] += row.cost_nanos or 0
                assert dict(reader.costliest(per, scope)) == expected
                found = reader.sums(per, scope, list(expected))
                assert {name: sums.cost_nanos for name, sums in found.items()} == expected


def test_figures_equal_the_rows_through_writing_and_forgetting(store):
    source = random.Random(1)
    calls = some_calls(source)
    store.write([StartRecord(name, NOON_MS, "ann", project=path) for name, path in PROJECTS.items() if path])
    for start in range(0, len(calls), 200):
        store.write(calls[start : start + 200])
    check(store, calls, source)
    store.forget(Erasure("total", "", NOON_MS + DAY_MS + 123, spend=True))
    store.forget(Erasure("conversation", "beta", spend=True))
    left = [row for row in calls if row.at_ms >= NOON_MS + DAY_MS + 123 and row.conversation != "beta"]
    check(store, left, source)


def test_sums_that_are_built_anew_equal_those_that_were_kept_up(store, monkeypatch):
    monkeypatch.setattr(rollups, "_CALLS_PER_REBUILD_STEP", 70)
    calls = [replace(row, holdout_group="compacted") for row in some_calls(random.Random(2))]
    store.write(calls)
    store.set_costs([replace(row, cost_nanos=10**12) for row in calls[:99] if row.cost_nanos])
    store.forget(Erasure("conversation", "beta"))
    kept = contents(store)
    with store.database.writing(Lock.SCHEMA, 5) as session:
        rollups.rebuild(session)
    assert contents(store) == kept
    assert all(kept[table] for table in ("slices", "rollups", "holdout_sums"))


def test_conversations_are_found_by_words_and_projects(store):
    described = {
        "0add00000404": {"title": "Fix the Straße's 100% CPU", "project": "/src/shop"},
        "review-404": {"title": "修复登录 a_b", "project": "C:\\work\\shop", "agent": "codex"},
        "111111111111": {"title": "Add a test: 1000 rows, axb", "project": "/src/workshop"},
    }
    store.write([StartRecord(name, NOON_MS, "ann", **fields) for name, fields in described.items()])
    store.write([call(conversation=name) for name in (*described, "Older")])
    first, second, third = described
    with store.read() as reader:
        for filters, expected in [
            ({"search": "cpu STRASSE"}, {first}),
            ({"search": "100%"}, {first}),
            ({"search": "a_b"}, {second}),
            ({"search": "登录 codex"}, {second}),
            ({"search": "add"}, {third}),
            ({"search": "404"}, {second}),
            ({"search": "0add"}, {first}),
            ({"search": "old"}, {"Older"}),
            ({"search": "' OR 1=1 ! ?"}, set()),
            ({"project": "shop"}, {first, second}),
            ({"project": "/src/shop/"}, {first}),
            ({"project": "src/workshop"}, {third}),
            ({"project": ""}, {"Older"}),
            ({"search": "WORKSHOP"}, {third}),
            ({"search": "CODEX", "project": "shop"}, {second}),
            ({"search": "e", "project": ""}, {"Older"}),
        ]:
            assert set(reader.recent(Scope(**filters))) == expected, filters


@pytest.mark.parametrize(("model", "count"), [("big", 1), ("small", 0)])
def test_an_event_has_the_model_of_its_call(store, model, count):
    store.write([call(request_model="small", at_ms=NOON_MS - 5), call(request_model="big")])
    store.write([EventRecord(id="e", at_ms=NOON_MS, kind="compaction_done", conversation="alpha")])
    with store.read() as reader:
        assert len(reader.events(Scope(model=model))) == count


def test_the_latest_of_a_period_go_by_their_calls_in_it(store):
    times = {"around": (0, 90), "early": (20, 80), "late": (30,)}
    store.write([call(conversation=name, at_ms=NOON_MS + ms) for name in times for ms in times[name]])
    with store.read() as reader:
        assert reader.recent(Scope(NOON_MS + 10, NOON_MS + 50)) == ["late", "early"]
