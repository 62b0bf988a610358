"""Play finished conversations call by call: straight to the simulator, or through the proxy."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from proxy.compaction.summary.jobs import TASK_NAME
from proxy.settings import Settings
from proxy.simulator import Client, Received, Reply, Simulator
from proxy.spend.ledger import open_ledger
from proxy.store.records import CheckpointRecord
from proxy.trial.logs import Log
from proxy.trial.offline import OfflineProxy
from proxy.trial.reuse import Reused, reused_by
from proxy.trial.tariff import Tariff


@dataclass
class Tally:
    """What the provider saw of one playing of a log, or of several."""

    calls: int = 0
    failed_calls: int = 0
    summary_calls: int = 0
    bill_nanos: int = 0
    summary_nanos: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    names: int = 0
    """Of those that replies reused, the ones that their prompts showed."""
    lines: int = 0
    largest_prompt_tokens: int = 0
    first_error: str = ""
    compactions: list[CheckpointRecord] = field(default_factory=list)

    @classmethod
    def of(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            largest = max(total.largest_prompt_tokens, tally.largest_prompt_tokens)
            error = total.first_error or tally.first_error
            total = cls(**{name: value + getattr(tally, name) for name, value in vars(total).items()})
            total.largest_prompt_tokens, total.first_error = largest, error
        return total


class Playback:
    """Owns the simulator, and the clock that both it and the proxy run on."""

    def __init__(self, settings: Settings, tariff: Tariff, start: float, on_call: Callable[[], None]) -> None:
        self._settings, self._tariff, self._on_call = settings, tariff, on_call
        self.now = start
        self._playings = 0
        self._reused: dict[tuple[Log, int], Reused] = {}
        # Users' logs hold unanswered calls and other oddities that their providers evidently took.
        self.provider = Simulator(
            strict=False,
            cuts_replies=False,
            count=tariff.tokenizer.count,
            cache_seconds=settings.cache_lifetime_seconds,
            clock=self.clock,
        )

    def clock(self) -> float:
        return self.now

    async def direct(self, log: Log) -> Tally:
        """The provider takes prompts of any size here: this is the bill of the uncompacted conversation."""
        self.provider.window_tokens = None
        return await self._play(log, self.provider.url, {})

    async def through(self, proxy: OfflineProxy, log: Log, conversation: str, tag: str = "") -> Tally:
        """The log must have been played directly before."""
        self.provider.window_tokens = self._settings.for_model(log.model).context_window
        headers = {"x-pleat-conversation": conversation} | ({"x-pleat-tag": tag} if tag else {})
        tally = await self._play(log, f"{proxy.origin}/v1", headers)
        tally.compactions = await asyncio.to_thread(_compactions, proxy.settings, conversation)
        return tally

    async def _play(self, log: Log, url: str, headers: dict[str, str]) -> Tally:
        rates = self._tariff.price(log.model).base
        self.provider.bills_cache_writes = rates.cache_write > rates.input
        self._playings += 1
        tally = Tally()
        # Each playing has a key of its own, so that it finds nothing of an earlier one in the cache.
        async with Client(url, log.api, log.model, key=f"made-up-key-{self._playings}") as client:
            for at, pause_seconds in zip(log.replies, log.pauses_seconds(), strict=True):
                self.now += pause_seconds
                self._reply_with(log, at)
                answer = await client.send(log.messages[:at], log.tools, headers=headers)
                await _summaries_written()
                tally.calls += 1
                tally.failed_calls += bool(answer.error)
                tally.first_error = tally.first_error or answer.error
                for received in self.provider.received:
                    self._enter(tally, received, log, at)
                self.provider.received.clear()
                self._on_call()
        return tally

    def _reply_with(self, log: Log, at: int) -> None:
        message = log.messages[at]
        self.provider.script = lambda _: Reply(message.text, message.calls, message.reasoning)

    def _enter(self, tally: Tally, received: Received, log: Log, at: int) -> None:
        if received.usage is None:
            return
        cost_nanos = self._tariff.cost_nanos(received)
        tally.bill_nanos += cost_nanos
        tally.input_tokens += received.usage.input_tokens
        tally.cached_tokens += received.usage.cache_read_tokens
        if received.purpose:
            tally.summary_calls += 1
            tally.summary_nanos += cost_nanos
            return
        tally.largest_prompt_tokens = max(tally.largest_prompt_tokens, received.tokens)
        if reused := self._reused.get((log, at)):
            shown = reused.still_in(received.prompt.text)
        else:
            shown = self._reused[log, at] = reused_by(log.messages[at], received.prompt)
        tally.names += len(shown.names)
        tally.lines += len(shown.lines)


async def _summaries_written() -> None:
    """A summary is always ready by the next call, so the result does not depend on the machine's speed."""
    while jobs := [task for task in asyncio.all_tasks() if task.get_name() == TASK_NAME]:
        await asyncio.wait(jobs)


def _compactions(settings: Settings, conversation: str) -> list[CheckpointRecord]:
    with open_ledger(settings) as store, store.read() as reader:
        return [record for record in reader.checkpoints(conversation) if record.method != "recall"]
