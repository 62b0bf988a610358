"""When to compact, for a model priced at 1 for input, 0.1 for cache reads and 8 for output."""

from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from tomllib import loads

import pytest

from proxy.compaction.policy.allowance import checkpoint_tokens
from proxy.compaction.policy.rules import Needs, Situation, Urgency, decide
from proxy.settings import Settings, Threshold
from proxy.upstream.prices import Price, Rates

RATES = Rates(*map(Decimal, (1000, 100, 1000, 1000, 8000, 0, 0)))
PRICE = Price("settings", RATES)


def growing(tokens, step_tokens=1000, **changes):
    earlier = range(2000, tokens, step_tokens)
    return replace(
        Situation(tokens, 2000, step_tokens, earlier, 400_000, Threshold(), PRICE, True), **changes
    )


def first(urgency, settings=None, step_tokens=1000, **changes):
    """The size at which a steadily growing run first reaches that urgency."""
    for tokens in range(2000 + step_tokens, 400_000, step_tokens):
        if decide(growing(tokens, step_tokens, **changes), settings or Settings()).urgency >= urgency:
            return tokens
    return None


def test_a_summary_is_begun_some_calls_before_a_compaction_pays():
    due = first(Urgency.WHEN_READY)
    assert 32_000 <= due < 50_000
    assert 4000 <= due - first(Urgency.PREPARE) <= 10_000
    assert "carrying old turns" in decide(growing(due), Settings()).reason


def test_saving_money_never_makes_a_call_wait():
    assert first(Urgency.MUST) == 369_000  # just past 92% of the window


def test_a_slow_run_waits_for_the_floor_and_buys_no_summary_long_before_it():
    assert first(Urgency.WHEN_READY, step_tokens=100) == 32_000
    assert first(Urgency.PREPARE, step_tokens=100) >= 31_000


def test_a_run_that_grows_in_few_calls_is_compacted_later():
    assert first(Urgency.WHEN_READY, step_tokens=5000) > 2 * first(Urgency.WHEN_READY)


def test_a_run_that_has_cost_little_does_not_stake_much_on_its_first_compaction():
    jumped = replace(growing(40_000), earlier_tokens=[39_000] * 14)
    assert decide(replace(jumped, replied_tokens=0), Settings()).urgency < Urgency.WHEN_READY
    assert decide(replace(jumped, replied_tokens=15_000), Settings()).urgency is Urgency.WHEN_READY


def test_a_dearer_summary_is_put_off():
    assert first(Urgency.WHEN_READY, summary_from_cache=False) > first(Urgency.WHEN_READY)


def test_without_a_price_only_the_window_counts():
    assert first(Urgency.WHEN_READY, price=None) == first(Urgency.MUST)


def test_an_expired_cache_makes_it_pay_at_once_but_not_below_the_floor():
    assert decide(growing(42_000, 10_000), Settings()).urgency < Urgency.WHEN_READY
    assert decide(growing(42_000, 10_000, cache_expired=True), Settings()).urgency is Urgency.NOW
    assert decide(growing(22_000, 10_000, cache_expired=True), Settings()).urgency < Urgency.WHEN_READY


def test_a_price_tier_is_not_crossed():
    tiered = Price("settings", RATES, {100_000: replace(RATES, input=Decimal(2000))})
    decision = decide(growing(102_000, 20_000, price=tiered), Settings())
    assert (decision.urgency, decision.reason) == (Urgency.NOW, "prices rise above 100,000 tokens")


def test_a_summary_is_begun_earlier_when_the_limit_comes_closer_quickly():
    limit = {"threshold": Threshold(tokens=40_000)}
    assert first(Urgency.PREPARE, step_tokens=500, **limit) == 30_500
    assert first(Urgency.PREPARE, step_tokens=2500, **limit) == 22_000


@pytest.mark.parametrize("preset", [None, "frugal", "careful"])
def test_every_preset_removes_70_to_80_percent(preset):
    assert 10_000 <= checkpoint_tokens(50_000, None, settings_of(preset).keep_share) <= 15_000


def test_the_presets_lie_on_either_side_of_the_defaults():
    frugal, usual, careful = (settings_of(name) for name in ("frugal", None, "careful"))
    sizes = [first(Urgency.WHEN_READY, settings, step_tokens=200) for settings in (frugal, usual, careful)]
    assert sizes[0] < sizes[1] < sizes[2]


def settings_of(preset):
    if preset is None:
        return Settings()
    return Settings(**loads((Path(__file__).parents[3] / "config" / f"{preset}.toml").read_text()))


def test_forgetting_has_a_price():
    usual = first(Urgency.WHEN_READY)
    assert first(Urgency.WHEN_READY, needs=Needs(rereads=5)) > usual
    assert first(Urgency.WHEN_READY, needs=Needs(tokens=40_000)) > 55_000


def test_no_compaction_for_money_while_the_working_files_do_not_fit():
    assert first(Urgency.WHEN_READY, window_tokens=100_000, needs=Needs(tokens=45_000)) > 92_000


def test_a_limit_wants_a_summary_even_where_money_would_do_without():
    assert not decide(growing(90_000, buys_summaries=False), Settings()).wants_summary
    assert decide(growing(390_000, buys_summaries=False), Settings()).wants_summary
