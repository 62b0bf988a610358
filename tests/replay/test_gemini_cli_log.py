"""The reader of Gemini CLI's logs."""

import gzip
from functools import partial

import pytest

from proxy.replay.finding import find_logs
from proxy.replay.logs.gemini_cli import READER
from proxy.wire.reply import Usage
from tests.support.log_reading import (
    check_odd_values_stay_contained,
    gist,
    iso,
    read,
    read_whole,
    save,
    save_lines,
)

HEADER = {"sessionId": "s1", "projectHash": "ab" * 32, "startTime": iso(0), "kind": "main"}
TOKENS = {"input": 1000, "cached": 600, "output": 20, "thoughts": 7, "tool": 0, "total": 1027}


def user(id, content):
    return {"id": id, "timestamp": iso(1), "type": "user", "content": content}


def reply(id, text, **fields):
    return user(id, text) | {"type": "gemini", "model": "gemini-3.1-pro-preview", "tokens": TOKENS} | fields


def response(call, text):
    return {"functionResponse": {"id": call, "name": "shell", "response": {"output": text}}}


def called(call, *results):
    return {"id": call, "name": "shell", "args": {}, "result": list(results)}


LOOKING = reply("b", "Looking.", toolCalls=[called("c1", response("c1", "listed"))])
START = [
    user("a", [{"text": "Fix it."}]),
    reply("b", "Looking."),
    LOOKING,
    user("c", [response("c1", "listed")]),
]
SHOWN = ["Fix it.", "Looking. c1", "listed"]


@pytest.fixture
def chats(tmp_path):
    (tmp_path / "shop/chats").mkdir(parents=True)
    (tmp_path / "shop/.project_root").write_text("/work/shop")
    return tmp_path / "shop/chats"


def calls_in(chats, *records):
    return read_whole(save_lines(chats / "session-1.jsonl", [HEADER, *records]), "gemini-cli")


def test_a_reply_that_is_written_several_times_is_one_call(chats):
    late = [reply("d", "Done.", tokens=None), {"$set": {"lastUpdated": iso(3)}}, reply("d", "Done.")]
    first, second = calls_in(chats, *START, user("i", "An update.") | {"type": "info"}, *late)
    assert first.usage == Usage(400, 600, output_tokens=27, reasoning_tokens=7)
    assert (first.session, first.project, first.model) == ("s1", "/work/shop", "gemini-3.1-pro-preview")
    assert gist(first) == SHOWN[:2] and gist(second) == [*SHOWN, "Done."]
    assert second.history.before.before is first.history


@pytest.mark.parametrize("indent", [None, 2])
def test_the_old_form_has_results_only_on_calls_and_may_split_a_reply(chats, indent):
    both = response("c2", "two"), response("c3", "three")
    split = [
        reply("d", "More."),
        reply("e", "", tokens=None, toolCalls=[called("c2", *both), called("c3", *both)]),
    ]
    messages = [START[0], LOOKING, *split, reply("f", "Done.")]
    old = read_whole(save(chats / "session-1.json", HEADER | {"messages": messages}, indent), "gemini-cli")
    assert gist(old[-1]) == [*SHOWN, "More. c2 c3", "two", "three", "Done."]
    # When it is resumed, it is copied into a journal.
    assert [call.id for call in old] == [call.id for call in calls_in(chats, *messages)] == ["b", "d", "f"]


def test_an_empty_chat_in_the_old_form_is_no_damage(chats):
    assert read_whole(save(chats / "session-1.json", HEADER | {"messages": []}, 2), "gemini-cli") == []


def test_the_old_form_notes_no_compaction_so_it_is_found_by_the_sizes(chats):
    messages = []
    for n, tokens in enumerate([1000, 2000, 3000, 4000, 1100, 2100]):
        messages += [user(f"u{n}", f"u{n}"), reply(f"a{n}", f"a{n}", tokens={"input": tokens})]
    calls = read_whole(save(chats / "session-1.json", HEADER | {"messages": messages}), "gemini-cli")
    assert len(gist(calls[3])) == 8 and gist(calls[5])[1:] == ["a4", "u5", "a5"]


