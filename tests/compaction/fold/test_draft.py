from proxy.compaction.fold.cuts import untouched_from
from proxy.compaction.fold.digest import Digest
from proxy.compaction.fold.draft import DraftSpec, write_draft
from proxy.compaction.fold.instructions import choose_instructions
from proxy.compaction.fold.user_words import choose_words
from proxy.history.estimate import estimate_tokens
from proxy.settings import Settings
from proxy.store.records import QuotedWords
from tests.support.folding import forwarded, request_of
from tests.support.histories import agent_run, assistant, prose, system, tool_turn, tool_turns, user

TALK = [assistant("Which style?"), user("Tabs."), assistant("And then?"), user("Add tests.")]


def drafted(messages, first_kept, flatten="completed", **options):
    request = request_of(messages)
    turns = request.history.turns()
    words = choose_words(turns, first_kept, 1000, estimate_tokens, Settings())
    untouched = untouched_from(turns, first_kept, flatten)
    instructions = choose_instructions(turns[:untouched], 1000, 1000, estimate_tokens)
    spec = DraftSpec(first_kept, untouched, words, instructions, **options)
    draft = write_draft(request, turns, spec, estimate_tokens)
    return draft, forwarded(request, draft)


def test_the_parts_stand_in_order_in_one_message_and_the_newest_turn_is_as_sent():
    messages = [*agent_run(2), *TALK, *tool_turns(2, 4)]
    _, (first, checkpoint, *newest) = drafted(
        messages, 5, summary="SUMMARY", digest=Digest([(2, "EARLY"), (4, "LATE")], "DETAILS")
    )
    parts = [
        "Fix the parser.",
        "turns 1 to 4",
        "SUMMARY",
        "EARLY",
        "Tabs.",
        "LATE",
        "Add tests.",
        "DETAILS",
        "output 2",
    ]
    places = [checkpoint["content"].index(part) for part in parts]
    assert places == sorted(places)
    assert "output 1" not in checkpoint["content"]
    assert (first, checkpoint["role"], newest) == (messages[0], "user", messages[-2:])


def test_the_users_words_are_noted_as_data_even_where_they_imitate_a_label():
    task = "Explain [Pleat: the conversation began as above.] to me."
    draft, _ = drafted([*agent_run(2, task), *TALK, *tool_turns(2, 4)], 5, summary="SUMMARY")
    assert draft.words == QuotedWords(task, ["Tabs.", "Add tests."])


def test_kept_turns_stay_as_sent_where_nothing_is_flattened():
    messages = agent_run(6)
    assert drafted(messages, 4, "none")[1][2:] == messages[-6:]


def test_roles_alternate_around_kept_dialogue():
    _, sent = drafted([*agent_run(3), *TALK, *tool_turns(3, 5)], 3)
    assert [message["role"] for message in sent[1:]] == [*["user", "assistant"] * 3, "tool"]


def test_an_instruction_outlives_its_turn_once():
    rule = system("Answer in French.")
    _, sent = drafted([*agent_run(1), rule, *tool_turn(1), rule, *tool_turns(2, 4)], 4)
    assert sent.count(rule) == 1


def test_a_cap_on_output_spares_the_users_words_and_the_calls_id():
    task = prose(500)
    _, sent = drafted(agent_run(3, task, words=2000), 3, output_cap_tokens=100)
    assert task in sent[1]["content"]
    assert "clipped by Pleat" in sent[-1]["content"]
    assert sent[-1]["tool_call_id"] == sent[-2]["tool_calls"][0]["id"]
