"""The reader of Cline's logs: the CLI's sessions, and the extension's tasks."""

import json
from functools import partial

import pytest

from proxy.replay.finding import FoundLogs
from proxy.replay.logs.cline import READER
from proxy.replay.logs.reader import Wanted
from proxy.wire.reply import Usage
from tests.support.log_reading import check_odd_values_stay_contained, gist, iso, ms, read, read_whole, save


def user(text):
    return {"role": "user", "content": [{"type": "text", "text": text}]}


def reply(second, text, *calls, tokens=None):
    uses = [{"type": "tool_use", "id": call, "name": "run_commands", "input": {}} for call in calls]
    metrics = {
        "inputTokens": tokens or 1000 + second,
        "cacheReadTokens": 600,
        "cacheWriteTokens": 30,
        "outputTokens": 9,
    }
    about = {"id": f"msg_{second}", "ts": ms(second), "modelInfo": {"id": "gpt-4.1"}, "metrics": metrics}
    return {"role": "assistant", "content": [{"type": "text", "text": text}, *uses]} | about


def result(call, content, name="run_commands"):
    return {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": call, "name": name, "content": content}],
    }


START = [
    user('<user_input mode="act">Fix it.</user_input>'),
    reply(1, "Looking.", "c1"),
    result("c1", "listed"),
]
SHOWN = ["Fix it.", "Looking. c1", "listed"]


def session(folder, messages, name="s1", agent="", **metadata):
    save(folder / name / f"{name}.json", {"session_id": name, "cwd": "/work/shop", "metadata": metadata}, 2)
    header = {"version": 1, "updated_at": iso(9), "agent": "subagent" if agent else "lead", "sessionId": name}
    return save(folder / name / f"{agent or name}.messages.json", header | {"messages": messages}, 2)


def test_a_sessions_input_holds_what_was_cached(tmp_path):
    first, second = read_whole(session(tmp_path, [*START, reply(2, "Done.")]), "cline")
    assert first.usage == Usage(371, 600, 30, output_tokens=9)
    assert (first.model, first.session, first.project, first.subagent) == ("gpt-4.1", "s1", "/work/shop", "")
    assert gist(second) == [*SHOWN, "Done."]


def test_sub_agents_forks_and_imports(tmp_path):
    (own,), (copy,) = (read_whole(session(tmp_path, START, name), "cline") for name in ("s1", "s2"))
    (helper,) = read_whole(session(tmp_path, [user("Count."), reply(5, "Three.")], agent="agent_7"), "cline")
    assert own.id == copy.id != helper.id and (helper.session, helper.subagent) == ("s1", "agent_7")
    imported = session(tmp_path, [*START, reply(9, "Done.")], "s3", importedFrom={"importedAt": iso(5)})
    assert [gist(call) for call in read_whole(imported, "cline")] == [[*SHOWN, "Done."]]


@pytest.mark.parametrize(("tool", "sent_chars"), [("run_commands", 8000), ("read_files", 20_000)])
def test_long_output_is_as_short_as_it_was_sent(tmp_path, tool, sent_chars):
    long = result("c1", [{"query": "x", "result": "y" * 20_000}], tool)
    calls = read_whole(session(tmp_path, [*START[:2], long, reply(2, "Done.")]), "cline")
    assert len(json.loads(gist(calls[1])[2])[0]["result"]) == pytest.approx(sent_chars, abs=2)


def test_the_last_compaction_is_logged_and_an_earlier_one_shows_in_the_sizes(tmp_path):
    messages = [user("Fix it.")]
    for second, tokens in enumerate([1000, 2000, 3000, 4000, 5000, 3200, 4200, 1500], 1):
        messages += [reply(second, "", f"c{second}", tokens=tokens), result(f"c{second}", "out")]
    path = session(tmp_path, messages)
    save(path.with_name("s1.compaction.json"), {"source_message_count": 15, "messages": [user("So far.")]})
    calls = read_whole(path, "cline")
    assert [gist(call)[1::2] for call in calls[4:7]] == [
        ["c1", "c2", "c3", "c4", "c5"],
        ["c4", "c5", "c6"],
        ["c4", "c5", "c6", "c7"],
    ]
    assert gist(calls[7]) == ["So far.", "c8"]


def test_a_reply_without_usage_and_a_half_written_session_are_named(tmp_path):
    path = session(tmp_path, [*START, reply(2, "Free.") | {"metrics": {}}, reply(3, "Done.")])
    calls, problems = read(path, "cline")
    assert len(calls) == 2 and problems == ["a reply without usage or time"]
    path.write_text(path.read_text()[:-60])
    assert read(path, "cline") == ([], ["text that is not JSON, or is cut off"])


def request(second, last, say="api_req_started", provider="anthropic", **fields):
    counts = {"tokensIn": 1000, "tokensOut": 9, "cacheReads": 600, "cacheWrites": 30}
    counts["request"] = "<environment_details>\n# Current Working Directory (/work/shop (old)) Files\n"
    event = {
        "ts": ms(second),
        "type": "say",
        "say": say,
        "text": json.dumps(counts),
        "conversationHistoryIndex": last,
    }
    return event | {"modelInfo": {"providerId": provider, "modelId": "claude-sonnet-4-5"}} | fields


