"""Whatever the filters, every figure is that of the rows which pass them."""

import random
from collections import Counter

import pytest

from proxy.store import DAY_MS, QUARTER_MS, Erasure, Scope, migrations
from proxy.store.database import Lock
from proxy.store.records import EventRecord, StartRecord
from proxy.store.rollups import NAMES
from tests.support.ledger import NOON_MS, call, checkpoint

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
            scope = source.choice([scope, reader.with_matches(scope), reader.sifted(scope)])
            assert {row.id for row in reader.each_call(scope)} == {row.id for row in inside}
            assert reader.totals(scope).calls == sum(row.purpose == "client" for row in inside)
            assert reader.extent(scope) == ((inside[0].at_ms, inside[-1].at_ms) if inside else None)
            assert set(reader.recent(scope)) == {row.conversation for row in inside} - {""}
            missed = sum(row.purpose == "client" for row in inside if row.cache_miss_cause)
            assert sum(sums.calls for sums in reader.sums("miss_cause", scope).values()) == missed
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


@pytest.mark.parametrize(("most_pass", "few_matches"), [(False, 0), (True, 0), (False, 100)])
def test_a_sifted_scope_answers_as_the_plain_one(store, monkeypatch, most_pass, few_matches):
    """Whichever way a ledger's size makes it go, and also for other periods than the one that was sifted."""
    monkeypatch.setattr("proxy.store.scope._FEW_MATCHES", few_matches)
    monkeypatch.setattr("proxy.store.narrowing._most_slices_pass", lambda *_: most_pass)
    monkeypatch.setattr("proxy.store.narrowing._finds_most", lambda *_: most_pass)
    source = random.Random(3)
    store.write([StartRecord(name, NOON_MS, "ann", project=path) for name, path in PROJECTS.items() if path])
    store.write(
        [
            *some_calls(source),
            call(conversation="delta", tag="only", request_model="rare", at_ms=NOON_MS + 8 * QUARTER_MS),
        ]
    )
    edges = range(NOON_MS // DAY_MS * DAY_MS - DAY_MS, NOON_MS + 5 * DAY_MS, DAY_MS)

    def answers(reader, scope):
        groupings = ("model", "conversation", "project", "miss_cause")
        return [
            [(reader.costliest(per, scope), reader.sums(per, scope)) for per in groupings],
            reader.sums("tag", scope, ["a", "only"]),
            reader.sums("conversation", scope, ["alpha", "delta"]),
            reader.series("model", scope, edges),
            [reader.spenders(per, 0, calling_in=scope) for per in ("model", "conversation")],
            (reader.totals(scope), reader.extent(scope), reader.recent(scope)),
        ]

    for filters in [{"search": "shop"}, {"search": "zebra"}, {"tag": "a"}, {"project": "", "model": "big"}]:
        with store.read() as reader:
            plain = Scope(NOON_MS + 7, NOON_MS + 2 * DAY_MS + 7, **filters)
            sifted = reader.sifted(plain)
            for moved in ({}, {"since_ms": source.choice([0, NOON_MS + DAY_MS])}):
                expected = answers(reader, plain._replace(**moved))
                assert answers(reader, sifted._replace(**moved)) == expected, (filters, moved)


@pytest.mark.parametrize(("tag", "passing"), [("rare", True), ("usual", False)])
def test_the_fewer_slices_are_kept_and_only_for_their_snapshot(store, tag, passing):
    for rounds in (1, 2):
        store.write(
            [call(at_ms=NOON_MS + at * QUARTER_MS, tag="usual" if at % 10 else "rare") for at in range(300)]
        )
        with store.read() as reader:
            scope = reader.sifted(Scope(tag=tag))
            assert scope.sifted.passing == passing
            assert reader.totals(scope).calls == rounds * (30 if passing else 270)


def test_the_migration_sums_older_rows_as_new_ones_are(store):
    store.write(some_calls(random.Random(2)))
    query = f"SELECT start_ms, conversation, model, tag, caller, {', '.join(NAMES)} FROM slices"
    with store.database.writing(Lock.SCHEMA, 5) as session:
        written = sorted(map(tuple, session.rows(query)))
        session.run("DROP TABLE slices")
        migrations.sums_for_filters(session)
        assert sorted(map(tuple, session.rows(query))) == written != []


@pytest.mark.parametrize("by_the_others", [False, True])
def test_conversations_are_found_by_words_and_projects(store, monkeypatch, by_the_others):
    monkeypatch.setattr("proxy.store.narrowing._finds_most", lambda *_: by_the_others)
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
            for scope in (
                Scope(**filters),
                reader.with_matches(Scope(**filters)),
                reader.sifted(Scope(**filters)),
            ):
                assert set(reader.recent(scope)) == expected, filters


@pytest.mark.parametrize(("search", "found"), [("fix", 9), ("port", 1)])
def test_the_fewer_conversations_are_kept(store, search, found):
    store.write([StartRecord(f"c{n}", NOON_MS, "ann", title="Fix" if n else "Port") for n in range(10)])
    store.write([call(conversation=name) for name in ("", "undescribed", *(f"c{n}" for n in range(10)))])
    with store.read() as reader:
        scope = reader.with_matches(Scope(search=search))
        assert scope.matches.size <= 3 and reader.totals(scope).calls == found


@pytest.mark.parametrize(("model", "count"), [("big", 1), ("small", 0)])
def test_a_compaction_and_its_event_have_the_model_of_their_call(store, model, count):
    store.write([call(request_model="small", at_ms=NOON_MS - 5), call(request_model="big"), checkpoint()])
    store.write([EventRecord(id="e", at_ms=NOON_MS, kind="compaction_done", conversation="alpha")])
    with store.read() as reader:
        assert reader.compactions(Scope(model=model)) == len(reader.events(Scope(model=model))) == count


def test_the_latest_of_a_period_go_by_their_calls_in_it(store):
    times = {"around": (0, 90), "early": (20, 80), "late": (30,)}
    store.write([call(conversation=name, at_ms=NOON_MS + ms) for name in times for ms in times[name]])
    with store.read() as reader:
        assert reader.recent(Scope(NOON_MS + 10, NOON_MS + 50)) == ["late", "early"]
