"""The reader of Codex's logs."""

import gzip

import pytest

from proxy.replay.logs.codex import READER
from proxy.replay.logs.files import zstd
from proxy.replay.logs.reader import Flaw, Wanted
from proxy.wire.reply import Usage
from tests.support.agent_logs import GPT, CodexLog


@pytest.fixture
def read(tmp_path):
    return lambda log: list(READER.read(log.save(log.home_path(tmp_path)), Wanted()))


def gist(call):
    messages = call.history.messages()
    return [m.text or " ".join([*(c.id for c in m.calls), *(r.text for r in m.results)]) for m in messages]


def two_calls(session="t1", **options):
    log = CodexLog(session, **options)
    log.say("user", "Fix it.")
    log.call("c1")
    log.result("c1", "listed")
    log.usage(1000)
    log.say("assistant", "Done.")
    log.usage(1200, 896)
    return log


def test_a_count_is_a_call_only_if_the_total_moved(read):
    log = two_calls()
    log.records += [log.records[-1]]
    log.line("event_msg", type="token_count", info=None)
    first, second = read(log)
    assert second.usage == Usage(304, 896, output_tokens=50) and first.id != second.id
    assert (second.model, second.session, second.project) == (GPT, "t1", "/work/shop")
    assert gist(first) == ["Fix it.", "c1"] and gist(second) == ["Fix it.", "c1", "listed", "Done."]


@pytest.mark.parametrize("order", ["usage reply result", "reply usage result", "reply result usage"])
@pytest.mark.parametrize("record", [False, True])
def test_usage_finds_its_reply_wherever_it_stands(read, order, record):
    log = CodexLog("t1")
    log.say("user", "Fix it.")
    for number in (1, 2):
        for step in order.split():
            if step == "usage":
                log.usage(1000 * number, record=record)
            elif step == "reply":
                log.line("response_item", type="reasoning", summary=[], encrypted_content="x")
                log.call(f"c{number}")
            else:
                log.result(f"c{number}", "out")
    assert [(call.usage.input_tokens, gist(call)[-1]) for call in read(log)] == [(1000, "c1"), (2000, "c2")]


def test_totals_alone_give_each_calls_usage(read):
    log = two_calls()
    for record in log.records:
        record["payload"].get("info", {}).pop("last_token_usage", None)
    assert [call.usage.input_tokens for call in read(log)] == [1000, 1200]


@pytest.mark.parametrize("parent_is_there", [True, False])
@pytest.mark.parametrize("meta", [{"forked_from_id": "t1"}, {}])
def test_what_a_fork_copied_under_new_times_is_history_but_no_call(read, parent_is_there, meta):
    parent, fork = two_calls(), CodexLog("t2", meta, hours_ago=1)
    if parent_is_there:
        read(parent)
    fork.records += [record | {"timestamp": fork.now()} for record in parent.records]
    fork.total = parent.total
    fork.say("user", "Another way.")
    fork.say("assistant", "Tried.")
    fork.usage(1300)
    (call,) = read(fork)
    assert (call.usage.input_tokens, call.session, call.forked_from) == (1300, "t2", "t1")
    assert gist(call) == ["Fix it.", "c1", "listed", "Done.", "Another way.", "Tried."]


def test_a_fork_may_only_refer_to_its_parents_lines(read, tmp_path):
    parent = two_calls()
    base = {"thread_id": "t1", "end_ordinal_exclusive": len(parent.records)}
    parent.say("user", "After the fork.")
    fork = CodexLog("t2", {"forked_from_id": "t1", "history_base": base})
    fork.say("user", "Another way.")
    fork.say("assistant", "Tried.")
    fork.usage(1300, record=True)
    gone, call = read(fork)
    assert gone == Flaw("a fork whose parent's log is gone") and not call.history and not call.aside
    parent.save(parent.home_path(tmp_path, "archived_sessions"))
    (call,) = read(fork)
    assert gist(call) == ["Fix it.", "c1", "listed", "Done.", "Another way.", "Tried."]


def test_a_sub_agent_belongs_to_its_parents_session(read):
    source = {"subagent": {"thread_spawn": {"parent_thread_id": "t1"}}}
    assert {(call.session, call.subagent) for call in read(two_calls("t2", meta={"source": source}))} == {
        ("t1", "t2")
    }


def test_a_compaction_and_a_rollback_change_the_history(read):
    log = two_calls()
    log.usage(1300, record=True)  # the provider's own compaction has no reply
    kept = [{"type": "message", "role": "user", "content": "Fix it."}, {"type": "compaction"}]
    log.line("compacted", message="", replacement_history=kept)
    log.say("user", "Wrong turn.")
    log.say("assistant", "Abandoned.")
    log.usage(400, record=True)
    log.line("event_msg", type="thread_rolled_back", num_turns=1)
    log.say("user", "Right turn.")
    log.say("assistant", "Last.")
    log.usage(410, record=True)
    calls = read(log)
    assert [call.aside for call in calls] == [False, False, True, False, False]
    assert gist(calls[-1]) == ["Fix it.", "[compaction]", "Right turn.", "Last."]


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_a_compressed_log_is_read_as_far_as_it_goes(tmp_path, compress):
    path = two_calls().save(tmp_path / "rollout-t1.jsonl.zst")
    path.write_bytes(whole := compress(path.read_bytes()))
    assert [call.usage.input_tokens for call in READER.read(path, Wanted())] == [1000, 1200]
    path.write_bytes(whole[:-12])
    assert "a damaged gzip or zstd file" in [getattr(f, "problem", "") for f in READER.read(path, Wanted())]


def test_what_is_not_understood_is_said(read):
    log = CodexLog("t1", model="")
    log.say("assistant", "Hello.")
    log.line("response_item", type="hologram")
    assert read(log) == [Flaw("an item of an unknown kind", "line 4"), Flaw("replies without usage")]
    log.line("event_msg", type="token_count", info={"last_token_usage": {"input_tokens": "5"}})
    assert read(log)[1:] == [Flaw("usage in an unknown form", "line 5")]
