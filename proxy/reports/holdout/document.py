"""The hold-out's part of a report."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from msgspec import Struct

from proxy.reports.holdout import wording
from proxy.reports.holdout.measures import LEAST_CONVERSATIONS, Groups, Measure, Verdict, measures
from proxy.reports.holdout.wording import KINDS, counted
from proxy.store import Reader, Sample, Scope

_RUNNING_MS = 60 * 60 * 1000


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
        notes = [wording.outlook(found, held + compacted), *notes, *_of_those_compared(groups, counts)]
    return HoldoutReport(
        verdict="too_early" if is_early else found["cost"].verdict,
        headline=wording.headline(found, held, compacted),
        conversations=counts,
        least_conversations=LEAST_CONVERSATIONS,
        measures=list(map(_row, found.values())),
        notes=list(filter(None, notes)),
    )


def _row(measure: Measure) -> MeasureRow:
    kind = KINDS[measure.name]
    held, compacted, difference, low, high = (
        None if value is None else Decimal(f"{value:.9g}")
        for value in (measure.held_out, measure.compacted, wording.change(measure), measure.low, measure.high)
    )
    words = MeasureWords(
        title=kind.title,
        held_out=wording.figure(measure, measure.held_out),
        compacted=wording.figure(measure, measure.compacted),
        finding=wording.finding(measure),
        range=wording.likely_range(measure),
    )
    better = wording.is_better(measure)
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
