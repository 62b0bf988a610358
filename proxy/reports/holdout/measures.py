"""What the two groups are compared by."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from proxy.reports.holdout import intervals
from proxy.reports.holdout.intervals import Classes, Estimate, Point
from proxy.store import Compared

LEAST_CONVERSATIONS = 10
"""In each group. With fewer, no interval keeps its word."""
_MOST_UNPRICED_SHARE = 0.05
_NANOS = 10**9
_MOST_SCORE = 1e100  # the square of a larger run would overflow

Verdict = Literal["lower", "higher", "unclear", "too_early", "unknown"]
Part = Callable[[Compared], tuple[float, float]]
"""What a conversation adds to a rate, above and below the line."""


class Measure(NamedTuple):
    """One row of the comparison."""

    name: str
    verdict: Verdict
    held_out: float | None = None
    compacted: float | None = None
    low: float | None = None
    high: float | None = None


class Groups:
    """The two groups, weighted so that they hold the times of each `holdout_share` in the same proportion.

    The conversations of a share at which only one group had any are left out.
    """

    def __init__(self, conversations: Sequence[Compared]) -> None:
        counts = Counter((run.share_ppm, run.group) for run in conversations)
        self._weights = {
            (share, group): others / (count + others)
            for (share, group), count in counts.items()
            if (others := counts[share, "compacted" if group == "held_out" else "held_out"])
        }
        matched = [run for run in conversations if (run.share_ppm, run.group) in self._weights]
        self.held = [run for run in matched if run.group == "held_out"]
        self.compacted = [run for run in matched if run.group != "held_out"]

    @property
    def both(self) -> list[Compared]:
        return self.held + self.compacted

    def points(self, group: Sequence[Compared], part: Part) -> list[Point]:
        return [(*part(run), self._weights[run.share_ppm, run.group]) for run in group]

    def lacks_prices(self) -> bool:
        return any(
            sum(run.unpriced_calls for run in group) > _MOST_UNPRICED_SHARE * sum(run.calls for run in group)
            for group in (self.held, self.compacted)
        )


def measures(groups: Groups) -> list[Measure]:
    """The costs and calls, and each other measure of which there is something to say."""
    found = [_cost(groups), _call_cost(groups), _calls(groups)]
    rates: dict[str, Part] = {
        "tool_errors": lambda run: (run.tool_errors, run.tool_calls),
        "failed_calls": lambda run: (run.failed_calls, run.calls + run.failed_calls),
        "failed_ends": lambda run: (run.ended_in_failure, 1),
        "score": lambda run: _if_given(run.score),
        "success": lambda run: _if_given(run.success),
    }
    has_failures = any(run.failed_calls for run in groups.both)
    for name, part in rates.items():
        held, compacted = (
            [point for point in groups.points(group, part) if point[1]]
            for group in (groups.held, groups.compacted)
        )
        if not (held or compacted) or (name.startswith("failed") and not has_failures):
            continue
        found.append(
            _too_early(name, held, compacted)
            or _judged(name, [intervals.absolute_change(held, compacted, counts=name != "score")])
        )
    return found


def _if_given(score: float | None) -> tuple[float, float]:
    return (0, 0) if score is None or abs(score) > _MOST_SCORE else (score, 1)


def _usd(run: Compared) -> float:
    return run.cost_nanos / _NANOS


def _most_usd(run: Compared) -> float:
    """The cost if each call without a price was as dear as the conversation's dearest."""
    return (run.cost_nanos + run.unpriced_calls * run.dearest_nanos) / _NANOS


