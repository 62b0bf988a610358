"""When a compaction is due, and what one for money holds."""

from dataclasses import replace

import pytest

from proxy.compaction import Sizes, Urgency, View, compact_for_money, may_pay, pressure_on
from proxy.settings import Settings, Threshold
from tests.support.folding import PRICES, case_of, for_money, request_of
from tests.support.histories import agent_run, assistant, prose, system, tool_turn, tool_turns, user
from tests.support.turns import Run, module


def builds(start, end, words=1500):
    return [m for number in range(start, end) for m in tool_turn(number, words=words, command="make")]


def building(turns, words=1500):
    return [system(prose(5000)), user("Fix the build."), *builds(0, turns, words)]


def first_due(prices=PRICES, **settings):
    return next(turns for turns in range(2, 200) if for_money(building(turns), prices, **settings))


def research(pages):
    run = Run("Find the price of each plan.")
    for page in range(pages):
        run.call(
            "fetch",
            f"We use cookies.\n{prose(700, page)}\nPlan {page} costs ${page}.95.",
            url=f"/plans/{page}",
        )
    return run.body("chat")


def test_dearer_rewriting_and_more_patience_put_a_compaction_off():
    usual = first_due()
    assert first_due(replace(PRICES, write=10)) < usual < first_due(replace(PRICES, write=40))
    assert first_due(saving_patience=0.5) < usual < first_due(saving_patience=3)


def test_the_quick_test_never_rules_out_what_is_due():
    due = first_due()
    assert may_pay(View(request_of(building(due))), PRICES, Settings())
    assert not may_pay(View(request_of(building(3))), PRICES, Settings())


def test_after_a_pause_it_is_due_at_once():
    assert not for_money(building(6))
    assert "cache has expired" in for_money(building(6), replace(PRICES, cache_expired=True)).record.reason


def test_a_size_at_which_prices_rise_is_not_crossed():
    record = for_money(building(6), replace(PRICES, dearer_from_tokens=14_000)).record
    assert record.tokens_after < 14_000 < record.tokens_before


def test_it_cuts_deep_and_keeps_all_of_an_n_that_the_user_has_set():
    usual, asked = for_money(building(40)), for_money(building(40), keep_turns=3)
    assert usual.record.tokens_after < 0.2 * usual.record.tokens_before
    assert (usual.kept_turns, asked.kept_turns) == (0, 3)


def test_the_next_one_leaves_the_first_as_it_is():
    code = module("tax", 200)
    opening = [*building(1), *tool_turn(99, code, command="cat tax.py")]
    first = for_money([*opening, *builds(1, 30)], replace(PRICES, cache_expired=True))
    second = for_money([*opening, *builds(1, 38)], after=first, saving_patience=0.1)
    assert code.strip() in first.text
    assert second.sent[:4] == first.sent[:4] and "folded too" in second.sent[5]["content"]


def test_gathered_material_is_folded_only_under_a_summary_that_has_read_it():
    case = case_of(research(60))
    assert not compact_for_money(case, PRICES, can_summarize=False).record
    assert compact_for_money(case, PRICES, can_summarize=True).wants_summary
    text = for_money(research(60), summary="Context: the first 55 prices.", summary_turns=55).text
    assert all(f"Plan {page} costs ${page}.95." in text for page in range(55, 59))


def test_no_summary_is_bought_for_what_the_agent_can_look_at_again():
    offer = compact_for_money(case_of(building(60)), PRICES, can_summarize=True)
    assert offer.record and not offer.wants_summary


def test_a_chat_is_not_folded_for_money_without_a_summary():
    chat = [user("Hi."), *(m for n in range(90) for m in (assistant(prose(400, n)), user("Go on.")))]
    assert not for_money(chat)
    assert for_money(chat, summary="Context: small talk.").sent[-10:] == chat[-10:]


def test_an_agent_that_reads_folded_files_again_gets_a_fuller_checkpoint():
    def second_tokens(command):
        history = [*building(1), *tool_turn(98, module("tax", 400), command="cat tax.py"), *builds(1, 60)]
        first = for_money(history)
        history += [*tool_turn(99, module("tax", 400), command=command), *builds(60, 110)]
        return for_money(history, after=first).record.tokens_after

    assert second_tokens("cat tax.py") > second_tokens("make") + 2000


@pytest.mark.parametrize(("turns", "urgency"), [(4, Urgency.NONE), (8, Urgency.PREPARE), (13, Urgency.MUST)])
def test_a_summary_is_begun_before_the_threshold_is_reached(turns, urgency):
    assert pressure_on(View(request_of(agent_run(turns))), Sizes(), Threshold(tokens=4000)).urgency is urgency


def test_a_threshold_that_the_system_text_fills_gives_way_to_steps():
    def pressure(turns):
        view = View(request_of([system(prose(3600)), user("Go."), *tool_turns(0, turns)]))
        return pressure_on(view, Sizes(), Threshold(tokens=4000))

    assert "cannot be met" in pressure(3).warning
    assert (pressure(3).urgency, pressure(9).urgency) == (Urgency.NONE, Urgency.MUST)
