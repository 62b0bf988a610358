import json

from proxy.compaction.fold.ladder import FoldLimits, fold
from proxy.compaction.policy.allowance import Allowance
from proxy.history.estimate import estimate_tokens
from proxy.settings import Settings
from tests.support.folding import forwarded, request_of
from tests.support.histories import agent_run, assistant, prose, tool_turn, tool_turns, user

TALK = [assistant("Which style?"), user("Tabs."), assistant("And then?"), user("Add tests.")]
RUN = [*agent_run(4), *TALK, *tool_turns(4, 16)]
SUMMARY = prose(300, seed=99).strip()


def folded(messages, limit_tokens=None, window_tokens=None, **options):
    request = request_of(messages)
    limits = FoldLimits(Allowance(3000), limit_tokens, window_tokens, SUMMARY, **options)
    result = fold(request, limits, Settings(keep_turns=2), estimate_tokens)
    return result, forwarded(request, result.draft)


def test_without_a_limit_every_part_is_there():
    result, sent = folded(RUN)
    assert (result.method, result.spec.summary, result.spec.first_kept) == ("summary", SUMMARY, 16)
    assert result.details.words.later == ["Tabs.", "Add tests."]
    assert result.details.digest.facts.files_read[-1] == "part12.txt"
    assert sent[-2:] == RUN[-2:]


def test_kept_turns_go_first_then_the_digest_then_the_summary():
    stages = []
    for limit_tokens in range(folded(RUN)[0].tokens - 1, 600, -150):
        result, sent = folded(RUN, limit_tokens)
        assert result.method == "window" and result.tokens <= limit_tokens
        assert sent[-2:] == RUN[-2:] and "Add tests." in sent[1]["content"]
        spec = result.spec
        stages.append((spec.first_kept < 18, bool(spec.digest.text), spec.summary == SUMMARY))
    assert list(dict.fromkeys(stages)) == [
        (True, True, True),
        (False, True, True),
        (False, False, True),
        (False, False, False),
    ]


def test_a_limit_that_only_clipping_could_meet_is_let_go():
    assert folded(RUN, 100)[1] == folded(RUN)[1]


def test_output_is_clipped_for_the_window_before_the_users_words_and_no_more_than_needed():
    task = prose(600)
    result, sent = folded([*agent_run(4, task), *tool_turn(4, words=20_000)], window_tokens=4000)
    assert result.method == "clip" and 3200 < result.tokens <= 4000
    assert task in sent[1]["content"] and "clipped by Pleat" in sent[-1]["content"]


def test_a_task_larger_than_the_window_is_clipped_with_a_mark():
    result, sent = folded(agent_run(3, prose(20_000)), window_tokens=4000)
    assert result.tokens <= 4000 and "clipped by Pleat" in sent[1]["content"]


def test_a_repair_keeps_every_turn_but_no_reply_as_it_was_sent():
    result, sent = folded(agent_run(3), repair=True)
    assert result.method == "repair"
    assert [message["role"] for message in sent] == ["system", "user"]
    assert all(f"output {number}" in json.dumps(sent) for number in range(3))


def test_a_summary_says_which_turns_it_covers_and_loses_its_plans():
    request, summary = request_of(RUN), "Context: the code is 4711.\n**Next steps:**\n- Read part3.txt."
    limits = FoldLimits(Allowance(3000), None, None, summary, summary_end=request.history.turn_end(2))
    text = "".join(fold(request, limits, Settings(), estimate_tokens).draft.texts)
    assert "A summary of turns 1-2 only" in text and "4711" in text
    assert "Read part3.txt." not in text
