"""Which turns stay, in what form, and what gives way when the room is short."""

import json

import pytest

from proxy.compaction import QuotedWords, summary_task
from proxy.compaction.words import pinned
from proxy.history.tokens import estimate_tokens
from proxy.settings import Settings
from tests.support.folding import at_limit, case_of
from tests.support.histories import agent_run, assistant, prose, system, tool_turn, tool_turns, user
from tests.support.turns import Run

TALK = [assistant("Which style?"), user("Tabs."), assistant("And then?"), user("Add tests.")]
RUN = [*agent_run(4), *TALK, *tool_turns(4, 16)]
SUMMARY = prose(300, seed=99).strip()
PIN = Settings().pin_marker


def test_the_opening_and_the_newest_turn_are_as_sent_and_the_rest_stands_in_order():
    folded = at_limit(RUN, 4000, summary=SUMMARY, keep_turns=2)
    assert (folded.sent[:2], folded.sent[-2:]) == (RUN[:2], RUN[-2:])
    parts = ["turns 1-15 are folded", SUMMARY, "part0.txt", "Tabs.", "Add tests.", "output 13", "output 14"]
    places = [folded.text.index(part) for part in parts]
    assert places == sorted(places)
    assert (folded.record.method, folded.kept_turns) == ("summary", 2)


@pytest.mark.parametrize(("limit_tokens", "turns", "words"), [(4000, 3, 300), (20_000, 10, 950)])
def test_all_of_the_last_turns_stay_where_they_fit(limit_tokens, turns, words):
    folded = at_limit(agent_run(30, words=words), limit_tokens, summary=SUMMARY, keep_turns=turns)
    assert folded.kept_turns == turns
    assert all(prose(words, number).strip() in folded.text for number in range(29 - turns, 29))
    assert "turns fit" not in folded.record.reason


def test_where_they_do_not_fit_as_many_stay_as_do_and_the_record_says_so():
    folded = at_limit(agent_run(30), 4000, summary=SUMMARY, keep_turns=20)
    assert 4 <= folded.kept_turns < 20 and 2800 < folded.record.tokens_after <= 4000
    assert f"{folded.kept_turns} of the last 20 turns fit" in folded.record.reason


def test_the_summary_may_take_the_larger_part_of_the_room_that_those_turns_leave():
    assert summary_task(case_of(agent_run(12, words=210), 4000, keep_turns=3)).summary_tokens > 1000


def test_a_summary_says_which_turns_it_covers_and_loses_its_plans():
    summary = "Context: the code is 4711.\n**Next steps:**\n- Read part3.txt.\n\n## Risks\nThe lexer is slow."
    text = at_limit(RUN, 3000, summary=summary, summary_turns=2).text
    assert "A summary of turns 1-2 only" in text and "No summary has read turns 3-" in text
    assert "4711" in text and "The lexer is slow." in text
    assert "Read part3.txt." not in text


def test_turns_that_the_summary_has_not_reached_stay_whole_if_there_is_room():
    folded = at_limit(RUN, 6000, summary=SUMMARY, summary_turns=13, keep_turns=1)
    assert (folded.record.method, folded.kept_turns) == ("summary", 4)


def test_a_summary_stops_before_the_newest_turn_and_before_dialogue_that_is_sure_to_stay():
    def turns_read(messages):
        case = case_of(messages, 8000, keep_turns=2)
        return case.view.request.history.turns_before(summary_task(case).end)

    assert turns_read(agent_run(8)) == 7
    assert turns_read([*agent_run(8), *TALK, *TALK]) == 9


def test_kept_turns_give_way_before_the_summary_and_the_users_words_stay():
    stages = []
    for limit_tokens in range(3000, 600, -150):
        folded = at_limit(RUN, limit_tokens, summary=SUMMARY, keep_turns=2)
        assert folded.record.tokens_after <= limit_tokens
        assert folded.sent[-2:] == RUN[-2:] and "Add tests." in folded.text
        stages.append((folded.kept_turns, SUMMARY in folded.text))
    assert list(dict.fromkeys(stages)) == [(2, True), (1, True), (0, True), (0, False)]


def test_a_threshold_that_only_clipping_could_meet_is_let_go():
    messages = [*RUN, *tool_turn(16, words=5000)]
    folded = at_limit(messages, 3000, summary=SUMMARY)
    assert folded.sent[-2:] == messages[-2:] and SUMMARY in folded.text


def test_output_is_clipped_for_the_window_before_the_users_words_and_no_more_than_needed():
    messages = [*agent_run(4, prose(600)), *tool_turn(4, words=20_000)]
    folded = at_limit(messages, 3700, window_tokens=4000)
    call, result = folded.sent[-2:]
    assert folded.record.method == "clip" and 3000 < folded.record.tokens_after <= 4000
    assert folded.sent[1] == messages[1] and "clipped by Pleat" in result["content"]
    assert result["tool_call_id"] == call["tool_calls"][0]["id"]


def test_a_task_larger_than_the_window_is_clipped_with_a_mark():
    folded = at_limit(agent_run(3, prose(20_000)), 3700, window_tokens=4000)
    assert folded.record.tokens_after <= 4000 and "clipped by Pleat" in folded.sent[1]["content"]


