from proxy.compaction.fold.user_words import choose_words, pinned
from proxy.history.message import Message, Role
from proxy.settings import Settings
from tests.support.histories import prose
from tests.support.turns import Run, count, turn_of

PIN = Settings().pin_marker


def choose(*texts, budget_tokens=1000, superseded=False, run=None):
    run = run or Run()
    for text in texts:
        run.say("Done.", text)
    turns = run.say("Done.", "Later.").turns if superseded else run.turns
    return choose_words(turns, len(turns) - superseded, budget_tokens, count, Settings())


def texts(messages):
    return [message.text for message in messages]


def test_the_latest_message_needs_no_budget_until_a_kept_turn_supersedes_it():
    words = choose("First.", "Second.", budget_tokens=0)
    assert (texts(words.shown), words.left_out, texts(words.latest)) == (["Second."], 1, ["Second."])
    words = choose("First.", "Second.", superseded=True)
    assert (texts(words.shown), words.left_out, words.latest) == (["First.", "Second."], 0, [])


def test_a_clients_notice_is_not_the_latest_message():
    assert texts(choose("Go on.", "<system-reminder>Be brief.</system-reminder>").latest) == ["Go on."]


def test_where_the_assistant_spoke_first_the_first_answer_is_the_task():
    run = Run()
    run.turns = [turn_of(0, 0, [Message(Role.SYSTEM, ("Greet the user.",))])]
    words = choose("Book a flight.", "To Oslo.", budget_tokens=0, run=run)
    assert (texts(words.task), texts(words.latest)) == (["Book a flight."], ["To Oslo."])


def test_a_short_rule_stays_whole_and_a_pasted_log_is_clipped():
    log, rule, _ = texts(choose(prose(2000), "Never push.", "Go on.", budget_tokens=300).shown)
    assert rule == "Never push."
    assert "clipped by Pleat" in log and count(log) < 120


def test_the_middle_messages_go_first():
    words = choose(*(f"Rule {n:02}." for n in range(1, 21)), budget_tokens=190, superseded=True)
    assert [message.turn for message in words.shown] == [1, 2, 16, 17, 18, 19, 20]
    assert words.left_out == 13


def test_a_repeated_message_stands_once_when_room_is_short():
    assert texts(choose("Go on.", "Go on.", "Stop.").shown) == ["Go on.", "Go on.", "Stop."]
    assert texts(choose("Go on.", "Go on.", "Wait.", "Stop.", budget_tokens=60).shown) == [
        "Go on.",
        "Wait.",
        "Stop.",
    ]


def test_an_answer_in_mid_turn_does_not_displace_the_request():
    run = Run().say("Done.", "Deploy it.").call("ask_user", "Staging.", question="Where?")
    assert texts(choose(budget_tokens=0, run=run).shown) == ["Deploy it.", "Staging."]


def test_a_pin_is_repeated_only_where_its_message_is_not_whole():
    message = f"Some background.\n\n{PIN} Use metres."
    assert choose(message, "Go on.").pins == []
    assert choose(message, "Go on.", budget_tokens=0).pins == [f"{PIN} Use metres."]


def test_a_marker_alone_pins_the_next_paragraph_and_a_pattern_pins_its_match():
    found = pinned(f"See ORD-12.\n\n{PIN}\n\nUse metres.\n\nThanks.", Settings(pin_patterns=[r"ORD-\d+"]))
    assert found == [PIN, "Use metres.", "ORD-12"]