TALK = [one for n in range(4) for one in (user(f"u{n}"), {"role": "assistant", "content": f"a{n}"})]


def task(folder, events, messages=TALK):
    save(folder / "17/api_conversation_history.json", messages)
    return save(folder / "17/ui_messages.json", events)


@pytest.mark.parametrize(("provider", "uncached"), [("anthropic", 1000), ("openai", 370)])
def test_a_tasks_input_holds_what_was_cached_for_some_providers(tmp_path, provider, uncached):
    path = task(tmp_path, [request(1, -1, provider=provider), request(2, 1, provider=provider)])
    for named in (path, path.with_name("api_conversation_history.json")):
        first, second = read_whole(named, "cline")
        assert first.usage == Usage(uncached, 600, 30, output_tokens=9) and first.id != second.id
        assert (first.model, first.session, first.project) == ("claude-sonnet-4-5", "17", "/work/shop (old)")
        assert gist(second) == ["u0", "a0", "u1", "a1"]


def test_an_old_task_has_its_models_in_another_file_and_no_places(tmp_path):
    started = request(1, None, modelInfo=None, text='{"request": "x"}')
    path = task(tmp_path, [started, request(2, None, "api_req_finished"), request(5, None, modelInfo=None)])
    changes = [{"ts": ms(2), "model_id": "first"}, {"ts": ms(4), "model_id": "second"}]
    save(path.with_name("task_metadata.json"), {"model_usage": changes})
    assert [(call.model, gist(call)[-1]) for call in read_whole(path, "cline")] == [
        ("first", "a0"),
        ("second", "a1"),
    ]


def test_a_task_whose_events_name_no_model_has_that_of_each_reply(tmp_path):
    named = [message | {"modelInfo": {"modelId": f"model-{at}"}} for at, message in enumerate(TALK)]
    path = task(tmp_path, [request(1, -1, modelInfo=None), request(2, 1, modelInfo=None)], named)
    calls = READER.read(path, Wanted(histories_of=()))
    assert [call.model for call in calls] == ["model-1", "model-3"]


def test_what_a_task_cut_or_rewrote_is_gone_from_later_calls_only(tmp_path):
    cut = request(4, 6, "text", conversationHistoryDeletedRange=[2, 3])
    path = task(tmp_path, [request(1, -1), request(2, 1), request(3, 3), request(4, 5), cut])
    save(path.with_name("context_history.json"), [[1, [0, [[0, [[ms(3), "text", ["cut here"], []]]]]]]])
    *_, before, after = read_whole(path, "cline")
    assert gist(before) == ["u0", "a0", "u1", "a1", "u2", "a2"]
    assert gist(after) == ["u0", "cut here", "u2", "a2", "u3", "a3"]


def test_a_task_that_ended_before_saving_its_last_reply_still_has_that_prompt(tmp_path):
    path = task(tmp_path, [request(1, -1), request(2, 1)], TALK[:3])
    assert gist(read_whole(path, "cline")[1]) == ["u0", "a0", "u1", ""]


def test_rewound_calls_and_sub_agents_are_there_as_totals(tmp_path):
    events = [
        request(1, -1),
        request(2, 1, "deleted_api_reqs"),
        request(3, 1, "subagent_usage"),
        request(4, 1),
    ]
    assert [call.aside for call in read_whole(task(tmp_path, events), "cline")] == [False, True, True, False]


def test_a_damaged_task_keeps_its_costs_and_its_other_messages(tmp_path):
    path = task(tmp_path, [request(1, -1), request(2, 1, text="{"), request(3, 3)])
    messages = path.with_name("api_conversation_history.json")
    save(messages, [*TALK[:3], {"role": "assistant"}, *TALK[4:]])
    calls, problems = read(path, "cline")
    assert gist(calls[1]) == ["u0", "a0", "u1", "u2", "a2"] and len(problems) == 2
    messages.unlink()
    calls, problems = read(path, "cline")
    assert len(calls) == 2 and "a task without its messages" in problems


def test_a_log_that_was_emptied_is_named(tmp_path):
    (path := task(tmp_path, [request(1, -1)])).write_text("")
    (found := FoundLogs()).look_at_named(path)
    assert list(found.omissions[path]) == ["an empty file"]


def test_the_cli_and_every_editor_are_looked_for(tmp_path):
    editors = (
        ".config/Code",
        "Library/Application Support/Cursor",
        "AppData/Roaming/VSCodium",
        ".vscode-server/data",
    )
    folders = [f"{editor}/User/globalStorage/saoudrizwan.claude-dev/tasks" for editor in editors] + [
        ".cline/data/tasks"
    ]
    logs = {task(tmp_path / folder, [request(1, -1)]) for folder in folders}
    logs.add(session(tmp_path / ".cline/data/sessions", START))
    found = FoundLogs()
    found.look_in_own_folders(READER, tmp_path, {})
    assert {file.path for file in found.files} == logs


def test_an_odd_value_loses_no_other_call(tmp_path):
    check_odd_values_stay_contained(
        READER, START, [reply(2, "Done.", tokens=650)], partial(session, tmp_path)
    )
    events = [request(1, -1), request(2, 3, conversationHistoryDeletedRange=[2, 3])]
    check_odd_values_stay_contained(
        READER, events, [request(3, 5, provider="openai")], partial(task, tmp_path)
    )
