"""The comparison of the held-out conversations with the others. See `docs/measuring.md`."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

from msgspec import Struct

from proxy.ledger.money import dollars
from proxy.reports import intervals
from proxy.reports.intervals import Classes, Estimate, Point
from proxy.store import Compared, Reader, Sample, Scope

LEAST_CONVERSATIONS = 10
"""In each group. With fewer, no interval keeps its word."""
_MOST_UNPRICED_SHARE = 0.05
_NANOS = 10**9
_MOST_SCORE = 1e100  # the square of a larger one would overflow

Verdict = Literal["lower", "higher", "unclear", "too_early", "unknown"]
Part = Callable[[Compared], tuple[float, float]]
"""What a conversation adds to a rate, above and below the line."""
_NEGLIGIBLE_SHARE = 0.05
_RUNNING_MS = 60 * 60 * 1000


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


class Kind(NamedTuple):
    """How a measure is named and read."""

    title: str
    unit: Literal["usd", "calls", "share", "score"]
    harm: str = ""
    """What the compacted conversations did, if it came out worse."""
    more_is_better: bool = False

    @property
    def is_relative(self) -> bool:
        return self.unit in ("usd", "calls")


KINDS = {
    "cost": Kind("Cost of a conversation", "usd"),
    "call_cost": Kind("Cost of a comparable call", "usd"),
    "calls": Kind("Calls in a conversation", "calls", "took more calls"),
    "tool_errors": Kind("Tool calls that failed", "share", "had more tool errors"),
    "failed_calls": Kind("Model calls that failed", "share", "had more failed calls"),
    "failed_ends": Kind("Ended on a failed call", "share", "ended on a failed call more often"),
    "score": Kind("Score", "score", "scored lower", more_is_better=True),
    "success": Kind("Succeeded", "share", "succeeded less often", more_is_better=True),
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def change(measure: Measure) -> float | None:
    """From held out to compacted: as a share for costs and calls, else as a difference."""
    if measure.low is None or measure.held_out is None or measure.compacted is None:
        return None
    difference = measure.compacted - measure.held_out
    return difference / measure.held_out if KINDS[measure.name].is_relative else difference


def is_better(measure: Measure) -> bool | None:
    if measure.verdict not in ("lower", "higher"):
        return None
    return (measure.verdict == "higher") == KINDS[measure.name].more_is_better


def figure(measure: Measure, value: float | None) -> str:
    """One group's figure. Without an interval it would only mislead."""
    if value is None or measure.low is None:
        return "-"
    match KINDS[measure.name].unit:
        case "usd":
            return dollars(Decimal(value))
        case "calls":
            return f"{value:,.1f}"
        case "share":
            return f"{value:.1%}"
    return _short(value)


def finding(measure: Measure) -> str:
    if measure.verdict in ("lower", "higher"):
        return _amount(measure, change(measure) or 0)
    if change(measure) == 0:
        return "the same so far"
    return {"unclear": "may be chance", "too_early": "too early to tell"}.get(measure.verdict, "unknown")


def likely_range(measure: Measure) -> str:
    if measure.low is None or measure.high is None:
        return ""
    ends = sorted((measure.low, measure.high), key=abs) if measure.high < 0 else (measure.low, measure.high)
    first, second = (_amount(measure, end) for end in ends)
    (number, _, words), (_, _, same_words) = first.partition(" "), second.partition(" ")
    return first if first == second else f"{number if words == same_words else first} to {second}"


def _amount(measure: Measure, amount: float) -> str:
    size, unit = abs(amount), KINDS[measure.name].unit
    if unit == "score":
        return f"{_short(float(f'{size:.2g}'))} {'lower' if amount < 0 else 'higher'}"
    if unit == "share":
        return f"{min(100, 100 * size):.1f} points {'lower' if amount < 0 else 'higher'}"
    if amount >= 1:
        return f"{1 + amount:,.{1 if amount < 9 else 0}f} times as {'much' if unit == 'usd' else 'many'}"
    less = "less" if unit == "usd" else "fewer"
    return f"{size:,.{1 if size < 0.01 else 0}%} {less if amount < 0 else 'more'}"


def _short(number: float) -> str:
    return f"{number:,.0f}" if 100 <= abs(number) < 1e12 else f"{number:.3g}"


def headline(found: Mapping[str, Measure], held: int, compacted: int) -> str:
    """The answer to "does compaction save me money?", and what speaks against it."""
    if min(held, compacted) < LEAST_CONVERSATIONS:
        return (
            f"Too early to tell. {held:,} held-out and {compacted:,} compacted conversations have grown long "
            f"enough to compare, and a first estimate takes {LEAST_CONVERSATIONS} of each."
        )
    harms = [KINDS[name].harm for name, row in found.items() if is_better(row) is False and KINDS[name].harm]
    harmed = f" The compacted conversations {' and '.join(harms)}." if harms else ""
    return _of_costs(found["cost"], found["call_cost"]) + harmed


def _of_costs(whole: Measure, call: Measure) -> str:
    if whole.low is None or whole.high is None:
        return "Costs cannot be compared, since too many calls failed or have no price."
    if whole.verdict != "unclear":
        return f"With compaction, a long conversation cost {finding(whole)} (likely {likely_range(whole)})."
    if max(-whole.low, whole.high) < _NEGLIGIBLE_SHARE:
        return f"Compacted conversations cost about as much as held-out ones (likely {likely_range(whole)})."
    if call.verdict not in ("lower", "higher"):
        return f"Too early to tell. With compaction, a conversation may cost from {likely_range(whole)}."
    return (
        f"Call for call, compacted conversations cost {finding(call)} (likely {likely_range(call)}). "
        "For whole conversations, with any extra calls that they need, it is too early to tell."
    )


