"""What the server relies on, on both databases."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from proxy.compaction import Prefix
from proxy.store import Cap, open_store
from proxy.store.records import Anchor, EventRecord, JobLease, NameRecord, RunRecord, ScoreRecord, StartRecord
from tests.support.ledger import NOON_MS, call, checkpoint, summary

AWKWARD = "nul \0, half \ud83d, two halves \ud83d\ude00, whole 😀, 中文"


def race(store_settings, work, count=6):
    """Each contender has a store of its own, as a process would."""

    def contend(index):
        with open_store(store_settings) as own:
            return work(own, index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(contend, range(count)))


def test_stores_that_start_together_agree_on_one_secret(store_settings):
    secrets = set(race(store_settings, lambda own, _: own.secret()))
    assert [len(secret) for secret in secrets] == [32]


def test_a_replayed_record_is_stored_once(store):
    event = EventRecord(id="e", at_ms=1, kind="budget_warning", detail={"text": AWKWARD})
    score = ScoreRecord(at_ms=1, conversation="alpha", score=0.1, success=True)
    records = [call(), call(), checkpoint(), summary(), RunRecord("root", "opening", 3, 1), event, score]
    assert store.write(records + records) == records
    assert store.write(records) == []
    assert store.spent_nanos("total", "", 0) == 2000


def test_writers_that_replay_together_book_each_call_once(store, store_settings):
    calls = [call(conversation=f"c{n % 7}") for n in range(1500)]
    new = race(store_settings, lambda own, index: own.write(calls[index * 100 :][:: (-1) ** index]), 4)
    assert sum(map(len, new)) == 1500
    assert store.spent_nanos("total", "", 0) == 1500 * 1000


def test_spend_is_counted_by_subject_from_a_time_on(store):
    store.write([call(at_ms=NOON_MS - 1, tag="a"), call(tag="a", cost_nanos=20), call(cost_nanos=None)])
    store.write([call(at_ms=NOON_MS + 10**9, tag="b", caller="ann", cost_nanos=3)])
    assert store.spent_nanos("tag", "a", 0) == 1020
    assert store.spent_nanos("tag", "a", NOON_MS) == 20
    assert store.spent_nanos("caller", "ann", 0) == 3
    assert store.spent_nanos("conversation", "alpha", NOON_MS - 1) == 1023
    assert store.spent_nanos("conversation", "nobody", 0) == 0


def test_checkpoints_and_summaries_come_back_exactly(store):
    kept = checkpoint(
        text=AWKWARD, summary=AWKWARD, digest=AWKWARD, topics=[AWKWARD], recalled=[{"score": 0.3}]
    )
    assert store.add_checkpoint(kept) == kept
    store.add_summary(summary(text=AWKWARD))
    assert store.checkpoint(kept.id) == kept
    assert store.summary("summary-1") == summary(text=AWKWARD)
    assert store.checkpoint("missing") is None


def test_anchors_are_those_of_the_root_that_fit(store):
    store.write([checkpoint(), summary(), checkpoint(id="other", prefix=Prefix("other", "key", 1))])
    shorter = Anchor("summary", "summary-1", Prefix("root", "short", 12))
    assert store.anchors("root", 19) == [shorter]
    assert set(store.anchors("root", 20)) == {
        shorter,
        Anchor("checkpoint", "checkpoint-1", checkpoint().prefix, 1),
    }
    assert store.anchors("unknown", 99) == []


def test_all_who_race_to_store_a_checkpoint_adopt_one(store, store_settings):
    winners = race(store_settings, lambda own, index: own.add_checkpoint(checkpoint(text=str(index))).text)
    assert set(winners) == {store.checkpoint("checkpoint-1").text}


@pytest.mark.parametrize("read_first", [True, False])
def test_a_damaged_checkpoint_is_dropped_and_can_be_rebuilt(store, read_first):
    damage = {"body": b"x", "facts": b"{}", "checksum": b"", "key": "k", "length": 3, "generation": 7}
    damage |= {"details": b"{}", "details_checksum": None}
    for column, value in damage.items():
        store.add_checkpoint(checkpoint())
        with store.database.reading() as session:
            session.run(f"UPDATE checkpoints SET {column} = ?", [value])
        if read_first:
            assert store.checkpoint("checkpoint-1") is None
            assert store.anchors("root", 99) == []
        assert store.add_checkpoint(checkpoint(text=column)).text == column
        assert store.checkpoint("checkpoint-1").text == column


def test_each_start_goes_to_one_run_and_each_name_to_one_caller(store, store_settings):
    starts = [StartRecord(f"c{index}", 5, "ann", "question") for index in range(6)]
    names = race(store_settings, lambda own, at: own.claim_start(RunRecord(f"r{at}", "same", 0, 5), starts))
    assert sorted(names) == [start.conversation for start in starts]
    assert store.claim_start(RunRecord("r2", "same", 0, 6), starts) == names[2]
    assert store.claim_start(RunRecord("new", "same", 0, 7), starts) == ""
    assert store.open_starts(["question"]) == []

    def claim(own, at):
        return own.claim_name(NameRecord("main", f"u{at}", "main", 5), ["main", f"main@u{at}"])

    names = race(store_settings, claim)
    assert (names.count("main"), len(set(names))) == (1, 6)
    assert [claim(store, at) for at in range(6)] == names


def test_nobody_can_take_the_generated_name_of_another_callers_conversation(store):
    store.write([call(conversation="0123abcd", caller="ann")])
    assert store.claim_name(NameRecord("0123abcd", "bo", "0123abcd", 5), ["0123abcd", "other"]) == "other"


def test_the_starts_of_one_batch_fill_one_another_in(store):
    first = StartRecord("alpha", 1, "ann", "question", agent="codex")
    assert store.write([first, StartRecord("alpha", 2, "ann", agent="pi", title="Fix")]) == [first]
    assert store.open_starts(["question"]) == [(replace(first, title="Fix"), "")]


def test_one_job_runs_until_its_lease_ends(store, store_settings):
    def claim(own, name, now_ms=0, root="root", blocks=lambda other: True):
        return own.claim_job(JobLease(str(name), Prefix(root, "key", 4), now_ms + 100), now_ms, blocks)

    won = race(store_settings, claim)
    assert won.count(True) == 1
    assert claim(store, "elsewhere", root="other")
    assert claim(store, "fork", blocks=lambda other: other.prefix.length != 4)
    store.renew_job(str(won.index(True)), 200)
    assert not claim(store, "early", 199)
    assert claim(store, "late", 200)
    store.release_job("late")
    assert claim(store, "next", 201)


def hold(store, hold_id, caps, now_ms=0, tag="a"):
    labels = {"conversation": "alpha", "tag": tag, "caller": ""}
    return store.hold(hold_id, **labels, nanos=400, now_ms=now_ms, expires_at_ms=now_ms + 50, caps=caps)


def test_parallel_holds_overshoot_by_at_most_one(store, store_settings):
    seen = race(store_settings, lambda own, index: hold(own, str(index), [Cap("total", "", 0, 1000)])[0])
    assert sorted(seen) == [0, 400, 800, 1200, 1200, 1200]


def test_a_hold_ends_when_it_is_booked_released_or_expired(store):
    caps = [Cap("tag", "a", 0, None), Cap("total", "", 0, None)]
    for name in ("booked", "released", "expired"):
        hold(store, name, caps)
    assert hold(store, "other", caps, now_ms=10, tag="b") == [1200, 1200]
    store.write([call(id="booked", tag="a", cost_nanos=7)])
    store.release_hold("released")
    assert hold(store, "probe", caps, now_ms=49) == [407, 807]
    assert hold(store, "probe", caps, now_ms=50) == [7, 407]
