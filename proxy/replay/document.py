"""The public form of a replay: both bills of what was played, and the figures of each agent and project."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath, PurePosixPath, PureWindowsPath

from proxy.jsonio import JsonObject
from proxy.ledger.money import usd
from proxy.replay.logs.reader import LoggedCall
from proxy.replay.player import PlayedStretch, api_of
from proxy.replay.sample import Stretch, estimate_saving
from proxy.replay.survey import Survey
from proxy.reports.periods import iso
from proxy.settings import Threshold
from proxy.store import FOREVER_MS, Scope

_COMPACTION_FIELDS = ("turn", "method", "reason", "tokens_before", "tokens_after")
_COUNTS = (
    *("uncached_tokens", "cache_read_tokens", "cache_write_tokens", "long_cache_write_tokens"),
    *("output_tokens", "reasoning_tokens", "web_searches"),
)
_LEAST_REUSED = 10


def replay_document(
    survey: Survey,
    stretches: Sequence[Stretch],
    by_threshold: Mapping[Threshold, Sequence[PlayedStretch]],
    period: Scope,
    tokenizer: str,
) -> JsonObject:
    """The first threshold gives the figures at the top."""
    calls = [call for call in survey.calls if call.counted]
    groups = [_GroupFigures(survey, stretches, played) for played in by_threshold.values()]
    results = [
        {"threshold": str(threshold), **bills(played), "recorded": figures.total(calls) if calls else None}
        for (threshold, played), figures in zip(by_threshold.items(), groups, strict=True)
    ]
    return {
        "provider": "simulated",
        "tokenizer": tokenizer,
        "since": iso(period.since_ms) if period.since_ms else None,
        "until": iso(period.until_ms) if period.until_ms < FOREVER_MS else None,
        "found": _found(survey),
        "sample": {"stretches": len(stretches), "played": len(groups[0].sample)},
        "totals": results[0]["recorded"],
        "agents": groups[0].by_agent(calls),
        "read_in_part": [
            {"agent": omission.agent or None, "file": str(path), "problem": problem}
            | {"count": omission.count, "first": omission.first.where or None}
            for path, omissions in survey.found.omissions.items()
            for problem, omission in omissions.items()
        ],
        "notes": survey.notes,
        "results": results,
    }


def bills(plays: Sequence[PlayedStretch]) -> JsonObject:
    """Both bills of each stretch that was played, and of all: agents' in order of time, then saved ones."""
    logged = [play for play in plays if play.calls and not play.stretch.saved]
    logged.sort(key=lambda play: play.stretch.calls[0].at_seconds)
    files = [play.stretch.calls[0].file for play in logged]
    in_file, numbers, rows = Counter(files), Counter[object](), []
    for play, file in zip(logged, files, strict=True):
        numbers[file] += 1
        rows.append(_row(f"{file.path.name}#{numbers[file]}" if in_file[file] > 1 else file.path.name, play))
    rows += (_row(play.stretch.saved.name, play) for play in plays if play.stretch.saved)
    return {"totals": _compared(plays), "logs": rows}


def _row(name: str, play: PlayedStretch) -> JsonObject:
    first = play.stretch.calls[0]
    timed = not first.saved or bool(first.saved.seconds)
    checkpoints = [{field: getattr(made, field) for field in _COMPACTION_FIELDS} for made in play.compactions]
    about = {"log": name, "model": first.model, "api": api_of(first), "timed": timed}
    return about | _compared([play]) | {"checkpoints": checkpoints}