def _cost(groups: Groups) -> Measure:
    """The cost of a whole conversation. The interval also covers what could make a saving a false one."""
    if groups.lacks_prices():
        return Measure("cost", "unknown")
    held, compacted = (
        groups.points(group, lambda run: (_usd(run), 1)) for group in (groups.held, groups.compacted)
    )
    if early := _too_early("cost", held, compacted):
        return early
    # Compaction trims the dearest conversations most, and so hides how much the held-out ones can vary.
    alike = groups.points(groups.compacted, lambda run: (_usd(run) + max(0, run.avoided_nanos) / _NANOS, 1))
    estimates = [intervals.relative_change(held, compacted, alike)]
    if any(run.unpriced_calls for run in groups.both):
        dear_held, dear_compacted = (
            groups.points(group, lambda run: (_most_usd(run), 1)) for group in (groups.held, groups.compacted)
        )
        estimates.append(intervals.relative_change(dear_held, compacted, alike))
        estimates.append(intervals.relative_change(held, dear_compacted, alike))
    if any(run.ended_in_failure for run in groups.both):
        # One that broke off is cheap, so the others of its group bear its cost.
        finished = (
            groups.points(group, lambda run: (_usd(run), not run.ended_in_failure))
            for group in (groups.held, groups.compacted)
        )
        estimates.append(intervals.relative_change(next(finished), next(finished), alike))
    return _judged("cost", estimates)


def _calls(groups: Groups) -> Measure:
    held, compacted = (
        groups.points(group, lambda run: (run.calls, 1)) for group in (groups.held, groups.compacted)
    )
    return _too_early("calls", held, compacted) or _judged(
        "calls", [intervals.relative_change(held, compacted)]
    )


def _call_cost(groups: Groups) -> Measure:
    """The cost of a compacted call, against that of held-out calls to the same model with as long a history.

    How long conversations run drops out of it, so it is known far sooner than the cost of a whole run.
    """
    if groups.lacks_prices():
        return Measure("call_cost", "unknown")
    shared = intervals.shared_classes([_classes(run, _usd(run)) for run in groups.held])

    def classes(group: Sequence[Compared], usd: Callable[[Compared], float]) -> list[Classes]:
        every = (_classes(run, usd(run)) for run in group)
        return list(filter(None, ({key: own[key] for key in own if key in shared} for own in every)))

    held, compacted = classes(groups.held, _usd), classes(groups.compacted, _usd)
    if min(len(held), len(compacted)) < LEAST_CONVERSATIONS:
        return Measure("call_cost", "too_early")
    estimates = [intervals.like_for_like(held, compacted)]
    if any(run.unpriced_calls for run in groups.both):
        estimates.append(intervals.like_for_like(classes(groups.held, _most_usd), compacted))
        estimates.append(intervals.like_for_like(held, classes(groups.compacted, _most_usd)))
    calls = sum(
        size.calls
        for run in groups.compacted
        for size in run.sizes
        if (run.share_ppm, size.model, size.size_class) in shared
    )
    if total := estimates[0]:
        estimates[0] = total._replace(held_out=total.held_out / calls, compacted=total.compacted / calls)
    return _judged("call_cost", estimates)


def _classes(run: Compared, total_usd: float) -> dict[Hashable, tuple[float, float]]:
    """A conversation's answered calls by class. They bear the cost of its summaries and failed calls."""
    answered_nanos = sum([size.cost_nanos for size in run.sizes])
    usd_per_nano = total_usd / answered_nanos if answered_nanos else 0
    return {
        (run.share_ppm, size.model, size.size_class): (size.cost_nanos * usd_per_nano, size.tokens_original)
        for size in run.sizes
    }


def _too_early(name: str, held: Sequence[Point], compacted: Sequence[Point]) -> Measure | None:
    if min(len(held), len(compacted)) >= LEAST_CONVERSATIONS:
        return None
    return Measure(name, "too_early", intervals.rate(held), intervals.rate(compacted))


def _judged(name: str, estimates: Sequence[Estimate | None]) -> Measure:
    """The first estimate's figures, with an interval that covers those of all."""
    known = list(filter(None, estimates))
    if len(known) < len(estimates):
        return Measure(name, "unknown")
    # Rounding keeps the last bits of a float from passing for a difference.
    low, high = (
        round(min(estimate.low for estimate in known), 9),
        round(max(estimate.high for estimate in known), 9),
    )
    verdict: Verdict = "lower" if high < 0 else "higher" if low > 0 else "unclear"
    return Measure(name, verdict, known[0].held_out, known[0].compacted, low, high)