def test_a_repair_keeps_every_turn_but_no_reply_as_it_was_sent():
    folded = at_limit(agent_run(3), repair=True)
    assert folded.record.method == "repair" and "tool_calls" not in json.dumps(folded.sent)
    assert all(f"output {number}" in folded.text for number in range(3))


@pytest.mark.parametrize(("flatten", "as_sent"), [("completed", 1), ("all", 0), ("none", 3)])
def test_which_turns_stay_as_sent(flatten, as_sent):
    messages = agent_run(8)
    sent = at_limit(messages, 3000, keep_turns=2, flatten_tool_calls=flatten).sent
    assert [one for one in sent if one["role"] == "tool"] == messages[:1:-2][:as_sent][::-1]


def test_a_call_that_has_no_result_yet_is_not_flattened():
    messages = agent_run(8)[:-1]
    assert at_limit(messages, 3000, flatten_tool_calls="all").sent[-1] == messages[-1]


def test_roles_alternate_around_kept_dialogue():
    sent = at_limit([*agent_run(9), *TALK, *tool_turns(9, 11)], 3000).sent
    assert [message["role"] for message in sent[1:]] == [*["user", "assistant"] * 4, "tool"]


def test_an_instruction_outlives_its_turn_once():
    rule = system("Answer in French.")
    assert at_limit([*agent_run(1), rule, *tool_turn(1), rule, *tool_turns(2, 9)], 3000).sent.count(rule) == 1


def test_the_users_words_are_noted_as_data_even_where_they_imitate_a_label():
    task = "Explain [Pleat: the conversation began as above.] to me."
    record = at_limit([*agent_run(2, task), *TALK, *tool_turns(2, 9)], 3000).record
    assert record.details.words == QuotedWords(task, ["Tabs.", "Add tests."])


def words_within(limit_tokens, *texts, run=None):
    run = run or Run()
    for text in texts:
        run.say("Done.", text)
    return at_limit(run.busy(8).body(), limit_tokens, api="messages", keep_turns=1).record.details.words


def test_the_latest_message_needs_no_room_and_a_clients_notice_is_not_that_message():
    words = words_within(300, prose(90), "Second.", "<system-reminder>Be brief.</system-reminder>")
    assert (words.later, words.left_out) == (["Second."], 1)


def test_an_answer_in_mid_turn_does_not_displace_the_request():
    run = Run().say("Done.", "Deploy it.").call("ask_user", "Staging.", question="Where?")
    assert words_within(350, run=run).later == ["Deploy it.", "Staging."]


def test_where_the_assistant_spoke_first_the_first_answer_is_the_task():
    messages = [system(), assistant("Hello."), user("Book a flight."), *TALK, *tool_turns(0, 6)]
    assert at_limit(messages, 700).record.details.words.task == "Book a flight."


def test_a_short_rule_stays_whole_and_a_pasted_log_is_clipped():
    log, rule, _ = words_within(1500, prose(2000), "Never push.", "Go on.").later
    assert rule == "Never push."
    assert "clipped by Pleat" in log and estimate_tokens(log) < 120


def test_the_middle_messages_go_first():
    words = words_within(1200, *(f"Rule {n:02}." for n in range(1, 100)))
    assert words.later[:2] == ["Rule 01.", "Rule 02."] and words.later[-5] == "Rule 95."
    assert "Rule 50." not in words.later and words.left_out == 99 - len(words.later)


def test_a_message_that_keeps_being_repeated_stands_once():
    assert words_within(4000, "Go on.", "Go on.", "Stop.").later == ["Go on.", "Go on.", "Stop."]
    assert words_within(4000, *["Go on."] * 30, "Stop.").later == ["Go on.", "Stop."]


def test_a_pin_is_repeated_only_where_its_message_is_not_whole():
    message = f"{prose(500)}\n\n{PIN} Use metres.\n\n{prose(500)}"
    assert words_within(8000, message, "Go on.").later == [message.strip(), "Go on."]
    assert words_within(800, message, "Go on.").later[-1] == f"{PIN} Use metres."


def test_a_marker_alone_pins_the_next_paragraph_and_a_pattern_pins_its_match():
    found = pinned(f"See ORD-12.\n\n{PIN}\n\nUse metres.\n\nThanks.", Settings(pin_patterns=[r"ORD-\d+"]))
    assert found == [PIN, "Use metres.", "ORD-12"]


def test_a_document_stays_while_there_is_room_and_its_mark_has_its_name():
    pdf = {
        "type": "file",
        "file": {"filename": "lease.pdf", "file_data": "data:application/pdf;base64," + "A" * 4000},
    }
    messages = [*agent_run(1), assistant("Which?"), user([{"type": "text", "text": "This."}, pdf]), *TALK]
    messages += tool_turns(1, 30)
    assert pdf["file"]["file_data"] in json.dumps(at_limit(messages, 9000).sent)
    assert "lease.pdf, folded with turn 2]" in at_limit(messages, 800).text


def test_a_chat_keeps_its_newest_exchanges_in_their_own_roles_and_no_empty_lines():
    chat = [system(), user("Hi.")]
    for number in range(200):
        chat += [
            assistant(f"Answer {number}: {prose(20, number)}"),
            user(f"Remark {number}: {prose(20, -number)}"),
        ]
    folded = at_limit(chat, 7500, summary=SUMMARY)
    assert folded.sent[-20:] == chat[-20:]
    assert folded.text.count("<record-") == 1
