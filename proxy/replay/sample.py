"""Split calls into stretches that can be played apart, draw a sample of those, and estimate the rest from it.

The stretches are a priority sample (Duffield, Lund and Thorup): a heavy one was bound to be drawn and stands
only for itself, and a light one also stands for those like it that were not.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from xxhash import xxh3_64_intdigest

from proxy.replay.logs.reader import LoggedCall, SavedConversation, ThreadKey

_FRESH_START_SHARE = 0.5
"""Of the prompt before. A smaller prompt begins a new history, as after the agent's own compaction."""
_QUIET_TOKENS = 16_000
"""About how far a history grows before compacting it can pay. Only the sample's precision rests on it."""
_LEAST_WEIGHT_SHARE = 0.02
"""Of a call's cost, so that every stretch has a chance to be drawn."""
# Student's t for 95%, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09}


@dataclass(eq=False)
class Stretch:
    """A history's calls from its start to the agent's own compaction, with those of its forks, in order."""

    calls: list[LoggedCall]

    @property
    def saved(self) -> SavedConversation | None:
        return self.calls[0].saved

    @cached_property
    def weights(self) -> dict[LoggedCall, float]:
        """For each call in the period, about what it paid for old turns: the part that Pleat can save."""
        quiet_tokens = min(call.usage.input_tokens for call in self.calls) + _QUIET_TOKENS
        return {
            call: call.cost_nanos
            * max(1 - quiet_tokens / max(1, call.usage.input_tokens), _LEAST_WEIGHT_SHARE)
            for call in self.calls
            if call.counted
        }

    @property
    def weight(self) -> float:
        return sum(self.weights.values())

    @property
    def priority(self) -> float:
        """Its place in a sample, in which each stretch's chance goes by its weight."""
        return self.weight / shuffled(self.calls[0].id)


@dataclass(frozen=True)
class SavingEstimate:
    """What Pleat would have saved on each call: known for those that were played, and a rate for the rest."""

    played_nanos: Mapping[LoggedCall, int]
    unplayed_weights: Mapping[LoggedCall, float]
    rate: float
    """The saving for each unit of weight."""
    rate_margin: float | None
    """Half of the rate's 95% interval. None with too few stretches to tell."""

    def weight_of(self, calls: Sequence[LoggedCall]) -> float:
        return sum(self.unplayed_weights.get(call, 0) for call in calls)

    def saved_nanos(self, calls: Sequence[LoggedCall]) -> int:
        return sum(self.played_nanos.get(call, 0) for call in calls) + round(
            self.weight_of(calls) * self.rate
        )

    def margin_nanos(self, calls: Sequence[LoggedCall]) -> int | None:
        """None if nothing is estimated, or the margin is not known."""
        weight = self.weight_of(calls)
        return round(weight * self.rate_margin) if weight and self.rate_margin is not None else None

    def is_too_uncertain(self, calls: Sequence[LoggedCall]) -> bool:
        """Whether the sample cannot tell a saving from none."""
        weight, margin = self.weight_of(calls), self.margin_nanos(calls)
        if margin is None:
            doubt: float = sum(call.cost_nanos for call in calls if call in self.unplayed_weights)
        else:  # a sample that saved nothing has no spread either
            doubt = margin if self.rate else weight
        return bool(weight) and doubt >= abs(self.saved_nanos(calls))


def saved_stretches(calls: Sequence[LoggedCall]) -> list[Stretch]:
    return [Stretch(list(own)) for _, own in groupby(calls, lambda call: call.saved)]


def in_sample_order(calls: Sequence[LoggedCall], forks: Mapping[ThreadKey, ThreadKey]) -> list[Stretch]:
    """The stretches that cost something in the period. Any number from the start of the list is a sample.

    `calls` are in order of time.
    """
    by_thread: dict[ThreadKey, list[tuple[LoggedCall, Stretch]]] = defaultdict(list)
    stretches: list[Stretch] = []
    for call in calls:
        if call.aside or not call.price:
            continue
        earlier = by_thread[call.thread]
        before = earlier or by_thread[forks.get(call.thread, call.thread)]
        at = bisect_right(before, call.at_seconds, key=lambda pair: pair[0].at_seconds)
        if at and call.usage.input_tokens >= _FRESH_START_SHARE * before[at - 1][0].usage.input_tokens:
            stretch = before[at - 1][1]
        else:
            stretches.append(stretch := Stretch([]))
        stretch.calls.append(call)
        earlier.append((call, stretch))
    return sorted((stretch for stretch in stretches if stretch.weight), key=lambda stretch: -stretch.priority)


def estimate_saving(
    stretches: Sequence[Stretch],
    drawn: int,
    played_nanos: Mapping[LoggedCall, int],
    unreached: Collection[LoggedCall],
) -> SavingEstimate:
    """The first `drawn` of the stretches were played, but for the calls that there was no time to reach."""
    unplayed = {call: weight for stretch in stretches[drawn:] for call, weight in stretch.weights.items()}
    bar = stretches[drawn].priority if drawn < len(stretches) else 0
    rates = []
    for stretch in stretches[:drawn]:
        # Calls that were not reached are part of what is to be estimated, and their own stretch knows best.
        rest = {call: weight for call, weight in stretch.weights.items() if call in unreached}
        unplayed |= rest
        reached_weight = stretch.weight - sum(rest.values())
        stands_for = max(0.0, bar - stretch.weight) + sum(rest.values())
        if reached_weight >= 1 and stands_for:
            saved_nanos = sum(played_nanos.get(call, 0) for call in stretch.calls)
            rates.append((saved_nanos / reached_weight, stands_for))
    return SavingEstimate(played_nanos, unplayed, *_mean_and_margin(rates))


def shuffled(name: str) -> float:
    """A number between 0 and 1 that is as good as random, and the same on every run."""
    return (xxh3_64_intdigest(name.encode("utf-8", "surrogatepass")) + 1) / 2**64


def _mean_and_margin(rates: Sequence[tuple[float, float]]) -> tuple[float, float | None]:
    """`rates` has each rate with the weight that it stands for."""
    total, freedom = sum(stands_for for _, stands_for in rates), len(rates) - 1
    mean = sum(rate * stands_for / total for rate, stands_for in rates)
    if freedom < 1:
        return mean, None
    squares = sum(((rate - mean) * stands_for / total) ** 2 for rate, stands_for in rates)
    return mean, _T[max(known for known in _T if known <= freedom)] * math.sqrt(
        squares * len(rates) / freedom
    )
