"""The reader of pi's logs."""

from functools import partial

from proxy.replay.logs.pi import READER
from proxy.wire.reply import Usage
from tests.support.log_reading import (
    check_odd_values_stay_contained,
    gist,
    iso,
    ms,
    read,
    read_whole,
    save_lines,
)

HEADER = {"type": "session", "version": 3, "id": "s1", "timestamp": iso(0), "cwd": "/work/shop"}


def entry(id, parent, kind="message", **fields):
    return {"type": kind, "id": id, "parentId": parent, "timestamp": iso(99), **fields}


def user(id, parent, text):
    return entry(id, parent, message={"role": "user", "content": text})


def reply(id, parent, text, *calls, tokens=100, stop="stop", model="claude-sonnet-4-5"):
    content = [{"type": "text", "text": text}]
    content += [{"type": "toolCall", "id": call, "name": "bash", "arguments": {}} for call in calls]
    usage = (
        {"input": 3, "cacheRead": tokens, "cacheWrite": 20, "cacheWrite1h": 5, "output": 9} if tokens else {}
    )
    message = {"role": "assistant", "content": content, "model": model, "usage": usage, "stopReason": stop}
    return entry(id, parent, message=message | {"timestamp": ms(ord(id))})


def result(id, parent, call, text):
    content = [{"type": "text", "text": text}, {"type": "image", "data": "AAAA"}]
    return entry(id, parent, message={"role": "toolResult", "toolCallId": call, "content": content})


START = [user("a", None, "Fix it."), reply("b", "a", "Looking.", "c1"), result("c", "b", "c1", "listed")]
SHOWN = ["Fix it.", "Looking. c1", "listed\n[image]"]


def calls_in(tmp_path, *entries, header=HEADER):
    return read_whole(save_lines(tmp_path / "log.jsonl", [header, *entries]), "pi")


def test_each_reply_is_a_call_with_its_own_model_time_and_history(tmp_path):
    first, second = calls_in(tmp_path, *START, reply("d", "c", "Done.", model="gpt-5.4"))
    assert first.usage == Usage(3, 100, 20, 5, output_tokens=9)
    assert (first.session, first.project, first.at_seconds) == ("s1", "/work/shop", ms(ord("b")) / 1000)
    assert (first.model, second.model) == ("claude-sonnet-4-5", "gpt-5.4")
    assert gist(second) == [*SHOWN, "Done."] and second.history.before.before is first.history


def test_a_branch_that_was_left_is_paid_for_and_is_no_history(tmp_path):
    left = entry("e", "a", "branch_summary", summary="It led nowhere.")
    *earlier, last = calls_in(tmp_path, *START, reply("d", "c", "Hm."), left, reply("f", "e", "Anew."))
    assert len(earlier) == 2 and gist(last)[::2] == ["Fix it.", "Anew."] and "nowhere" in gist(last)[1]


def test_a_compaction_keeps_its_summary_and_the_newest_entries(tmp_path):
    compaction = entry("d", "c", "compaction", summary="So far.", firstKeptEntryId="b", usage={"input": 700})
    _, summary, last = calls_in(tmp_path, *START, compaction, reply("e", "d", "Done."))
    assert (summary.aside, summary.usage.input_tokens, summary.model) == (True, 700, "claude-sonnet-4-5")
    assert "So far." in gist(last)[0] and gist(last)[1:] == [*SHOWN[1:], "Done."]


def test_the_first_format_has_no_ids_and_its_calls_keep_theirs_when_it_is_upgraded_or_forked(tmp_path):
    compaction = entry("d", "c", "compaction", summary="So far.")
    entries = [*START, compaction | {"firstKeptEntryIndex": 2}, reply("e", "d", "Done.")]
    old = calls_in(
        tmp_path, *({k: v for k, v in one.items() if k not in ("id", "parentId")} for one in entries)
    )
    fork = calls_in(tmp_path, *entries, header=HEADER | {"id": "s2", "parentSession": "log.jsonl"})
    assert gist(old[1])[1:] == [*SHOWN[1:], "Done."]
    assert [call.id for call in old] == [call.id for call in fork] and old[0].id != old[1].id


def test_what_was_never_sent_is_left_out(tmp_path):
    run = {"role": "bashExecution", "command": "ls", "output": "a"}
    _, aborted, last = calls_in(
        tmp_path,
        *START,
        entry("d", "c", "custom", data={}),
        entry("e", "d", message=run | {"excludeFromContext": True}),
        reply("f", "e", "", tokens=0, stop="error"),
        reply("g", "f", "Half", stop="aborted"),
        entry("h", "g", message=run),
        entry("i", "h", "context_edit", targetId="c", replacement={"content": "cleared"}),
        reply("j", "i", "Done."),
    )
    assert aborted.output_is_short
    assert gist(last) == [*SHOWN[:2], "cleared", "Ran `ls`\n```\na\n```", "Done."]


def test_damage_loses_only_what_is_damaged_and_is_named(tmp_path):
    later = [reply("e", "d", "Done."), entry("f", "e", "novelty"), reply("g", "f", "Free.", tokens=0)]
    calls, problems = read(
        save_lines(tmp_path / "x_s1.jsonl", ['{"type": "sess', *START, '{"id": "d', *later]), "pi"
    )
    assert gist(calls[-1]) == [*SHOWN, "Done."] and calls[-1].session == "s1"
    assert problems == [
        "text that is not JSON, or is cut off",
        "text that is not JSON, or is cut off",
        "an entry of an unknown kind",
        "a reply without usage",
    ]


def test_an_odd_value_loses_no_other_call(tmp_path):
    edit = entry("e", "d", "context_edit", targetId="c", replacement={"content": "cleared"})
    records = [HEADER, *START, entry("d", "c", "compaction", summary="So far.", firstKeptEntryId="b"), edit]
    last = [reply("f", "e", "Done.", tokens=777)]
    check_odd_values_stay_contained(READER, records, last, partial(save_lines, tmp_path / "log.jsonl"))
