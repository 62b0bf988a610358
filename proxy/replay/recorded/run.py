"""Survey agents' logs, and play as much of them as there is time for."""

import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from proxy.replay.offline import offline_proxy
from proxy.replay.pricing import SimulatedPricing
from proxy.replay.recorded.finding import LogFile
from proxy.replay.recorded.playback import Played, RecordedPlayback
from proxy.replay.recorded.stretches import Stretch, steps_of
from proxy.replay.recorded.survey import Survey, survey
from proxy.settings import Settings
from proxy.store import Scope

Progress = Callable[[str, float], None]
"""Is told what is being done, and the share of it that is done."""

LEAD_SECONDS = 86_400
"""Calls this long before the period are played too, if they lead up to calls in it."""
_READING_SHARE = 0.5
_STARTING_SHARE = 0.8


@dataclass(frozen=True)
class TimeLimit:
    """How long a replay may take. Its moments are on the monotonic clock."""

    start: float
    seconds: float

    @property
    def stop_reading(self) -> float:
        return self.start + _READING_SHARE * self.seconds

    @property
    def stop_starting(self) -> float:
        """The stretch that is under way has the rest to finish in. To drop it would favour short ones."""
        return self.start + _STARTING_SHARE * self.seconds

    @property
    def end(self) -> float:
        return self.start + self.seconds


def survey_period(files: Sequence[LogFile], period: Scope, limit: TimeLimit, progress: Progress) -> Survey:
    total_bytes, done_bytes = sum(file.size_bytes for file in files), 0
    doing = f"Reading {len(files):,} log{'s' * (len(files) != 1)}, {total_bytes / 1e6:,.1f} MB"

    def on_file(file: LogFile) -> None:
        nonlocal done_bytes
        done_bytes += file.size_bytes
        progress(doing, done_bytes / max(1, total_bytes))

    progress(doing, 0)
    since_seconds, until_seconds = period.since_ms / 1000, period.until_ms / 1000
    lead_seconds = max(0, since_seconds - LEAD_SECONDS)
    surveyed = survey(files, lead_seconds, limit.stop_reading, on_file)
    surveyed.calls = [call for call in surveyed.calls if lead_seconds <= call.at_seconds < until_seconds]
    for call in surveyed.calls:
        call.counted = call.at_seconds >= since_seconds
    return surveyed


async def play_sample(
    stretches: Sequence[Stretch],
    variants: Sequence[Settings],
    pricing: SimulatedPricing,
    limit: TimeLimit,
    progress: Progress,
) -> list[list[Played]]:
    """For each variant of the settings, the same stretches from the start of the list, as played."""
    total_calls, done_calls = len(variants) * sum(len(stretch.calls) for stretch in stretches), 0
    start = time.monotonic()

    def on_call() -> None:
        nonlocal done_calls
        done_calls += 1
        progress("Replaying", max(done_calls / total_calls, (time.monotonic() - start) / (limit.end - start)))

    playback = RecordedPlayback(variants[0], pricing, on_call)
    played: list[list[Played]] = [[] for _ in variants]
    if not stretches:
        return played
    async with playback.provider as provider, AsyncExitStack() as stack:
        offline = (offline_proxy(variant, provider.url, playback.clock) for variant in variants)
        proxies = [await stack.enter_async_context(one) for one in offline]
        for stretch in stretches:
            if (steps := steps_of(stretch, limit.end)) is None:
                break
            for at, proxy in enumerate(proxies):
                now = time.monotonic()
                deadline = now + (limit.end - now) / (len(proxies) - at)
                played[at].append(await playback.play(stretch, steps, proxy, deadline))
            if time.monotonic() > limit.stop_starting:
                break
    return played
