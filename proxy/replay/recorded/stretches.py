"""Group calls into stretches, which can be played apart from one another, and draw a sample of those."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.replay.logs.reader import History, RecordedCall, Wanted
from proxy.replay.recorded.survey import SurveyedCall, Thread, read_safely, shuffled

_FRESH_START_SHARE = 0.5
"""Of the prompt before. A smaller prompt begins a new history, as after the agent's own compaction."""
_QUIET_TOKENS = 16_000
"""About how far a history grows before compacting it can pay. Only the sample's precision rests on it."""
_LEAST_WEIGHT_SHARE = 0.02
"""Of a call's cost, so that every stretch has a chance to be drawn."""


@dataclass(eq=False)
class Stretch:
    """A history's calls from its start to the agent's own compaction, with those of its forks, in order."""

    calls: list[SurveyedCall] = field(default_factory=list)
    weight: float = 0
    """The sum of its calls' weights."""

    @property
    def priority(self) -> float:
        """Its place in a sample, in which each stretch's chance goes by its weight."""
        return self.weight / shuffled(self.calls[0].id)

    def weights(self) -> list[float]:
        """For each call, about what it paid for old turns: the part of a cost that Pleat can save."""
        quiet_tokens = min(call.usage.input_tokens for call in self.calls) + _QUIET_TOKENS
        shares = (1 - quiet_tokens / max(1, call.usage.input_tokens) for call in self.calls)
        return [
            (call.cost_nanos or 0) * call.counted * max(share, _LEAST_WEIGHT_SHARE)
            for call, share in zip(self.calls, shares, strict=True)
        ]


class Step(NamedTuple):
    """A call with its history, which ends in its reply."""

    call: SurveyedCall
    history: History


def in_sample_order(calls: Sequence[SurveyedCall], forks: Mapping[Thread, Thread]) -> list[Stretch]:
    """The stretches that cost something in the period. Any number from the start of the list is a sample.

    `calls` are in order of time.
    """
    by_thread: dict[Thread, list[tuple[SurveyedCall, Stretch]]] = defaultdict(list)
    stretches: list[Stretch] = []
    for call in calls:
        if call.aside or call.cost_nanos is None:
            continue
        earlier = by_thread[call.thread]
        before = earlier or by_thread[forks.get(call.thread, call.thread)]
        at = bisect_right(before, call.at_seconds, key=lambda pair: pair[0].at_seconds)
        if at and call.usage.input_tokens >= _FRESH_START_SHARE * before[at - 1][0].usage.input_tokens:
            stretch = before[at - 1][1]
        else:
            stretches.append(stretch := Stretch())
        stretch.calls.append(call)
        earlier.append((call, stretch))
    for stretch in stretches:
        stretch.weight = sum(stretch.weights())
    return sorted((one for one in stretches if one.weight), key=lambda one: -one.priority)


def steps_of(stretch: Stretch, deadline: float) -> list[Step] | None:
    """Read a stretch's histories from its files. Calls that have none are left out.

    None if that takes until the deadline, which is on the monotonic clock.
    """
    histories: dict[SurveyedCall, History] = {}
    for file in dict.fromkeys(call.file for call in stretch.calls):
        missing = {call.id: call for call in stretch.calls if call.file is file}
        wanted = Wanted(stretch.calls[0].at_seconds, {call.thread.session for call in missing.values()})
        for found in read_safely(file, wanted):
            if time.monotonic() > deadline:
                return None
            if isinstance(found, RecordedCall) and (call := missing.pop(found.id, None)):
                if found.history and found.history.before:
                    histories[call] = found.history
                if not missing:
                    break
    return [Step(call, histories[call]) for call in stretch.calls if call in histories]