def outlook(found: Mapping[str, Measure], compared: int) -> str:
    """How many conversations it would take for the cost of whole ones to bear out that of like calls."""
    whole, call = found["cost"], found["call_cost"]
    if whole.verdict != "unclear" or call.verdict != "lower" or whole.low is None or whole.high is None:
        return ""
    margin = (math.log1p(whole.high) - math.log1p(max(whole.low, -0.999))) / 2
    needed = compared * (margin / math.log1p(change(call) or 0)) ** 2
    if needed < 1.5 * compared:
        return ""
    rounded = round(needed, 1 - len(str(int(needed))))
    return f"A saving of that size would show in whole conversations after roughly {rounded:,.0f} long ones."


class GroupCounts(Struct):
    """How many conversations are compared in each group, how many of them still run, and those left out."""

    held_out: int
    compacted: int
    running: int
    unmatched: int
    short: int


class MeasureWords(Struct):
    """A row of the comparison, as the command and the dashboard show it."""

    title: str
    held_out: str
    compacted: str
    finding: str
    range: str


class MeasureRow(Struct):
    """A row of the comparison. `low` and `high` bound the change."""

    name: str
    unit: str
    held_out: Decimal | None
    compacted: Decimal | None
    change: Decimal | None
    low: Decimal | None
    high: Decimal | None
    verdict: Verdict
    better: bool | None
    words: MeasureWords


class HoldoutReport(Struct):
    """The comparison of the two groups."""

    verdict: Verdict
    headline: str
    conversations: GroupCounts
    least_conversations: int
    measures: list[MeasureRow]
    notes: list[str]


def holdout_report(reader: Reader, scope: Scope, now_ms: int, *, is_on: bool) -> HoldoutReport | None:
    """The comparison for a period and its filters. None where there is no hold-out to speak of."""
    if scope.conversation is not None:
        return None
    sample = reader.holdout_sample(scope)
    return comparison(sample, now_ms) if is_on or sample.compared or sample.short else None


def comparison(sample: Sample, now_ms: int) -> HoldoutReport:
    groups = Groups(sample.compared)
    # While one group is empty nothing is matched, but the other's size is still worth knowing.
    is_one_sided = len({run.group for run in sample.compared}) == 1
    sizes = Counter(run.group for run in (sample.compared if is_one_sided else groups.both))
    held, compacted = sizes["held_out"], sizes["compacted"]
    found = {measure.name: measure for measure in measures(groups)}
    last_calls_ms = (max(run.last_answered_ms, run.last_failed_ms) for run in groups.both)
    counts = GroupCounts(
        held_out=held,
        compacted=compacted,
        running=sum(now_ms - last_ms < _RUNNING_MS for last_ms in last_calls_ms),
        unmatched=len(sample.compared) - held - compacted,
        short=sample.short,
    )
    is_early = min(held, compacted) < LEAST_CONVERSATIONS
    notes = [*_of_those_left_out(sample, counts)]
    if not is_early:
        notes = [outlook(found, held + compacted), *notes, *_of_those_compared(groups, counts)]
    return HoldoutReport(
        verdict="too_early" if is_early else found["cost"].verdict,
        headline=headline(found, held, compacted),
        conversations=counts,
        least_conversations=LEAST_CONVERSATIONS,
        measures=list(map(_row, found.values())),
        notes=list(filter(None, notes)),
    )


def _row(measure: Measure) -> MeasureRow:
    kind = KINDS[measure.name]
    held, compacted, difference, low, high = (
        None if value is None else Decimal(f"{value:.9g}")
        for value in (measure.held_out, measure.compacted, change(measure), measure.low, measure.high)
    )
    words = MeasureWords(
        title=kind.title,
        held_out=figure(measure, measure.held_out),
        compacted=figure(measure, measure.compacted),
        finding=finding(measure),
        range=likely_range(measure),
    )
    better = is_better(measure)
    return MeasureRow(
        measure.name, kind.unit, held, compacted, difference, low, high, measure.verdict, better, words
    )


def _of_those_left_out(sample: Sample, counts: GroupCounts) -> Iterator[str]:
    if sample.short:
        spent_nanos = sample.short_nanos + sum(run.cost_nanos for run in sample.compared)
        part = f", with {sample.short_nanos / spent_nanos:.0%} of the spend" if spent_nanos else ""
        yield f"Left out as too short to be compacted: {counted(sample.short, 'conversation')}{part}."
    if counts.unmatched:
        yield (
            f"Left out while the other group has none from the same holdout_share: "
            f"{counted(counts.unmatched, 'long conversation')}."
        )


def _of_those_compared(groups: Groups, counts: GroupCounts) -> Iterator[str]:
    yield (
        "A comparable call goes to the same model with a history as long. Costs include Pleat's summaries. "
        "A likely range holds the true figure in about 19 cases of 20, or more."
    )
    if counts.running:
        yield f"Still running, and counted so far: {counted(counts.running, 'conversation')}."
    if unpriced := sum(run.unpriced_calls for run in groups.both):
        remedy = "see pleat check MODEL" if groups.lacks_prices() else "the ranges allow for that"
        yield f"Without a known price: {counted(unpriced, 'call')}; {remedy}."
    if estimated := sum(run.estimated_calls for run in groups.both):
        yield f"With estimated usage or a stand-in price: {counted(estimated, 'call')}."
    if on_plans := sum(run.subscription_calls for run in groups.both):
        yield f"On a subscription, and counted at list prices: {counted(on_plans, 'call')}."
