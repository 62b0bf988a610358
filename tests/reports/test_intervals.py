"""The intervals keep their word on heavy-tailed conversations, and nothing false passes for a saving."""

import random

import pytest
from msgspec.structs import replace

from proxy.reports.figures import fields_of
from proxy.reports.holdout import comparison
from proxy.store import Compared, Sample, SizeSums
from tests.support.holdout import WORLDS, trials

USD = 10**9


@pytest.mark.parametrize(
    ("world", "conversations", "share"),
    [
        ("lognormal, 200k", 60, 0.5),
        ("lognormal, 1M", 120, 0.1),
        ("Pareto, 1M", 30, 0.5),
        ("Pareto, 1M", 200, 0.2),
    ],
)
def test_of_100_trials_90_cover_the_truth_and_at_most_10_claim_what_is_not_there(world, conversations, share):
    real, null = (trials(WORLDS[world], conversations, share, no_difference=no) for no in (False, True))
    assert min(real[f"{name} covered"] for name in ("cost", "call_cost", "calls")) >= 90
    assert null["any claimed"] <= 10
    if conversations == 200:  # an interval that covers everything would pass the above
        assert real["call_cost claimed"] >= 80 and real["cost claimed"] >= 15


def group(name, count, usd, share_ppm=500_000, **fields):
    chance, made = random.Random(f"{name} {usd}"), []
    for _ in range(count):
        cost = int(usd * USD * chance.uniform(0.9, 1.1))
        usual = {"cost_nanos": cost, "dearest_nanos": cost // 2, "calls": 40, "last_answered_ms": 1}
        sizes = [SizeSums("model", 17, 40, 4_000_000, cost)]
        made.append(Compared(name, share_ppm, sizes=sizes, **usual | fields))
    return made


def compare(*groups):
    found = fields_of(comparison(Sample([one for some in groups for one in some]), 10**12))
    return found | {one["name"]: one for one in found["measures"]}


def test_a_clear_saving_is_stated_and_so_is_its_harm():
    held = group("held_out", 30, 10, tool_calls=40, tool_errors=2, score=0.8)
    found = compare(held, group("compacted", 30, 6, tool_calls=40, tool_errors=8, score=0.5))
    assert (found["verdict"], found["cost"]["better"]) == ("lower", True)
    assert found["cost"]["low"] < -0.4 < found["cost"]["high"] < -0.2
    assert found["headline"].startswith(
        "With compaction, a long conversation cost 39% less (likely 27% to 49% less)."
    )
    assert found["headline"].endswith("The compacted conversations had more tool errors and scored lower.")
    assert found["tool_errors"]["words"]["finding"] == "15.0 points higher"
    assert found["calls"]["verdict"] == "unclear" and "success" not in found and "failed_calls" not in found


def test_with_few_conversations_it_is_too_early_however_clear_they_look():
    found = compare(group("held_out", 9, 10), group("compacted", 80, 1))
    assert found["headline"].startswith("Too early to tell. 9 held-out and 80 compacted conversations")
    assert {(one["verdict"], one["low"], one["change"]) for one in found["measures"]} == {
        ("too_early", None, None)
    }
    assert "0 held-out and 7 compacted" in compare(group("compacted", 7, 1))["headline"]
    assert (
        compare()["verdict"] == compare(group("held_out", 50, 1, share_ppm=10**6))["verdict"] == "too_early"
    )


def test_a_change_of_the_share_between_a_dear_week_and_a_cheap_one_makes_no_saving():
    dear = group("held_out", 100, 10), group("compacted", 100, 10)
    cheap = group("held_out", 20, 1, share_ppm=50_000), group("compacted", 380, 1, share_ppm=50_000)
    found = compare(*dear, *cheap, group("held_out", 30, 50, share_ppm=10**6))
    assert abs(found["cost"]["change"]) < 0.03 and abs(found["call_cost"]["change"]) < 0.03
    assert found["verdict"] == "unclear" and found["conversations"]["unmatched"] == 30


def test_calls_without_a_price_make_no_saving():
    held = group("held_out", 30, 10)
    assert compare(held, group("compacted", 30, 8))["verdict"] == "lower"
    few = compare(held, group("compacted", 30, 8, unpriced_calls=1))
    assert (few["verdict"], few["call_cost"]["verdict"]) == ("unclear", "unclear")
    many = compare(held, group("compacted", 30, 8, unpriced_calls=3))
    assert (many["verdict"], many["cost"]["change"], many["call_cost"]["verdict"]) == (
        "unknown",
        None,
        "unknown",
    )
    assert "Without a known price: 90 calls; see pleat check MODEL." in many["notes"]


def test_conversations_that_break_off_make_no_saving():
    broken = group("compacted", 50, 2, calls=8, failed_calls=1, last_failed_ms=2)
    found = compare(group("held_out", 100, 10), group("compacted", 50, 10), broken)
    assert found["cost"]["change"] < -0.35 and found["verdict"] == "unclear"
    assert "ended on a failed call more often" in found["headline"]
    assert compare(group("held_out", 20, 10), broken)["verdict"] == "unknown"


def test_equal_groups_free_models_and_wild_scores_get_a_sensible_answer():
    held = group("held_out", 12, 3)
    same = [replace(one, group="compacted") for one in held]
    assert {one["verdict"] for one in compare(held, same)["measures"]} == {"unclear"}
    assert compare(group("held_out", 12, 0), group("compacted", 12, 0))["verdict"] == "unknown"
    wild = compare(group("held_out", 12, 1, score=1e308), group("compacted", 12, 1, score=-1e99))
    assert wild["score"]["verdict"] == "too_early"
