"""Confidence intervals for the difference between two groups of conversations.

A few conversations cost as much as all the rest. A small group that happens to have none of them looks both
cheap and steady, so its own variance is never trusted alone: both groups get the largest that is seen.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

# At 95%, one of the eight measures would differ by chance in every fourth report.
_Z = NormalDist().inv_cdf(0.995)
_Z_OF_LIKE_CALLS = NormalDist().inv_cdf(0.99)
_WIDEST_LOG_MARGIN = 14  # a factor of a million
_LEAST_IN_CLASS = 3
"""Held-out conversations. The price of a class of calls is not taken from fewer."""

Point = tuple[float, float, float]
"""One conversation's part in a rate: its amount, its base and its weight. Its cost is over a base of 1."""
Classes = Mapping[Hashable, tuple[float, float]]
"""One conversation's cost and tokens in each class of like calls."""


class Estimate(NamedTuple):
    """Each group's figure, and the bounds of the change from the first to the second."""

    held_out: float
    compacted: float
    low: float
    high: float


class _Group(NamedTuple):
    rate: float
    size: float
    """The number of equally weighted conversations that would tell as much."""
    variance: float
    """Of the rate, times the size."""


def rate(points: Sequence[Point]) -> float | None:
    total = sum([weight * base for _, base, weight in points])
    return sum([weight * amount for amount, _, weight in points]) / total if total else None


def relative_change(
    held: Sequence[Point], compacted: Sequence[Point], uncompacted: Sequence[Point] | None = None
) -> Estimate | None:
    """The change as a share of the held-out rate. None unless both rates are above zero.

    For a cost, `uncompacted` has what the compacted ones might have come to. It bears only on the width.
    """
    before, after, pooled = map(_group, (held, compacted, _pooled(held, uncompacted or compacted)))
    if not (before and before.rate and after and after.rate and pooled):
        return None
    variance = max(group.variance / group.rate**2 for group in (before, after, pooled))
    return _around_ratio(before.rate, after.rate, _margin(before, after, variance))


def absolute_change(held: Sequence[Point], compacted: Sequence[Point], *, counts: bool) -> Estimate | None:
    """The difference of the rates. With `counts` of events, having seen none does not rule them out."""
    before, after, pooled = map(_group, (held, compacted, _pooled(held, compacted)))
    if not (before and after and pooled):
        return None
    margin = _margin(before, after, max(group.variance for group in (before, after, pooled)))
    if counts:
        margin = math.hypot(
            margin, *(_Z / sum([base for _, base, _ in group]) for group in (held, compacted))
        )
    difference = after.rate - before.rate
    return Estimate(before.rate, after.rate, difference - margin, difference + margin)


def shared_classes(held: Sequence[Classes]) -> set[Hashable]:
    """The classes of calls that enough held-out conversations have made to give them a price."""
    users: defaultdict[Hashable, int] = defaultdict(int)
    for classes in held:
        for key in classes:
            users[key] += 1
    return {key for key, count in users.items() if count >= _LEAST_IN_CLASS}


def like_for_like(held: Sequence[Classes], compacted: Sequence[Classes]) -> Estimate | None:
    """What the compacted calls cost, against what held-out calls of the same classes cost for each token.

    Every class must be a shared one. The variance is the jackknife's: each conversation is left out in turn.
    """
    held_sums, compacted_sums = _class_sums(held), _class_sums(compacted)
    prices = {key: cost / tokens for key, (cost, tokens) in held_sums.items()}
    expected = sum([prices[key] * tokens for key, (_, tokens) in compacted_sums.items()])
    billed = sum([cost for cost, _ in compacted_sums.values()])
    if not expected or not billed:
        return None
    held_pulls, compacted_pulls = [], []
    for classes in held:
        shift = sum(
            (cost - prices[key] * tokens) * compacted_sums[key][1] / (held_sums[key][1] - tokens)
            for key, (cost, tokens) in classes.items()
            if key in compacted_sums
        )
        held_pulls.append(shift / expected)
    for classes in compacted:
        own_billed = sum([cost for cost, _ in classes.values()])
        own_expected = sum([prices[key] * tokens for key, (_, tokens) in classes.items()])
        if own_expected >= expected:
            return None
        compacted_pulls.append((own_billed * expected / billed - own_expected) / (expected - own_expected))
    squares = [pull * pull for pull in (*held_pulls, *compacted_pulls)]
    variance = sum(squares)
    # Where a few conversations make most of the variance, it is known only as well as from so few.
    freedom = 3 * variance**2 / sum([square * square for square in squares]) if variance else math.inf
    freedom = min(freedom, len(held) - 1, len(compacted) - 1)
    return _around_ratio(expected, billed, _student(_Z_OF_LIKE_CALLS, freedom) * math.sqrt(variance))


def _class_sums(group: Sequence[Classes]) -> dict[Hashable, tuple[float, float]]:
    sums: dict[Hashable, tuple[float, float]] = {}
    for classes in group:
        for key, (cost, tokens) in classes.items():
            so_far = sums.get(key, (0, 0))
            sums[key] = so_far[0] + cost, so_far[1] + tokens
    return sums


def _around_ratio(before: float, after: float, log_margin: float) -> Estimate:
    ratio, factor = after / before, math.exp(min(log_margin, _WIDEST_LOG_MARGIN))
    return Estimate(before, after, ratio / factor - 1, ratio * factor - 1)


def _pooled(held: Sequence[Point], compacted: Sequence[Point]) -> list[Point]:
    """Without weights, so that a large group shows the tail that a small one has missed."""
    return [(amount, base, 1) for amount, base, _ in (*held, *compacted)]


def _group(points: Sequence[Point]) -> _Group | None:
    if (mean := rate(points)) is None:
        return None
    total, weights = sum([weight * base for _, base, weight in points]), [point[2] for point in points]
    size = sum(weights) ** 2 / math.hypot(*weights) ** 2
    spread = math.hypot(*[weight * (amount - mean * base) for amount, base, weight in points]) / total
    return _Group(mean, size, spread**2 * size * len(points) / (len(points) - 1))


def _margin(held: _Group, compacted: _Group, variance: float) -> float:
    error = math.sqrt(variance / held.size + variance / compacted.size)
    return _student(_Z, min(held.size, compacted.size) - 1) * error


def _student(z: float, freedom: float) -> float:
    """The quantile of Student's t that stands for the normal one `z`, by the Cornish-Fisher series."""
    freedom = max(freedom, 2)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