def _compared(plays: Sequence[PlayedStretch]) -> JsonObject:
    calls = [played for play in plays for played in play.calls]
    errors = [played.error for played in calls if played.error]
    direct_nanos = _nanos(played.call for played in calls)
    pleat_nanos = sum(played.cost_nanos for played in calls)
    reread_nanos = sum(played.reread_nanos for played in calls)
    summaries = [usage for played in calls for usage in played.summaries]
    figures: JsonObject = {
        "calls": len(calls),
        "failed_calls": len(errors),
        "first_error": errors[0] if errors else None,
        "summary_calls": len(summaries),
        "compactions": sum(len(play.compactions) for play in plays),
        "direct_usd": usd(direct_nanos),
        "pleat_usd": usd(pleat_nanos),
        "summary_usd": usd(sum(played.summary_nanos for played in calls)),
        # A call that failed cost nothing, which must not pass for a saving.
        "saved_usd": None if errors else usd(direct_nanos - pleat_nanos),
        "bill_ratio": None if errors else _share(pleat_nanos, direct_nanos),
        "rereads": sum(1 for played in calls if played.reuse.reread_tokens),
        "reread_usd": usd(reread_nanos),
        "net_saved_usd": None if errors else usd(direct_nanos - pleat_nanos - reread_nanos),
        "net_saved_share": None
        if errors
        else _share(direct_nanos - pleat_nanos - reread_nanos, direct_nanos),
    }
    for side, prompts, own_calls in (
        ("direct", [played.call.usage for played in calls], []),
        ("pleat", [played.usage for played in calls], summaries),
    ):
        input_tokens = sum(usage.input_tokens for usage in prompts + own_calls)
        cached_tokens = sum(usage.cache_read_tokens for usage in prompts + own_calls)
        figures[f"{side}_input_tokens"] = input_tokens
        figures[f"{side}_cache_hit_rate"] = _share(cached_tokens, input_tokens)
        figures[f"{side}_largest_prompt_tokens"] = max((usage.input_tokens for usage in prompts), default=0)
    reuses = [played.reuse for played in calls]
    names, lines = sum(reuse.names for reuse in reuses), sum(reuse.lines for reuse in reuses)
    return figures | {
        "names_reused": names,
        "names_in_view": _share(sum(reuse.names_in_view for reuse in reuses), names),
        "lines_reused": lines,
        "lines_in_view": _share(sum(reuse.lines_in_view for reuse in reuses), lines),
    }