def test_a_rewound_call_was_paid_for(chats):
    calls = calls_in(chats, *START, reply("d", "Hm."), {"$rewindTo": "b"}, reply("e", "Anew."))
    assert [gist(call) for call in calls[1:]] == [[*SHOWN, "Hm."], ["Fix it.", "Anew."]]


@pytest.mark.parametrize("by_patch", [False, True])
def test_a_compaction_starts_a_new_history_and_repeats_no_call(chats, by_patch):
    made_up = [user("s", "So far."), reply("t", "Got it.", tokens=None, model=None)]
    patch = [*made_up, {"$patch": {"removeIds": ["a"], "orderIds": ["s", "t", "b", "c"]}}]
    compaction = patch if by_patch else [{"$set": {"messages": [*made_up, *START[2:]]}}]
    first, last = calls_in(chats, *START, *compaction, reply("d", "Done."))
    assert gist(first) == SHOWN[:2] and gist(last) == ["So far.", "Got it.", *SHOWN[1:], "Done."]


def test_masked_output_changes_only_later_calls(chats):
    masking = {"$patch": {"updates": [{"id": "c", "content": [response("c1", "masked")]}]}}
    calls = calls_in(chats, *START, reply("d", "Hm."), user("e", "On."), masking, reply("f", "Done."))
    assert [gist(call)[2] for call in calls[1:]] == ["listed", "masked"]


def test_a_sub_agent_belongs_to_the_session_whose_folder_it_is_in(chats):
    header = HEADER | {"sessionId": "helper", "kind": "subagent"}
    (call,) = read_whole(save_lines(chats / "s1/helper.jsonl", [header, *START]), "gemini-cli")
    assert (call.session, call.subagent, call.project) == ("s1", "helper", "/work/shop")


@pytest.mark.parametrize("named", [False, True])
def test_every_file_among_its_chats_is_found_or_named(tmp_path, named):
    chats, helper = tmp_path / ".gemini/tmp/shop/chats", HEADER | {"sessionId": "helper", "kind": "subagent"}
    old = save(chats / "s1/helper.json", helper | {"messages": START}, 2)
    logs = {old, save_lines(chats / "session-1.jsonl", [HEADER, *START]), chats / "session-2.json.gz"}
    (chats / "session-2.json.gz").write_bytes(gzip.compress(old.read_bytes()))
    (chats / "s1/cut.json").write_text(old.read_text()[:-100])
    (tmp_path / ".gemini/oauth_creds.json").write_text("not to be read")
    found = find_logs([tmp_path / ".gemini"] if named else [], (), 0, tmp_path, {})
    assert {file.path for file in found.files} == logs and not found.others
    assert list(found.omissions) == [chats / "s1/cut.json"]
    assert [(call.session, call.subagent) for call in read_whole(old, "gemini-cli")] == [("s1", "helper")]


def test_damage_loses_only_what_is_damaged_and_is_named(chats):
    records = [
        HEADER,
        *START[:3],
        '{"id": "c',
        {"$novelty": 1},
        reply("d", "Done."),
        reply("e", "Free.", tokens=None),
    ]
    calls, problems = read(save_lines(chats / "session-1.jsonl", records), "gemini-cli")
    assert gist(calls[-1]) == [*SHOWN, "Done."] and len(calls) == 2 and len(problems) == 3


def test_an_odd_value_loses_no_other_call(chats):
    patch = {"updates": [{"id": "b", "content": "Hm."}], "removeIds": ["a"], "orderIds": ["b"]}
    records = [HEADER, {"$set": {"messages": START}}, {"$patch": patch}, {"$rewindTo": "c"}]
    last = [reply("d", "Done.", tokens={"input": 777})]
    check_odd_values_stay_contained(READER, records, last, partial(save_lines, chats / "session-1.jsonl"))
