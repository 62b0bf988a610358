"""The reader of opencode's logs, in each of its stores."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

from proxy.replay.finding import FoundLogs
from proxy.replay.logs.opencode import READER
from proxy.replay.logs.reader import Wanted
from proxy.wire.reply import Usage
from tests.support.log_reading import check_odd_values_stay_contained, gist, ms, read, read_whole, save

TABLES = """
PRAGMA journal_mode = WAL;
CREATE TABLE session (id TEXT, parent_id TEXT, directory TEXT, time_created INTEGER);
CREATE TABLE session_v2 (id TEXT, parent_id TEXT, directory TEXT, time_created INTEGER);
CREATE TABLE message (id TEXT, session_id TEXT, time_created INTEGER, data TEXT);
CREATE TABLE part (id TEXT, message_id TEXT, data TEXT);
CREATE TABLE session_message (id TEXT, session_id TEXT, type TEXT, seq INT, time_created INT, data TEXT);
CREATE TABLE credential (value TEXT);
"""


def tokens(size=100, **fields):
    return {"input": size, "output": 20, "reasoning": 0, "cache": {"read": 600, "write": 30}} | fields


def text(words):
    return {"type": "text", "text": words}


def tool(call, output, **times):
    state = {"status": "completed", "input": {}, "output": output, "time": times}
    return {"type": "tool", "tool": "bash", "callID": call, "state": state}


def user(second, *parts):
    return {"id": f"msg_{second:02}", "role": "user", "time": {"created": ms(second)}}, list(parts)


def reply(second, *parts, used=None, **fields):
    used = tokens(100 + second) if used is None else used
    info = user(second)[0] | {"role": "assistant", "modelID": "gpt-5.2", "tokens": used, "finish": "stop"}
    return info | fields, [*parts, {"type": "step-finish", "tokens": used}]


START = [user(1, text("Fix it.")), reply(2, text("Looking."), tool("c1", "listed"))]
SHOWN = ["Fix it.", "Looking. c1", "listed"]


def add(database, messages, session="ses_1", parent=None):
    database.execute("INSERT INTO session VALUES (?, ?, '/work/shop', ?)", (session, parent, ms(0)))
    for info, parts in messages:
        id = info["id"] + session.removeprefix("ses_1")
        database.execute(
            "INSERT INTO message VALUES (?, ?, ?, ?)",
            (id, session, info["time"]["created"], json.dumps(info)),
        )
        database.executemany(
            "INSERT INTO part VALUES (?, ?, ?)", [(n, id, json.dumps(p)) for n, p in enumerate(parts)]
        )


def connected(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript(TABLES)
    return closing(database)


def in_database(folder, messages):
    with connected(folder / "opencode.db") as database:
        add(database, messages)
    return folder / "opencode.db"


def in_files(folder, messages, first_layout=False):
    folder /= "project/shop/storage/session" if first_layout else "storage"
    for info, parts in messages:
        save(folder / f"message/ses_1/{info['id']}.json", info, 2)
        for number, part in enumerate(parts):
            save(folder / "part" / ("ses_1" * first_layout) / f"{info['id']}/prt_{number}.json", part, 2)
    about = {"id": "ses_1", "directory": "/work/shop"}
    return save(folder / ("info" if first_layout else "session/abc") / "ses_1.json", about, 2)


def in_first_files(folder, messages):
    return in_files(folder, messages, True)


def in_export(folder, messages):
    listed = [{"info": info, "parts": parts} for info, parts in messages]
    return save(
        folder / "any.json", {"info": {"id": "ses_1", "directory": "/work/shop"}, "messages": listed}, 2
    )


STORES = (in_database, in_files, in_first_files, in_export)


def calls_in(tmp_path, *messages):
    return read_whole(in_database(tmp_path, messages), "opencode")


def test_every_store_gives_the_same_calls_under_the_same_ids(tmp_path):
    ids = set()
    for store in STORES:
        first, second = read_whole(store(tmp_path, [*START, reply(3, text("Done."))]), "opencode")
        assert first.usage == Usage(102, 600, 30, output_tokens=20)
        assert (first.model, first.session, first.project) == ("gpt-5.2", "ses_1", "/work/shop")
        assert gist(second) == [*SHOWN, "Done."] and second.at_seconds == ms(3) / 1000
        ids |= {first.id, second.id}
    assert len(ids) == 2


def test_its_stores_are_found_and_nothing_else_in_its_folder(tmp_path):
    data = tmp_path / ".local/share/opencode"
    logs = {store(data, START) for store in STORES[:3]}
    save(data / "storage/session_share/ses_1.json", {"secret": "x"})
    in_database(data / "worktree/project", START)
    found = FoundLogs()
    found.look_in_own_folders(READER, tmp_path, {})
    assert {file.path for file in found.files} == logs and not found.omissions


@pytest.mark.parametrize(
    ("fields", "provider", "output"),
    [({"total": 757}, "openai", 27), ({"total": 750}, "google", 20), ({}, "openai", 20), ({}, "google", 27)],
)
def test_reasoning_is_counted_once(tmp_path, fields, provider, output):
    (call,) = calls_in(tmp_path, START[0], reply(2, used=tokens(reasoning=7, **fields), providerID=provider))
    assert call.usage.output_tokens == output


def test_each_step_of_an_early_message_is_a_call(tmp_path):
    info, last = reply(2, text("Done."), used=tokens(500))
    first, second = calls_in(tmp_path, START[0], (info, START[1][1] + last))
    assert (first.usage.uncached_tokens, second.usage.uncached_tokens) == (102, 500)
    assert gist(second) == [*SHOWN, "Done."]


def test_a_fork_repeats_ids_and_sub_agents_belong_to_the_users_session(tmp_path):
    with connected(tmp_path / "opencode.db") as database:
        add(database, START)
        add(database, START, "ses_2")
        add(database, [reply(5)], "ses_3", "ses_1")
        add(database, [reply(6)], "ses_4", "ses_3")
    own, copy, *helpers = read_whole(tmp_path / "opencode.db", "opencode")
    assert own.id == copy.id
    assert [(call.session, call.subagent) for call in helpers] == [("ses_1", "ses_3"), ("ses_1", "ses_4")]
    recent = READER.read(tmp_path / "opencode.db", Wanted(ms(6) / 1000))
    assert [call.subagent for call in recent] == ["ses_4"]


def test_a_compaction_is_paid_for_and_puts_the_kept_turns_after_its_summary(tmp_path):
    asked = user(3, {"type": "compaction", "tail_start_id": "msg_02"})
    _, summary, last = calls_in(
        tmp_path, *START, asked, reply(4, text("So far."), summary=True), reply(5, text("Done."))
    )
    assert summary.aside and gist(last) == ["What did we do so far?", "So far.", *SHOWN[1:], "Done."]


def test_output_is_cleared_from_the_time_of_the_pruning_and_failed_replies_are_no_history(tmp_path):
    pruned = reply(2, tool("c1", "listed", compacted=ms(4)))
    failed = reply(5, text("Half"), used={}, error={"name": "APIError"})
    _, before, after = calls_in(
        tmp_path, START[0], pruned, reply(3, text("Hm.")), failed, reply(6, text("Done."))
    )
    assert gist(before)[2] == "listed" and gist(after)[2:] == [
        "[Old tool result content cleared]",
        "Hm.",
        "Done.",
    ]


def test_version_2_is_read_and_an_upgraded_session_counts_once(tmp_path):
    def answer(second, *content):
        return {"model": {"id": "gpt-5.2"}, "tokens": tokens(100 + second), "content": list(content)}

    state = {"status": "completed", "input": {}, "content": [text("listed")]}
    newer = [
        ("user", {"text": "Fix it."}),
        (
            "assistant",
            answer(2, text("Looking."), {"type": "tool", "id": "c1", "name": "bash", "state": state}),
        ),
        ("model-switched", {}),
        ("assistant", answer(3, text("Hm."))),
        ("compaction", {"summary": "So far.", "recent": ""}),
        ("assistant", answer(4, text("Done."))),
    ]
    with connected(tmp_path / "opencode.db") as database:
        add(database, START)
        database.execute("INSERT INTO session_v2 SELECT * FROM session")
        for seq, (kind, data) in enumerate(newer):
            row = f"new_{9 - seq}", kind, seq, ms(seq), json.dumps(data | {"time": {"created": ms(seq)}})
            database.execute("INSERT INTO session_message VALUES (?, 'ses_1', ?, ?, ?, ?)", row)
    _, second, last = read_whole(tmp_path / "opencode.db", "opencode")
    assert gist(second) == [*SHOWN, "Hm."] and "So far." in gist(last)[0] and len(gist(last)) == 2


def test_a_database_at_rest_is_left_exactly_as_it_was(tmp_path):
    path = in_database(tmp_path / "what? #1", START)
    before = path.read_bytes(), path.stat().st_mtime_ns
    assert len(read_whole(path, "opencode")) == 1
    assert list(path.parent.iterdir()) == [path] and (path.read_bytes(), path.stat().st_mtime_ns) == before


def test_a_database_in_use_is_read_to_its_last_commit_and_its_credentials_are_not(tmp_path, monkeypatch):
    path, touched, connect = tmp_path / "opencode.db", set(), sqlite3.connect

    def watched(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_authorizer(lambda action, table, *_: touched.add((action, table)) or sqlite3.SQLITE_OK)
        return connection

    with connected(path) as database:
        add(database, START)
        database.execute("BEGIN IMMEDIATE")
        add(database, [reply(5)], "ses_2")
        os.utime(path, (0, 0))
        monkeypatch.setattr(sqlite3, "connect", watched)
        assert len(read_whole(path, "opencode")) == 1 and READER.changed_seconds(path) > 0
        database.execute("COMMIT")
    tables = {table for action, table in touched if action == sqlite3.SQLITE_READ}
    assert tables == {"sqlite_master", "session", "session_v2", "message", "part", "session_message"}


def test_damage_loses_only_what_is_damaged_and_is_named(tmp_path):
    messages = [*START, reply(3, text("Hm.")), reply(4, text("Done.")), reply(5, used={})]
    with connected(tmp_path / "opencode.db") as database:
        add(database, messages)
        database.execute("UPDATE message SET data = CAST(x'7bff' AS TEXT) WHERE id = 'msg_03'")
    filed = in_files(tmp_path, messages)
    (tmp_path / "storage/message/ses_1/msg_03.json").write_text('{"id": ')
    for path in (tmp_path / "opencode.db", filed):
        calls, problems = read(path, "opencode")
        assert gist(calls[-1]) == [*SHOWN, "Done."] and problems == [
            "a damaged message",
            "a reply without usage",
        ]
    with connected(tmp_path / "opencode-beta.db") as database:
        add(database, START)
        database.execute("UPDATE part SET data = '{' WHERE data LIKE '%Fix it%'")
    calls, problems = read(tmp_path / "opencode-beta.db", "opencode")
    assert gist(calls[0]) == ["Looking. c1"] and problems == ["a damaged message"]
    (tmp_path / "opencode.db").write_bytes(b"SQLite format 3\0" + b"x" * 5000)
    assert read(tmp_path / "opencode.db", "opencode") == (
        [],
        ["a database that is damaged, locked or of an unknown version"],
    )


def test_an_odd_value_loses_no_other_call(tmp_path):
    def listed(*messages):
        return [{"info": info, "parts": parts} for info, parts in messages]

    def export(messages):
        return save(tmp_path / "any.json", {"info": {"id": "ses_1"}, "messages": messages})

    compaction = user(3, {"type": "compaction", "tail_start_id": "msg_02"}), reply(4, summary=True)
    check_odd_values_stay_contained(READER, listed(*START, *compaction), listed(reply(9)), export)
