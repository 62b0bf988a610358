"""Whatever is written and forgotten, every sum equals that of the rows."""

import random
from collections import Counter
from zoneinfo import ZoneInfo

import msgspec
import pytest

from proxy.errors import UserError
from proxy.reports.periods import local
from proxy.reports.totals import rows_by
from proxy.store import DAY_MS, QUARTER_MS, Erasure, Scope, Sums
from proxy.store.records import CallRecord, ScoreRecord, alias
from tests.support.ledger import NOON_MS, call

START_MS = 1_743_120_000_000  # 2025-03-28, just before Europe's clocks go forward


def some_time(source):
    return (
        START_MS
        + source.randrange(5 * 96) * QUARTER_MS
        + source.choice([0, -1, source.randrange(QUARTER_MS)])
    )


def some_calls(source, count):
    return [
        call(
            at_ms=some_time(source),
            conversation=source.choice(["", "alpha", "beta", "中文/%_?'"]),
            tag=source.choice(["", "a", "B"]),
            caller=source.choice(["ann", "bo"]),
            request_model=source.choice(["big", "small"]),
            purpose=source.choice(["client", "client", "summary", "attempt"]),
            cost_nanos=source.choice([None, 0, source.randrange(10**13)]),
            saved_nanos=source.randrange(-(10**9), 10**9),
        )
        for _ in range(count)
    ]


def check(store, calls, source):
    for scope in [Scope(), *(Scope(*sorted([some_time(source), some_time(source)])) for _ in range(6))]:
        inside = [row for row in calls if scope.since_ms <= row.at_ms < scope.until_ms]
        with store.read() as reader:
            totals = reader.totals(scope)
            assert totals.calls == sum(row.purpose == "client" for row in inside)
            assert totals.saved_nanos == sum(row.saved_nanos for row in inside)
            assert totals.unpriced_calls == sum(row.cost_nanos is None for row in inside)
            for per in ("conversation", "tag", "caller", "model"):
                expected = Counter()
                for row in inside:
                    expected[getattr(row, per.replace("model", "request_model"))] += row.cost_nanos or 0
                assert reader.costliest(per, scope) == sorted(
                    expected.items(), key=lambda it: (-it[1], it[0])
                )
                assert {name: sums.cost_nanos for name, sums in reader.sums(per, scope).items()} == expected


def test_sums_equal_the_rows_through_writing_and_forgetting(store):
    source = random.Random(1)
    calls = some_calls(source, 1500)
    for start in range(0, 1500, 300):
        store.write(calls[max(0, start - 50) : start + 300])
    check(store, calls, source)

    before_ms = START_MS + 2 * DAY_MS + 12345
    doomed = [Erasure("total", "", before_ms), Erasure("conversation", "beta")]
    old = sum(row.at_ms < before_ms for row in calls)
    assert store.forget(doomed[0]).calls == old
    store.forget(doomed[1])
    renamed = [
        msgspec.structs.replace(row, conversation=alias(row.conversation))
        if row.at_ms < before_ms or row.conversation == "beta"
        else row
        for row in calls
    ]
    check(store, renamed, source)

    assert store.forget(doomed[0]._replace(spend=True)).calls == old
    store.forget(doomed[1]._replace(spend=True))
    check(store, [row for row in calls if row.at_ms >= before_ms and row.conversation != "beta"], source)


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "Asia/Kathmandu"])
def test_days_are_those_of_the_time_zone(store, zone):
    calls, zone = some_calls(random.Random(2), 400), ZoneInfo(zone)
    store.write(calls)
    scope = Scope(START_MS + 4321)
    expected = Counter()
    for row in calls:
        if row.at_ms >= scope.since_ms:
            expected[local(row.at_ms, zone).date().isoformat()] += row.cost_nanos or 0
    with store.read() as reader:
        assert {
            row.labels["day"]: row.sums.cost_nanos for row in rows_by(reader, ("day",), scope, 99, zone=zone)
        } == expected


def test_each_kind_of_row_counts_where_it_should(store):
    sizes = {"tokens_original": 100, "tokens_forwarded": 40}
    free = {"cost_source": "none", "cost_nanos": 0, "usage_source": "none"}
    store.write(
        [
            call(uncached_tokens=1, cache_read_tokens=2, cache_write_tokens=4, saved_nanos=50, **sizes),
            call(purpose="summary", cost_nanos=70, saved_nanos=-70, **sizes),
            call(purpose="attempt", outcome="error", **free, **sizes),
            call(purpose="analysis", cost_nanos=3),
            call(outcome="error", **free),
            call(outcome="refused", **free, **sizes),
            call(outcome="partial", usage_source="estimated"),
            call(cost_source="unknown", cost_nanos=None),
        ]
    )
    with store.read() as reader:
        assert reader.totals(Scope()) == Sums(
            calls=5,
            summary_calls=1,
            analysis_calls=1,
            attempts=1,
            errors=1,
            refused=1,
            estimated_calls=1,
            unpriced_calls=1,
            cost_nanos=2073,
            summary_nanos=70,
            saved_nanos=-20,
            uncached_tokens=1,
            cache_read_tokens=2,
            cache_write_tokens=4,
            **sizes,
        )


def test_every_field_of_a_row_comes_back(store):
    filled = {
        field.name: {int: 2**53 + number, str: f'{field.name} "é\\\t\n😀', bool: True}[field.type]
        for number, field in enumerate(msgspec.structs.fields(CallRecord))
        if field.type in (int, str, bool)
    }
    row = call(**filled | {"at_ms": 5})
    store.write([row])
    with store.read() as reader:
        assert reader.calls(Scope()) == [row]


def test_paging_neither_skips_nor_repeats_rows_of_one_millisecond(store):
    calls = [call(at_ms=NOON_MS + number // 700) for number in range(2100)]
    store.write(calls)
    with store.read() as reader:
        assert list(reader.each_call(Scope())) == calls


def test_a_conversation_is_found_by_its_start_or_as_the_last(store):
    names = ["run", "run-1", "run-2", "100%_done", "zebra"]
    store.write([call(conversation=name, task=name[:3], at_ms=NOON_MS - at) for at, name in enumerate(names)])
    store.write(
        [call(conversation="", at_ms=NOON_MS + 9), call(conversation="run", purpose="summary", tag="x")]
    )
    with store.read() as reader:
        assert [reader.resolve(typed) for typed in ("run", "z", "100%", "LAST")] == [
            "run",
            "zebra",
            names[3],
            "run",
        ]
        assert reader.runs_of("run") == ["run-2", "run-1", "run"]
        assert reader.conversation("run").tag == ""
        with pytest.raises(UserError, match=r"Several.*'run-1', 'run-2'"):
            reader.resolve("run-")
        for typed in ("%", "", "r_n", "\0\ud800"):
            with pytest.raises(UserError, match="No conversation"):
                reader.resolve(typed)


def test_a_later_score_replaces_an_earlier_one_but_a_replay_does_not(store):
    early = ScoreRecord(at_ms=1, conversation="alpha", score=0.1)
    late = ScoreRecord(at_ms=2, conversation="alpha", success=False)
    of_call = ScoreRecord(at_ms=3, conversation="alpha", call_id="c", score=1 / 3)
    store.write([early, late, of_call, early])
    with store.read() as reader:
        assert reader.scores("alpha") == [late, of_call]
