"""All of `pleat replay`: agents' own logs and other saved conversations, found or named, in one document."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from proxy.errors import UserError
from proxy.jsonio import JsonObject
from proxy.replay.comparison import Pair, result
from proxy.replay.inputs import Inputs, gather
from proxy.replay.logs.saved import read_logs
from proxy.replay.pricing import SimulatedPricing
from proxy.replay.recorded.costs import price_calls
from proxy.replay.recorded.document import Sums, read_in_part
from proxy.replay.recorded.estimate import savings
from proxy.replay.recorded.finding import readers_named
from proxy.replay.recorded.playback import Played
from proxy.replay.recorded.run import Progress, TimeLimit, play_sample, survey_period
from proxy.replay.recorded.stretches import in_sample_order
from proxy.replay.recorded.survey import Survey, SurveyedCall
from proxy.replay.replay import DEFAULT_MODEL, checked_pricing, play_saved, priced_log, variants_of
from proxy.reports.periods import iso
from proxy.settings import Settings, Threshold
from proxy.store import FOREVER_MS, Scope


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked for, and whose logs to look for."""

    home: Path
    environ: Mapping[str, str] = field(default_factory=dict)
    paths: Sequence[Path] = ()
    agents: Sequence[str] = ()
    period: Scope = field(default_factory=Scope)
    thresholds: Sequence[Threshold] = ()
    model: str = ""
    time_limit_seconds: float = math.inf


@dataclass(frozen=True)
class Prepared:
    """The logs, found, read once and priced."""

    request: Request
    limit: TimeLimit
    variants: list[Settings]
    pricing: SimulatedPricing
    inputs: Inputs
    surveyed: Survey
    notes: list[str]


def prepare(request: Request, settings: Settings, progress: Progress = lambda *_: None) -> Prepared:
    """Blocks for a while, so it runs before the event loop, where Ctrl-C would wait. Raises UserError."""
    limit, period = TimeLimit(time.monotonic(), request.time_limit_seconds), request.period
    progress("Looking for logs", 0)
    readers = readers_named(request.agents)
    inputs = gather(request.paths, readers, period.since_ms / 1000, request.home, request.environ)
    pricing = checked_pricing(settings, request.model)
    surveyed = survey_period(inputs.found.files, period, limit, progress)
    _take_named_logs_without_usage(request.paths, inputs, surveyed)
    for call in surveyed.calls if request.model else ():
        call.model = request.model
    names_only_files = bool(request.paths) and not any(path.is_dir() for path in request.paths)
    notes = price_calls(surveyed.calls, pricing, DEFAULT_MODEL if names_only_files else "")
    inputs.saved = [priced_log(log, request.model, pricing) for log in inputs.saved]
    notes += [*_output_notes(surveyed.calls), *inputs.notes]
    notes += [f"{log.name}: {note}" for log in inputs.saved for note in log.notes]
    return Prepared(
        request, limit, variants_of(settings, request.thresholds), pricing, inputs, surveyed, notes
    )


async def replay_logs(prepared: Prepared, progress: Progress = lambda *_: None) -> JsonObject:
    inputs, surveyed, variants = prepared.inputs, prepared.surveyed, prepared.variants
    pricing, period = prepared.pricing, prepared.request.period
    stretches = in_sample_order(surveyed.calls, surveyed.forks)
    played = await play_sample(stretches, variants, pricing, prepared.limit, progress)
    total, done = (1 + len(variants)) * sum(len(log.replies) for log in inputs.saved), count(1)
    saved = await play_saved(
        inputs.saved, variants, pricing, lambda: progress("Replaying", next(done) / total)
    )

    calls, flaws = [call for call in surveyed.calls if call.counted], inputs.found.flaws + surveyed.flaws
    sums = [Sums(plays, savings(stretches, plays), flaws) for plays in played]
    results = [
        result(variant, [*_pairs(plays), *pairs]) | {"recorded": figures.total(calls) if calls else None}
        for variant, plays, pairs, figures in zip(variants, played, saved, sums, strict=True)
    ]
    return {
        "provider": "simulated",
        "tokenizer": pricing.tokenizer.name,
        "since": iso(period.since_ms) if period.since_ms else None,
        "until": iso(period.until_ms) if period.until_ms < FOREVER_MS else None,
        "found": _found(inputs, surveyed),
        "sample": {"stretches": len(stretches), "played": len(played[0])},
        "totals": results[0]["recorded"],
        "agents": sums[0].by_agent(calls),
        "read_in_part": read_in_part(flaws),
        "notes": prepared.notes,
        "results": results,
    }


def _take_named_logs_without_usage(paths: Sequence[Path], inputs: Inputs, surveyed: Survey) -> None:
    """A file in an agent's form whose replies have no usage can still be played as a saved conversation."""
    flawed = {flaw.path for flaw in surveyed.flaws}
    for file in surveyed.empty_files:
        if file.path in flawed and (file.path in paths or file.path.parent in paths):
            with suppress(UserError):
                inputs.saved += read_logs(file.path)
                inputs.found.files.remove(file)
                surveyed.flaws = [flaw for flaw in surveyed.flaws if flaw.path != file.path]


def _pairs(plays: Sequence[Played]) -> list[Pair]:
    plays = sorted((one for one in plays if one.saved_nanos), key=lambda one: one.stretch.calls[0].at_seconds)
    firsts = [one.stretch.calls[0] for one in plays]
    in_file, numbers = Counter(call.file for call in firsts), Counter[object]()
    pairs = []
    for one, first in zip(plays, firsts, strict=True):
        numbers[first.file] += 1
        name = first.file.path.name + (f"#{numbers[first.file]}" if in_file[first.file] > 1 else "")
        pairs.append(Pair(name, first.model, one.api, True, one.recorded, one.proxied))
    return pairs


def _found(inputs: Inputs, surveyed: Survey) -> JsonObject:
    found = inputs.found
    return {
        "looked_in": [
            {"agent": reader.agent, "title": reader.title, "folder": str(folder)}
            | {
                "logs": sum(
                    file.reader is reader and file.path.is_relative_to(folder) for file in found.files
                )
            }
            for reader, folder in found.looked_in
        ],
        "logs": len(found.files),
        "bytes": sum(file.size_bytes for file in found.files),
        "older_logs": found.older_files,
        "unfinished_logs": len(surveyed.unfinished_files),
        "saved_conversations": len(inputs.saved),
    }


def _output_notes(calls: Sequence[SurveyedCall]) -> list[str]:
    short = sum(call.output_is_short and call.counted for call in calls)
    note = f"For {short:,} of the calls the log lacks the output's final count, so they cost more."
    return [note] if short else []
