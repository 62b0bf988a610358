import pytest

from proxy.compaction.fold.cuts import summary_end, turns_that_fit, untouched_from
from proxy.history.message import Message, Role, ToolCall
from tests.support.folding import request_of
from tests.support.histories import agent_run, assistant, user
from tests.support.turns import Run


def test_kept_turns_are_bounded_by_number_and_by_size_and_one_turn_is_always_folded():
    history = request_of(agent_run(8)).history
    turns = history.turns()
    two_turns = history.tokens(turns[-3].start, turns[-1].start)
    assert turns_that_fit(history, turns, 3, 10**6) == 3
    assert turns_that_fit(history, turns, 3, two_turns) == 2
    assert turns_that_fit(history, turns, 3, two_turns - 1) == 1
    assert turns_that_fit(history, turns, 100, 10**6) == 6  # all but the first and the newest


@pytest.mark.parametrize(("flatten", "first"), [("none", 2), ("completed", 3), ("all", 5), ("everything", 5)])
def test_which_turns_stay_as_sent(flatten, first):
    run = Run().call("ls").call("ls").say("Which?", "That one.").call("ls")
    assert untouched_from(run.turns, 2, flatten) == first


def test_a_call_that_has_no_result_yet_is_not_flattened():
    run = Run().call("ls").add(Message(Role.ASSISTANT, calls=(ToolCall("c", "ls", "{}"),)))
    assert untouched_from(run.turns, 1, "all") == 2


def test_signed_thinking_never_stays_nor_does_anything_before_it():
    run = Run().say("A", "a").add(Message(Role.ASSISTANT, ("B",), signed=True)).say("C", "c")
    assert untouched_from(run.turns, 1, "none") == 3


def test_a_summary_stops_before_the_newest_turn_and_before_kept_dialogue():
    working = request_of(agent_run(5)).history
    assert summary_end(working, 4) == working.newest_start
    talking = request_of([*agent_run(5), *[assistant("Which?"), user("That one.")] * 3]).history
    assert summary_end(talking, 4) == talking.turn_starts[5]
    assert summary_end(talking, 1) == talking.turn_starts[6]
