"""A whole replay: find the logs, survey them, play as much as there is time for, and add up the figures."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from proxy.errors import UserError
from proxy.history.tokens import Tokenizer
from proxy.jsonio import JsonObject
from proxy.replay.document import replay_document
from proxy.replay.finding import find_logs
from proxy.replay.offline import FindPrice, OfflineProxy, load_prices, load_tokenizer, offline_proxy
from proxy.replay.player import PlayedStretch, Player
from proxy.replay.sample import in_sample_order, saved_stretches
from proxy.replay.survey import Progress, price_calls, read_histories, survey
from proxy.settings import Settings, Threshold
from proxy.store import Scope
from proxy.upstream.prices import Price

_READING_SHARE = 0.5
"""Of the time limit."""
_STARTING_SHARE = 0.8
"""The stretch that is then under way has the rest to finish in. To drop it would favour short ones."""


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    """What the user asked for, and whose logs to look for."""

    home: Path
    environ: Mapping[str, str] = field(default_factory=dict)
    paths: Sequence[Path] = ()
    agents: Sequence[str] = ()
    period: Scope = field(default_factory=Scope)
    thresholds: Sequence[Threshold] = ()
    model: str = ""
    time_limit_seconds: float = math.inf


class Replay:
    """One replay. Making it reads the logs, which blocks, so it is made outside the event loop."""

    def __init__(
        self, options: ReplayOptions, settings: Settings, progress: Progress = lambda *_: None
    ) -> None:
        """Raises UserError."""
        self._options, self._settings, self._progress = options, settings, progress
        self._start, self._done_calls = time.monotonic(), 0
        progress("Looking for logs", 0)
        since_seconds = options.period.since_ms / 1000
        found = find_logs(options.paths, options.agents, since_seconds, options.home, options.environ)
        find_price = load_prices(settings)
        has_own_summarizer = settings.summarizer.lower() not in ("same", "none")
        self._summarizer_price = _own_price(find_price, settings.summarizer) if has_own_summarizer else None
        if options.model:
            _own_price(find_price, options.model)
        self._survey = survey(found, options.period, self._moment(_READING_SHARE), progress)
        names_only_files = bool(options.paths) and not any(map(os.path.isdir, options.paths))
        price_calls(self._survey, find_price, options.model, always=names_only_files)
        self._stretches = in_sample_order(self._survey.calls, self._survey.forks)
        self._has_work = bool(self._stretches or self._survey.saved_calls)
        self._tokenizer = load_tokenizer(settings) if self._has_work else Tokenizer()

    async def play(self) -> JsonObject:
        """Play the logs under each threshold, and return every figure."""
        thresholds = self._options.thresholds or [self._settings.threshold]
        player = Player(self._settings, self._tokenizer.count, self._count_call, self._summarizer_price)
        played: list[list[PlayedStretch]] = [[] for _ in thresholds]
        if self._has_work:
            async with player.provider as provider, AsyncExitStack() as stack:
                starting = (
                    offline_proxy(self._settings, provider.url, player.clock, threshold=t) for t in thresholds
                )
                proxies = [await stack.enter_async_context(proxy) for proxy in starting]
                await self._play_sample(player, proxies, played)
                await self._play_saved(player, proxies, played)
        by_threshold = dict(zip(thresholds, played, strict=True))
        return replay_document(
            self._survey, self._stretches, by_threshold, self._options.period, self._tokenizer.name
        )

    async def _play_sample(
        self, player: Player, proxies: Sequence[OfflineProxy], played: Sequence[list[PlayedStretch]]
    ) -> None:
        """Every proxy gets the same stretches, from the start of the list, and an equal share of the time."""
        end = self._moment(1)
        for number, stretch in enumerate(self._stretches):
            if (histories := read_histories(stretch, end)) is None:
                return
            calls = player.fit(stretch, histories)
            for at, proxy in enumerate(proxies):
                deadline = time.monotonic() + (end - time.monotonic()) / (len(proxies) - at)
                played[at].append(await player.play(stretch, calls, proxy, f"stretch-{number}", deadline))
            if time.monotonic() > self._moment(_STARTING_SHARE):
                return

    async def _play_saved(
        self, player: Player, proxies: Sequence[OfflineProxy], played: Sequence[list[PlayedStretch]]
    ) -> None:
        for number, stretch in enumerate(saved_stretches(self._survey.saved_calls)):
            calls = await player.give_usage(stretch)
            for at, proxy in enumerate(proxies):
                played[at].append(await player.play(stretch, calls, proxy, f"log-{number}"))

    def _moment(self, share: float) -> float:
        """When that share of the time limit is used up, on the monotonic clock."""
        return self._start + share * self._options.time_limit_seconds

    def _count_call(self) -> None:
        self._done_calls += 1
        plays, saved_calls = len(self._options.thresholds) or 1, len(self._survey.saved_calls)
        share = self._done_calls / (plays * len(self._survey.calls) + (plays + 1) * saved_calls)
        time_share = 0 if saved_calls else (time.monotonic() - self._start) / self._options.time_limit_seconds
        self._progress("Replaying", max(share, time_share))


def _own_price(find_price: FindPrice, model: str) -> Price:
    price = find_price(model, time.time(), "")
    if not price or price.stand_in:
        raise UserError(f"No price is known for {model!r}; name another model, or set one under [models].")
    return price
