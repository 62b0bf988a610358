"""Play finished conversations call by call: straight to the simulator, or through the proxy."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from proxy.compaction import CheckpointRecord
from proxy.compactor import SUMMARY_TASK_NAME
from proxy.replay.logs.saved import Log
from proxy.replay.offline import OfflineProxy
from proxy.replay.pricing import SimulatedPricing
from proxy.replay.reuse import Reused, reused_by
from proxy.settings import Settings
from proxy.simulator import Client, Received, Reply, Simulator
from proxy.spend.ledger import open_ledger


@dataclass
class PlaybackTotals:
    """What the provider saw of one play of a log, or of several."""

    calls: int = 0
    failed_calls: int = 0
    summary_calls: int = 0
    bill_nanos: int = 0
    summary_nanos: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    names: int = 0
    """How many of the names that replies reused were shown by their prompts. Likewise `lines`."""
    lines: int = 0
    largest_prompt_tokens: int = 0
    first_error: str = ""
    compactions: list[CheckpointRecord] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable["PlaybackTotals"]) -> "PlaybackTotals":
        combined = cls()
        for totals in parts:
            largest = max(combined.largest_prompt_tokens, totals.largest_prompt_tokens)
            error = combined.first_error or totals.first_error
            combined = cls(**{name: value + getattr(totals, name) for name, value in vars(combined).items()})
            combined.largest_prompt_tokens, combined.first_error = largest, error
        return combined


class Playback:
    """Plays logs. It owns the simulator, and the clock that both it and the proxy run on."""

    def __init__(
        self, settings: Settings, pricing: SimulatedPricing, start: float, on_call: Callable[[], None]
    ) -> None:
        self._settings, self._pricing, self._on_call = settings, pricing, on_call
        self.now = start
        self._plays = 0
        self._conversation = ""  # as the latest reply named it
        self._reused: dict[tuple[Log, int], Reused] = {}
        # Users' logs hold unanswered calls and other oddities that their providers evidently took.
        self.provider = Simulator(
            strict=False,
            cuts_replies=False,
            count=pricing.tokenizer.count,
            cache_seconds=settings.cache_lifetime_seconds,
            clock=self.clock,
        )

    def clock(self) -> float:
        return self.now

    async def direct(self, log: Log) -> PlaybackTotals:
        """Play a log straight to the simulator, with no window: the bill of the uncompacted conversation."""
        self.provider.window_tokens = None
        return await self._play(log, self.provider.url, {})

    async def through(self, proxy: OfflineProxy, log: Log, conversation: str = "") -> PlaybackTotals:
        """Play a log through the proxy, under a name or none. It must have been played directly before."""
        self.provider.window_tokens = self._settings.for_model(log.model).context_window
        headers = {"x-pleat-conversation": conversation} if conversation else {}
        totals = await self._play(log, f"{proxy.origin}/v1", headers)
        totals.compactions = await asyncio.to_thread(compactions_of, proxy.settings, self._conversation)
        return totals

    async def _play(self, log: Log, url: str, headers: dict[str, str]) -> PlaybackTotals:
        rates = self._pricing.price(log.model).base
        self.provider.bills_cache_writes = rates.cache_write > rates.input
        self._plays += 1
        totals = PlaybackTotals()
        # Each play has a key of its own, so that it finds nothing of an earlier one in the cache.
        async with Client(url, log.api, log.model, key=f"made-up-key-{self._plays}") as client:
            for at, pause_seconds in zip(log.replies, log.pauses_seconds(), strict=True):
                self.now += pause_seconds
                self._reply_with(log, at)
                answer = await client.send(log.messages[:at], log.tools, headers=headers)
                self._conversation = answer.headers.get("x-pleat-conversation", self._conversation)
                await summaries_written()
                totals.calls += 1
                totals.failed_calls += bool(answer.error)
                totals.first_error = totals.first_error or answer.error
                for received in self.provider.received:
                    self._add_request(totals, received, log, at)
                self.provider.received.clear()
                self._on_call()
        return totals

    def _reply_with(self, log: Log, at: int) -> None:
        message = log.messages[at]
        self.provider.script = lambda _: Reply(message.text, message.calls, message.reasoning)

    def _add_request(self, totals: PlaybackTotals, received: Received, log: Log, at: int) -> None:
        if received.usage is None:
            return
        cost_nanos = self._pricing.cost_nanos(received)
        totals.bill_nanos += cost_nanos
        totals.input_tokens += received.usage.input_tokens
        totals.cached_tokens += received.usage.cache_read_tokens
        if received.purpose:
            totals.summary_calls += 1
            totals.summary_nanos += cost_nanos
            return
        totals.largest_prompt_tokens = max(totals.largest_prompt_tokens, received.tokens)
        if reused := self._reused.get((log, at)):
            shown = reused.still_in(received.prompt.text)
        else:
            shown = self._reused[log, at] = reused_by(log.messages[at], received.prompt)
        totals.names += len(shown.names)
        totals.lines += len(shown.lines)


async def summaries_written() -> None:
    """Wait for the summaries being written, so that the result does not depend on the machine's speed."""
    while jobs := [task for task in asyncio.all_tasks() if task.get_name() == SUMMARY_TASK_NAME]:
        await asyncio.wait(jobs)


def compactions_of(settings: Settings, conversation: str) -> list[CheckpointRecord]:
    with open_ledger(settings) as store, store.read() as reader:
        return [record for record in reader.checkpoints(conversation) if record.method != "recall"]
