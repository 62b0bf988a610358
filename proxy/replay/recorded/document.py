"""The public form of a replay of agents' logs: sums for each agent and project, and what was not read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from proxy.jsonio import JsonObject
from proxy.replay.comparison import share
from proxy.replay.logs.reader import RecordedUsage
from proxy.replay.playback import PlaybackTotals
from proxy.replay.recorded.estimate import Savings
from proxy.replay.recorded.finding import Flaw
from proxy.replay.recorded.playback import Played
from proxy.replay.recorded.survey import SurveyedCall
from proxy.spend.money import usd

_Key = TypeVar("_Key")
_COUNTS = [one.name for one in fields(RecordedUsage)]
_LEAST_REUSED = 10


class Sums:
    """The figures of any group of calls, under one threshold."""

    def __init__(self, played: Sequence[Played], savings: Savings, flaws: Sequence[Flaw]) -> None:
        self._savings, self._flawed = savings, {flaw.path for flaw in flaws}
        self._flawed_agents = {flaw.agent for flaw in flaws}
        self._played = {next(iter(one.saved_nanos)): one for one in played if one.saved_nanos}

    def total(self, calls: Sequence[SurveyedCall]) -> JsonObject:
        return self._of(calls, bool(self._flawed))

    def by_agent(self, calls: Sequence[SurveyedCall]) -> list[JsonObject]:
        return _dearest_first(
            {name: getattr(own[0].file.reader, name) for name in ("agent", "title", "command", "own_setup")}
            | self._of(own, agent in self._flawed_agents)
            | {"projects": self._by_project(own)}
            for agent, own in _grouped(calls, lambda call: call.thread.agent).items()
        )

    def _by_project(self, calls: Sequence[SurveyedCall]) -> list[JsonObject]:
        groups = _grouped(calls, lambda call: call.project)
        return _dearest_first(
            {"project": project} | self._of(own, any(call.file.path in self._flawed for call in own))
            for project, own in groups.items()
        )

    def _of(self, calls: Sequence[SurveyedCall], is_flawed: bool) -> JsonObject:
        priced = [call for call in calls if call.cost_nanos is not None]
        return {
            "sessions": len({call.thread[:2] for call in calls}),
            "calls": len(calls),
            "unpriced_calls": len(calls) - len(priced),
            **{name: sum(getattr(call.usage, name) for call in calls) for name in _COUNTS},
            "recorded_usd": usd(_nanos(priced)) if priced else None,
            **self._saving(priced, is_flawed),
        }

    def _saving(self, calls: Sequence[SurveyedCall], is_flawed: bool) -> JsonObject:
        savings, nanos = self._savings, _nanos(calls)
        played = [call for call in calls if call in savings.played_nanos]
        unplayed = [call for call in calls if call in savings.unplayed_weights]
        stretches = [self._played[call] for call in played if call in self._played]
        recorded = PlaybackTotals.of(one.recorded for one in stretches)
        proxied = PlaybackTotals.of(one.proxied for one in stretches)
        weight = sum(savings.unplayed_weights[call] for call in unplayed)
        saved = sum(savings.played_nanos[call] for call in played) + round(weight * savings.rate.value)
        margin = None if savings.rate.margin is None else round(weight * savings.rate.margin)
        unmatched = _nanos(call for call in calls if not call.aside) - _nanos(played) - _nanos(unplayed)
        compared = _nanos(played) + (_nanos(unplayed) if savings.rate.value else 0)
        # To find no saving in what was understood says nothing of the rest.
        has_gaps = is_flawed or compared < _nanos(call for call in calls if not call.aside)
        is_known = (
            bool(nanos) and not proxied.failed_calls and unmatched <= compared and (saved > 0 or not has_gaps)
        )
        return {
            "saved_usd": usd(saved) if is_known else None,
            "saved_share": share(saved, nanos) if is_known else None,
            "margin_usd": usd(margin) if is_known and weight and margin is not None else None,
            "played_usd": usd(_nanos(played)),
            "estimated_usd": usd(_nanos(unplayed)),
            "unmatched_usd": usd(unmatched),
            "read_in_part": is_flawed,
            "compactions": len(proxied.compactions),
            "failed_calls": proxied.failed_calls,
            "names_in_view": _in_view(proxied.names, recorded.names),
            "lines_in_view": _in_view(proxied.lines, recorded.lines),
        }


def read_in_part(flaws: Iterable[Flaw]) -> list[JsonObject]:
    """A row for each file and kind of problem."""
    counts: Counter[tuple[str, Path, str]] = Counter()
    first: dict[tuple[str, Path, str], str] = {}
    for flaw in flaws:
        counts[key := (flaw.agent, flaw.path, flaw.unread.problem)] += 1
        first.setdefault(key, flaw.unread.where)
    return [
        {"agent": agent or None, "file": str(path), "problem": problem, "count": count}
        | {"first": first[agent, path, problem] or None}
        for (agent, path, problem), count in counts.items()
    ]


def _nanos(calls: Iterable[SurveyedCall]) -> int:
    return sum(call.cost_nanos or 0 for call in calls)


def _grouped(
    calls: Iterable[SurveyedCall], key: Callable[[SurveyedCall], _Key]
) -> dict[_Key, list[SurveyedCall]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return groups


def _in_view(shown: int, reused: int) -> float | None:
    """None for a handful, where one line more or less would read as 0% or 100%."""
    return share(shown, reused) if reused >= _LEAST_REUSED else None


def _dearest_first(rows: Iterable[JsonObject]) -> list[JsonObject]:
    return sorted(rows, key=lambda row: -(row["recorded_usd"] or 0))