class _GroupFigures:
    """The figures of any group of agents' calls, under one threshold."""

    def __init__(self, survey: Survey, stretches: Sequence[Stretch], plays: Sequence[PlayedStretch]) -> None:
        self.sample = [play for play in plays if not play.stretch.saved]
        self._omissions = survey.found.omissions
        calls = [played for play in self.sample for played in play.calls]
        saved_nanos = {played.call: played.saved_nanos for played in calls}
        net_nanos = {played.call: played.saved_nanos - played.reread_nanos for played in calls}
        unreached = {call for play in self.sample for call in play.unreached}
        self._saving = estimate_saving(stretches, len(self.sample), saved_nanos, unreached)
        self._net = estimate_saving(stretches, len(self.sample), net_nanos, unreached)
        self._failed = {played.call for played in calls if played.error}
        self._by_first_call = {play.calls[0].call: play for play in self.sample if play.calls}

    def total(self, calls: Sequence[LoggedCall]) -> JsonObject:
        return self._of(calls, bool(self._omissions))

    def by_agent(self, calls: Sequence[LoggedCall]) -> list[JsonObject]:
        flawed = {omission.agent for in_file in self._omissions.values() for omission in in_file.values()}
        return _dearest_first(
            {name: getattr(own[0].file.reader, name) for name in ("agent", "title", "command", "own_setup")}
            | self._of(own, own[0].file.reader.agent in flawed)
            | {"projects": self._by_project(own)}
            for own in _grouped(calls, lambda call: call.file.reader.agent)
        )

    def _by_project(self, calls: Sequence[LoggedCall]) -> list[JsonObject]:
        folders = {project: _folder(project) for project in {call.project for call in calls}}
        return _dearest_first(
            {"project": own[0].project}
            | self._of(own, any(call.file.path in self._omissions for call in own))
            for own in _grouped(calls, lambda call: folders[call.project])
        )

    def _of(self, calls: Sequence[LoggedCall], is_flawed: bool) -> JsonObject:
        priced = [call for call in calls if call.price]
        return {
            "sessions": len({call.thread[:2] for call in calls}),
            "calls": len(calls),
            "unpriced_calls": len(calls) - len(priced),
            **{name: sum(getattr(call.usage, name) for call in calls) for name in _COUNTS},
            "recorded_usd": usd(_nanos(priced)) if priced else None,
            **self._saved(priced, is_flawed),
        }

    def _saved(self, calls: Sequence[LoggedCall], is_flawed: bool) -> JsonObject:
        net, nanos = self._net, _nanos(calls)
        sample = _compared([self._by_first_call[call] for call in calls if call in self._by_first_call])
        is_known = nanos and self._is_known(calls)
        figures: JsonObject = {}
        for prefix, saving in (("", self._saving), ("net_", net)):
            saved, margin = saving.saved_nanos(calls), saving.margin_nanos(calls)
            figures[f"{prefix}saved_usd"] = usd(saved) if is_known else None
            figures[f"{prefix}saved_share"] = _share(saved, nanos) if is_known else None
            figures[f"{prefix}margin_usd"] = usd(margin) if is_known and margin is not None else None
        return figures | {
            "sample_too_small": net.is_too_uncertain(calls),
            "played_usd": usd(_nanos(call for call in calls if call in net.played_nanos)),
            "estimated_usd": usd(_nanos(call for call in calls if call in net.unplayed_weights)),
            "unmatched_usd": usd(_nanos(filter(self._is_unmatched, calls))),
            "read_in_part": is_flawed,
            "compactions": sample["compactions"],
            "rereads": sample["rereads"],
            "failed_calls": sample["failed_calls"],
            # Of a handful, one more or less would read as 0% or 100%.
            "names_in_view": sample["names_in_view"] if sample["names_reused"] >= _LEAST_REUSED else None,
            "lines_in_view": sample["lines_in_view"] if sample["lines_reused"] >= _LEAST_REUSED else None,
        }

    def _is_unmatched(self, call: LoggedCall) -> bool:
        return not (call.aside or call in self._net.played_nanos or call in self._net.unplayed_weights)

    def _is_known(self, calls: Sequence[LoggedCall]) -> bool:
        """Whether these calls have a saving to give. One session that cannot be replayed hides no other's.

        To find no saving in a part of a session says nothing of the rest, so that takes a whole one.
        """
        is_mostly_replayed = is_whole = False
        for session in _grouped(calls, lambda call: call.session):
            if self._failed.isdisjoint(session):
                unmatched_nanos = _nanos(filter(self._is_unmatched, session))
                is_mostly_replayed |= 2 * unmatched_nanos <= _nanos(session)
                is_whole |= not unmatched_nanos and not any(
                    call.file.path in self._omissions for call in session
                )
        if self._net.saved_nanos(calls):
            return is_mostly_replayed
        return is_whole and not self._net.weight_of(calls)


def _folder(project: str) -> PurePath:
    """A project's folder, which on Windows is the same in any letter case and with either slash."""
    on_windows = PureWindowsPath(project.removeprefix("\\\\?\\"))
    return on_windows if on_windows.drive else PurePosixPath(project)


def _found(survey: Survey) -> JsonObject:
    found = survey.found
    return {
        "looked_in": [
            {"agent": reader.agent, "title": reader.title, "folder": str(folder)}
            | {
                "logs": sum(
                    1 for file in found.files if file.reader is reader and file.path.is_relative_to(folder)
                )
            }
            for reader, folder in found.looked_in
        ],
        "logs": len(found.files),
        "bytes": sum(file.size_bytes for file in found.files),
        "older_logs": found.older_files,
        "unfinished_logs": survey.unfinished_files,
        "saved_conversations": len({call.saved for call in survey.saved_calls}),
    }


def _nanos(calls: Iterable[LoggedCall]) -> int:
    return sum(call.cost_nanos for call in calls)


def _share(part: int, whole: int) -> float | None:
    return round(part / whole, 4) if whole else None


def _grouped(calls: Iterable[LoggedCall], key: Callable[[LoggedCall], Hashable]) -> list[list[LoggedCall]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return list(groups.values())


def _dearest_first(rows: Iterable[JsonObject]) -> list[JsonObject]:
    return sorted(rows, key=lambda row: -(row["recorded_usd"] or 0))
