"""The reader of Claude Code's logs."""

import pytest

from proxy.history.message import Role
from proxy.replay.finding import reader_of
from proxy.replay.logs import READERS
from proxy.replay.logs.claude_code import READER
from proxy.replay.logs.files import first_records
from proxy.replay.logs.reader import Flaw, Wanted
from proxy.wire.reply import Usage
from tests.support.agent_logs import ClaudeLog, tool_use


@pytest.fixture
def log():
    log = ClaudeLog("s1")
    log.user("Fix it.")
    return log


@pytest.fixture
def read(log, tmp_path):
    return lambda wanted=Wanted(): list(READER.read(log.save(tmp_path / "s1.jsonl"), wanted))  # noqa: B008


def gist(call):
    return [m.text or " ".join(r.text for r in m.results) for m in call.history.messages()]


def test_a_replys_lines_are_one_call_with_the_largest_output(log, read):
    lifetimes = {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 400}
    usage = {"cache_read_input_tokens": 900, "cache_creation_input_tokens": 500, "cache_creation": lifetimes}
    log.reply("a", {"type": "thinking", "thinking": ""}, "Looking.", tool_use("t1"), speed="fast", **usage)
    (call,) = read()
    assert call.usage == Usage(3, 900, 500, 400, output_tokens=50)
    assert (call.session, call.project, call.service_tier) == ("s1", "/work/shop", "fast")
    reply = call.history.message
    assert reply.reasoning and reply.text == "Looking." and [one.id for one in reply.calls] == ["t1"]
    assert not call.output_is_short


def test_an_output_that_was_never_counted_is_marked(log, read):
    log.reply("a", "A long answer. " * 100, stop_reason=None, output_tokens=2)
    assert read()[0].output_is_short


def test_results_of_calls_side_by_side_are_all_in_the_history(log, read):
    first = log.reply("a", "Both.", tool_use("t1"))
    log.result("t1", "one")
    second = log.reply("a", tool_use("t2"))
    log.records[-1]["parentUuid"] = first
    log.result("t2", "two", parentUuid=second)
    log.reply("b", "Done.")
    assert [gist(call) for call in read()] == [
        ["Fix it.", "Both."],
        ["Fix it.", "Both.", "one", "two", "Done."],
    ]


def test_a_rewound_call_was_paid_for_but_is_no_history(log, read):
    kept = log.reply("a", "First.")
    log.user("Wrong turn.")
    log.reply("b", "Abandoned.")
    log.user("Right turn.", parentUuid=kept)
    log.reply("c", "Last.")
    calls = read()
    assert len(calls) == 3 and gist(calls[2]) == ["Fix it.", "First.", "Right turn.", "Last."]


def test_its_own_compaction_starts_a_new_history_and_kept_replies_are_not_paid_again(log, read):
    log.reply("a", "First.")
    log.line("system", subtype="compact_boundary", parentUuid=None)
    log.user("The summary.", isCompactSummary=True)
    log.reply("z", "Made up by the client.", model="<synthetic>")
    log.reply("a", "First.", input_tokens=0, output_tokens=0)
    log.user("Go on.")
    log.reply("b", "Second.")
    first, second = read()
    assert first.usage.output_tokens == 50 and gist(second)[0] == "The summary."


def test_an_advisor_and_a_compactions_call_are_booked_apart(log, read):
    own = {"type": "message", "input_tokens": 3, "output_tokens": 50}
    advice = {"type": "advisor_message", "model": "claude-opus-4-6", "input_tokens": 700, "output_tokens": 9}
    log.reply("a", "Asking.", "Answered.", iterations=[own, advice])
    log.line("attachment", attachment={"type": "model_call", "sent": {"model": "claude-haiku-4-5"}})
    log.line("attachment", attachment={"type": "model_call", "came": {"usage": {"input_tokens": 40}}})
    assert sorted((call.model, call.usage.input_tokens, call.aside) for call in read()) == [
        ("claude-haiku-4-5", 40, True),
        ("claude-opus-4-6", 700, True),
        ("claude-sonnet-4-6", 3, False),
    ]


def test_notes_are_in_the_history_as_they_were_sent(log, read):
    rendered = [{"content": "<system-reminder>\nA hook ran.\n</system-reminder>"}]
    log.line("attachment", attachment={"type": "hook"}, rendered=rendered, renderedRole="system")
    log.line("progress", data={"message": {"message": {"usage": {"input_tokens": 5}}}})
    log.user([{"type": "image", "source": {"data": "A" * 999}}])
    log.reply("a", "Seen.")
    (call,) = read()
    assert gist(call) == ["Fix it.", "A hook ran.", "[image]", "Seen."]
    assert call.history.messages()[1].role is Role.SYSTEM


def test_a_missing_parent_does_not_lose_the_history(log, read):
    log.reply("a", "First.")
    log.user("More.", parentUuid="on-a-damaged-line")
    log.reply("b", "Second.")
    assert gist(read()[1]) == ["Fix it.", "First.", "More.", "Second."]


def test_what_is_not_understood_is_said(log, read):
    log.reply("a", "First.")
    del log.records[-1]["message"]["usage"]
    log.line("reply-v2", message={"usage": {"input_tokens": 5}})
    log.line("a-kind-of-bookkeeping")
    log.reply("b", "Second.", input_tokens="3")
    assert set(read()) == {
        Flaw("a reply without usage", "line 2"),
        Flaw("usage in a line of an unknown kind", "line 3"),
        Flaw("a reply without usage", "line 5"),
    }


def test_no_history_is_built_unless_it_is_wanted(log, read):
    log.reply("a", "First.")
    assert [call.history for call in read(Wanted(histories_of=()))] == [None]


def test_a_sub_agents_file_is_recognised_and_belongs_to_its_session(tmp_path):
    log = ClaudeLog("s1")
    log.agent = "a7"
    log.user("Look around.")
    log.reply("a", "Found it.")
    path = log.save(tmp_path / "any name")
    (call,) = reader_of(path, first_records(path), READERS).read(path, Wanted())
    assert (call.session, call.subagent, gist(call)) == ("s1", "a7", ["Look around.", "Found it."])


def test_where_the_logs_are(tmp_path):
    assert READER.folders(tmp_path, {}) == [
        tmp_path / ".claude/projects",
        tmp_path / ".config/claude/projects",
    ]
    moved = READER.folders(tmp_path, {"CLAUDE_CONFIG_DIR": f"{tmp_path}/a, {tmp_path}/b"})
    assert moved == [tmp_path / "a/projects", tmp_path / "b/projects"]
