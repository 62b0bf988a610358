"""The reader of Qwen Code's logs."""

from functools import partial

import pytest

from proxy.replay.logs.qwen_code import READER
from proxy.wire.reply import Usage
from tests.support.log_reading import (
    check_odd_values_stay_contained,
    gist,
    iso,
    ms,
    read,
    read_whole,
    save,
    save_lines,
)


def record(id, parent, kind, **fields):
    frame = {"uuid": id, "parentUuid": parent, "sessionId": "s1", "timestamp": iso(10), "cwd": "/work/shop"}
    return frame | {"type": kind} | fields


def user(id, parent, text):
    return record(id, parent, "user", message={"role": "user", "parts": [{"text": text}]})


def reply(id, parent, text, tokens, *calls, total=None):
    parts = [{"text": text}, *({"functionCall": {"id": call, "name": "shell", "args": {}}} for call in calls)]
    usage = {"promptTokenCount": tokens, "cachedContentTokenCount": 50, "candidatesTokenCount": 20}
    usage |= {"thoughtsTokenCount": 7, "totalTokenCount": total or tokens + 20}
    counted = {"usageMetadata": usage} if tokens else {}
    return record(id, parent, "assistant", message={"role": "model", "parts": parts}, **counted)


def result(id, parent, call, text):
    part = {"functionResponse": {"id": call, "name": "shell", "response": {"output": text}}}
    return record(id, parent, "tool_result", message={"role": "user", "parts": [part]})


def event(id, parent, tokens, agent="", model="qwen3-coder-plus"):
    counts = {"input_token_count": tokens, "cached_content_token_count": 50, "output_token_count": 20}
    counts |= {"thoughts_token_count": 7, "total_token_count": tokens + 20, "duration_ms": 2000}
    about = {"event.name": "qwen-code.api_response", "model": model, "prompt_id": f"s1#{agent}#0"}
    return record(id, parent, "system", subtype="ui_telemetry", systemPayload={"uiEvent": about | counts})


START = [
    user("a", None, "Fix it."),
    event("b", "a", 100),
    reply("c", "b", "Looking.", 100, "c1"),
    result("d", "c", "c1", "listed"),
]
SHOWN = ["Fix it.", "Looking. c1", "listed"]


def calls_in(tmp_path, *records):
    return read_whole(save_lines(tmp_path / "chats/s1.jsonl", records), "qwen-code")


def test_an_event_and_its_reply_are_one_call_in_either_order(tmp_path):
    first, second = calls_in(tmp_path, *START, reply("e", "d", "Done.", 200), event("f", "e", 200))
    assert first.usage == Usage(50, 50, output_tokens=20, reasoning_tokens=7)
    assert (first.model, first.project, first.at_seconds) == ("qwen3-coder-plus", "/work/shop", ms(8) / 1000)
    assert gist(second) == [*SHOWN, "Done."]


@pytest.mark.parametrize(("total", "output"), [(120, 20), (127, 27)])
def test_the_total_says_whether_the_output_holds_the_thoughts(tmp_path, total, output):
    (call,) = calls_in(tmp_path, START[0], reply("b", "a", "Done.", 100, total=total))
    assert call.usage.output_tokens == output


def test_a_compaction_is_paid_for_and_starts_a_new_history(tmp_path):
    payload = {"compressedHistory": [{"role": "user", "parts": [{"text": "So far."}]}]}
    compaction = record("f", "e", "system", subtype="chat_compression", systemPayload=payload)
    later = event("g", "f", 60), reply("h", "g", "Done.", 60), event("i", "h", 70, "memory")
    calls = calls_in(tmp_path, *START, event("e", "d", 900), compaction, *later)
    assert [(c.usage.input_tokens, c.aside) for c in calls] == [
        (100, False),
        (900, True),
        (60, False),
        (70, True),
    ]
    assert gist(calls[2]) == ["So far.", "Done."]


def test_a_rewound_call_was_paid_for(tmp_path):
    rewind = record("e", "a", "system", subtype="rewind", systemPayload={})
    assert gist(calls_in(tmp_path, *START, rewind, reply("f", "e", "Anew.", 90))[1]) == ["Fix it.", "Anew."]


def test_a_sub_agents_call_has_one_id_in_its_file_its_parents_and_a_forks(tmp_path):
    own = [user("p", None, "Count."), reply("q", "p", "Counting.", 300), reply("r", "q", "", 0, "c2")]
    own += [result("s", "r", "c2", "three"), reply("t", "s", "Three.", 400)]
    path = save_lines(
        tmp_path / "subagents/s1/agent-finder.jsonl", [one | {"agentId": "finder"} for one in own]
    )
    save(path.with_suffix(".meta.json"), {"model": "small"})
    records = [*START, event("e", "d", 300, "finder", "small"), event("f", "e", 400, "finder", "small")]
    fork = save_lines(tmp_path / "chats/s2.jsonl", [one | {"sessionId": "s2"} for one in records])
    for calls in (
        read_whole(path, "qwen-code"),
        calls_in(tmp_path, *records)[1:],
        read_whole(fork, "qwen-code")[1:],
    ):
        assert [(c.id, c.session, c.subagent, c.model) for c in calls] == [
            (id, "s1", "finder", "small") for id in "qt"
        ]
        assert [gist(call) for call in calls] == [
            ["Count.", "Counting. c2"],
            ["Count.", "Counting. c2", "three", "Three."],
        ]


def test_damage_loses_only_what_is_damaged_and_is_named(tmp_path):
    later = [event("e", "d", 200), '{"uuid": "f', event("g", "f", 300), reply("h", "g", "Done.", 0)]
    later += [record("i", "h", "novelty"), reply("j", "i", "Free.", 0)]
    calls, problems = read(save_lines(tmp_path / "s1.jsonl", [*START, *later]), "qwen-code")
    assert [call.usage.input_tokens for call in calls] == [100, 200, 300] and gist(calls[-1]) == [
        *SHOWN,
        "Done.",
    ]
    assert problems == [
        "text that is not JSON, or is cut off",
        "a record of an unknown kind",
        "a reply without usage",
    ]


def test_an_odd_value_loses_no_other_call(tmp_path):
    save_lines(tmp_path / "subagents/s1/agent-finder.jsonl", START)
    records, last = [*START, event("e", "d", 300, "finder")], [reply("f", "e", "Done.", 777)]
    check_odd_values_stay_contained(READER, records, last, partial(save_lines, tmp_path / "chats/s1.jsonl"))
