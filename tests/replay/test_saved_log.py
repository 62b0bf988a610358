"""Replay's inputs, as people and programs save them."""

import gzip
import json
import math
from dataclasses import replace
from itertools import pairwise

import pytest

from proxy.cli.replay import command
from proxy.errors import UserError
from proxy.history.message import Role
from proxy.replay.finding import find_logs
from proxy.replay.logs.saved import calls_of
from proxy.replay.survey import survey
from proxy.simulator import APIS, coding_run, request_body
from proxy.store import Scope

RUN = coding_run(6, seed=2, file_functions=2)
RUN.messages[1] = replace(RUN.messages[1], parts=("Répare 文件.py",))
BODY = request_body("chat", RUN.messages, RUN.tools)
ITEMS = BODY["messages"]


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def gist(messages):
    calls = [(call.id, call.name, json.loads(call.arguments)) for m in messages for call in m.calls]
    results = [(result.call_id, result.text) for m in messages for result in m.results]
    return [(m.role, m.text) for m in messages if m.text], calls, results


def pauses_seconds(conversation):
    return [later.at_seconds - call.at_seconds for call, later in pairwise(calls_of(conversation))]


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def saved_and_read(content):
        path = tmp_path / "log.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        found = survey(find_logs([path], (), 0, tmp_path, {}), Scope(), math.inf, lambda *_: None)
        notes.extend(found.notes)
        return list(dict.fromkeys(call.saved for call in found.saved_calls))

    return saved_and_read


SAVED = {
    "list": json.dumps(ITEMS),
    "indented": json.dumps(BODY, indent=2),
    "jsonl": lines(ITEMS),
    "gzip under a plain name": gzip.compress(lines(ITEMS).encode()),
    "bom and crlf": lines(ITEMS).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lines(ITEMS).encode("utf-16"),
    "utf-16 without a mark, gzipped": gzip.compress(lines(ITEMS).encode("utf-16-le")),
    "blank lines": "\n \n" + lines(ITEMS).replace("\n", "\n\n"),
    "pasted from a page": f"// saved\n```json\n{json.dumps(ITEMS)}\n```\n",
    "two files joined": "\ufeff" + lines(ITEMS[:3]) + "\ufeff" + lines(ITEMS[3:]),
    "capitals": json.dumps({"Messages": [{k.title(): v for k, v in item.items()} for item in ITEMS]}),
    "roles in capitals": lines(item | {"role": item["role"].upper()} for item in ITEMS),
    "wrapped records": lines({"type": "entry", "message": item} for item in ITEMS),
    "every request": lines(BODY | {"messages": ITEMS[:end]} for end in (2, 4, len(ITEMS), 4)),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_conversation(read, notes, form):
    (log,) = read(SAVED[form])
    assert gist(log.messages) == gist(RUN.messages)
    assert len(log.replies) == 6 and not notes


@pytest.mark.parametrize("api", APIS)
def test_a_body_or_its_bare_items_in_any_format(read, api):
    body = request_body(api, RUN.messages, RUN.tools)
    (log,) = read(json.dumps(body))
    assert (log.api, log.model, log.tools) == (api, body["model"], list(RUN.tools))
    assert gist(log.messages) == gist(RUN.messages) and len(log.replies) == 6
    (bare,) = read(lines(body.get("input") or body["messages"]))
    assert bare.api == api and gist(bare.messages)[1:] == gist(RUN.messages)[1:]


@pytest.mark.parametrize(
    "naming",
    [
        {"model": "claude-opus-4-6"},
        {"modelInfo": {"modelId": "claude-opus-4-6", "providerId": "anthropic"}},
        {"modelInfo": {"id": "claude-opus-4-6"}},
        {"modelID": "claude-opus-4-6"},
        {"response_metadata": {"model_name": "claude-opus-4-6"}},
    ],
)
def test_the_model_may_be_named_on_the_replies(read, notes, naming):
    items = [item | naming if item["role"] == "assistant" else item for item in ITEMS]
    assert read(json.dumps(items))[0].model == "claude-opus-4-6" and not notes
    read(json.dumps([*items, ITEMS[1], {"role": "assistant", "content": "Done.", "model": "gpt-4o"}]))
    assert "also names gpt-4o" in notes[0]


def test_a_log_of_requests_may_hold_several_conversations(read):
    other = request_body("chat", coding_run(3, seed=9).messages)
    logs = read(lines([other, BODY | {"messages": ITEMS[:4]}, BODY]))
    assert [(log.name, len(log.replies)) for log in logs] == [("log.json#1", 3), ("log.json#2", 6)]


@pytest.mark.parametrize(
    "times",
    [
        ["2026-03-01T10:00:00Z", "2026-03-01T11:00:30+01:00", "2026-03-01 10:20:30"],
        [1772359200, "1772359230", 1772360430.0],
        [1772359200000, 1772359230000, 1772360430000],
    ],
)
def test_times_give_the_pauses(read, times):
    records = []
    for time in times:
        records += [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "!", "timestamp": time},
        ]
    assert pauses_seconds(read(lines(records))[0]) == [30, 1200]


def test_calls_without_a_time_are_five_seconds_apart_and_time_never_runs_back(read):
    first, second, _, fourth, *_ = (at for at, m in enumerate(RUN.messages) if m.role is Role.ASSISTANT)
    (log,) = read(json.dumps(BODY | {"seconds": {first: 100, second: 90, fourth: 165}}))
    assert pauses_seconds(log) == [0, 5, 60, 5, 5]


def test_what_is_left_out_is_said(read, notes):
    content = lines([*ITEMS, {"role": "exit", "content": "ok"}]).encode() + '{"content": "文'.encode()[:-1]
    (log,) = read(content)
    assert gist(log.messages) == gist(RUN.messages)
    assert (
        f"line {len(ITEMS) + 2}: a half-written or damaged line" in notes[0]
        and "with the role 'exit'" in notes[1]
    )


def test_an_ambiguous_time_is_not_guessed(read, notes):
    (log,) = read(lines(item | {"time": "01/02/2026 10:00"} for item in ITEMS))
    assert not log.seconds and "'01/02/2026 10:00'" in notes[0]


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        ("", "holds no messages"),
        ('{"a": 1}', "holds no messages"),
        (json.dumps(ITEMS[:2]), "no reply of a model"),
        (lines(ITEMS[:2]) + "{oops}\n" + lines(ITEMS[2:]), "line 3: text that is not JSON"),
        (json.dumps(ITEMS)[:-40], "line 1: text that is not JSON"),
        (gzip.compress(lines(ITEMS).encode(), mtime=0)[:-20], "damaged gzip"),
        (lines(ITEMS[:2]).replace("文件", "").encode("latin-1"), "line 2: text that is not UTF-8"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_names_its_fault(read, content, fragment):
    with pytest.raises(UserError, match=fragment):
        read(content)


def test_thresholds_as_people_type_them():
    def parse_thresholds(given):
        return command.make_context("replay", [f"--threshold={text}" for text in given]).params["thresholds"]

    parsed = parse_thresholds(["auto, 40k,64,000", "80%,100k", "32000,128000,", "40K"])
    assert list(map(str, parsed)) == ["auto", "40000", "64000", "80%", "100000", "32000", "128000"]
    with pytest.raises(UserError, match="--threshold: 'lots'"):
        parse_thresholds(["lots"])
