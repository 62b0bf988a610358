"""From the stretches that were played to the saving on all calls.

The stretches are a priority sample (Duffield, Lund and Thorup): a heavy one was bound to be drawn and stands
only for itself, and a light one also stands for those like it that were not.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.replay.recorded.playback import Played
from proxy.replay.recorded.stretches import Stretch
from proxy.replay.recorded.survey import SurveyedCall

# Student's t for 95%, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09}


@dataclass(frozen=True)
class Rate:
    """The saving for each unit of weight, on the stretches that were not played."""

    value: float = 0
    margin: float | None = None
    """Half of its 95% interval. None with too few stretches to tell."""


@dataclass(frozen=True)
class Savings:
    """What Pleat would have saved on each call."""

    played_nanos: dict[SurveyedCall, int]
    unplayed_weights: dict[SurveyedCall, float]
    rate: Rate


def savings(stretches: Sequence[Stretch], played: Sequence[Played]) -> Savings:
    """`played` are the first of the stretches, which are in the order of the sample."""
    weights = defaultdict[SurveyedCall, float](float)
    unreached = {call for one in played for call in one.unreached}
    for at, stretch in enumerate(stretches):
        for call, weight in zip(stretch.calls, stretch.weights(), strict=True):
            if at >= len(played) or call in unreached:
                weights[call] = weight
    bar = stretches[len(played)].priority if len(played) < len(stretches) else 0
    results = [
        (one.stretch, sum(one.saved_nanos.values()), _unreached_weight(one, weights)) for one in played
    ]
    rates = [
        # Calls that were not reached are part of what is to be estimated, and their own stretch knows best.
        (saved / (stretch.weight - unreached), max(0.0, bar - stretch.weight) + unreached)
        for stretch, saved, unreached in results
        if stretch.weight - unreached >= 1
    ]
    played_nanos = {call: nanos for one in played for call, nanos in one.saved_nanos.items()}
    return Savings(played_nanos, dict(weights), mean_rate(rates))


def _unreached_weight(played: Played, weights: dict[SurveyedCall, float]) -> float:
    return sum(weights[call] for call in played.unreached)


def mean_rate(rates: Sequence[tuple[float, float]]) -> Rate:
    """The mean of some rates, each with the weight that it stands for."""
    rates = [(rate, stands_for) for rate, stands_for in rates if stands_for]
    total = sum(stands_for for _, stands_for in rates)
    if not total:
        return Rate()
    mean, freedom = sum(rate * stands_for for rate, stands_for in rates) / total, len(rates) - 1
    if not freedom:
        return Rate(mean)
    spread = (
        sum(((rate - mean) * stands_for / total) ** 2 for rate, stands_for in rates) * len(rates) / freedom
    )
    return Rate(mean, _T[max(known for known in _T if known <= freedom)] * math.sqrt(spread))
