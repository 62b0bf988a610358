"""Play a stretch call by call through the real proxy, to a simulated provider that gives the logged replies.

- Without Pleat, a call costs what its log says. A saved conversation says nothing, so `give_usage` first
  plays it straight to the simulator.
- With Pleat, a call of an agent's log that is forwarded unchanged uses exactly what it did. For the
  others, `scale` turns the simulator's counts into the real provider's.
"""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from proxy import jsonio
from proxy.compaction import CheckpointRecord
from proxy.history.message import Message, Role
from proxy.replay.logs.reader import LoggedCall, MessageChain
from proxy.replay.offline import OfflineProxy
from proxy.replay.reuse import Reuse, ReuseMeter
from proxy.replay.sample import Stretch
from proxy.replay.scale import FittedCall, fitted
from proxy.settings import Settings
from proxy.simulator import (
    Answer,
    Api,
    Client,
    Received,
    ScriptedReply,
    SimulatedUsage,
    Simulator,
    Tool,
    request_body,
)
from proxy.upstream.prices import Price
from proxy.wire.reply import Usage

_FILLER = "This line stands in for the system text and the tools, which the log does not hold.\n"
_LONGEST_PAUSE_SECONDS = 2 * 86_400  # no cache lives as long
_GEMINI = re.compile(r"gemini[\w.-]*")
_CLAUDE_WINDOW_TOKENS = 200_000
_READING_CALL_TOKENS = 100  # what a model writes to call a tool that reads a file
_LONG_CONTEXT = {"anthropic-beta": "context-1m-2025-08-07"}


@dataclass(slots=True)
class PlayedCall:
    """One call, as it went through Pleat."""

    call: LoggedCall
    error: str
    usage: Usage = field(default_factory=Usage)
    cost_nanos: int = 0
    """With the summaries that it set off."""
    summaries: list[Usage] = field(default_factory=list)
    summary_nanos: int = 0
    reuse: Reuse = field(default_factory=Reuse)
    reread_nanos: int = 0
    """What a real agent would have paid besides, to fetch folded text and to carry it along."""

    @property
    def saved_nanos(self) -> int:
        """A call that failed cost nothing, which must not pass for a saving."""
        return 0 if self.error else self.call.cost_nanos - self.cost_nanos


@dataclass
class PlayedStretch:
    """The calls of a stretch that were played and lie in the period."""

    stretch: Stretch
    calls: list[PlayedCall] = field(default_factory=list)
    compactions: list[CheckpointRecord] = field(default_factory=list)
    unreached: list[LoggedCall] = field(default_factory=list)
    """Those that there was no time for. Any other that was not played has no history that fits its usage."""


class Player:
    """The client of a replay. It owns the simulator, and the clock that both it and the proxy run on."""

    def __init__(
        self,
        settings: Settings,
        count: Callable[[str], int],
        on_call: Callable[[], None],
        summarizer_price: Price | None = None,
    ) -> None:
        self._settings, self._on_call, self._summarizer_price = settings, on_call, summarizer_price
        self.now, self._plays = time.time(), 0
        self._filler_line_tokens = count(_FILLER * 100) / 100
        # Users' logs hold unanswered calls and other oddities that their providers evidently took.
        self.provider = Simulator(strict=False, cuts_replies=False, count=count, clock=self.clock)

    def clock(self) -> float:
        return self.now

    async def give_usage(self, stretch: Stretch) -> list[FittedCall]:
        """Play a saved conversation without Pleat and with no window, which gives each call its usage."""
        calls = [FittedCall(call, call.history) for call in stretch.calls if call.history]
        self.provider.window_tokens = None
        async with self._client(self.provider.url) as client:
            for sent, body in self._requests(stretch, calls):
                await self._send(client, sent, body, {})
                sent.call.usage = _usage_of(self.provider.received[-1])
                sent.call.cost_nanos = sent.call.cost_of(sent.call.usage)
        return calls

    def fit(self, stretch: Stretch, histories: Mapping[LoggedCall, MessageChain]) -> list[FittedCall]:
        """Those calls of an agent's stretch that can be played."""
        api = api_of(stretch.calls[0])
        return fitted(histories, lambda message: self.provider.measure(api, request_body(api, [message]))[1])

    async def play(
        self,
        stretch: Stretch,
        calls: Sequence[FittedCall],
        proxy: OfflineProxy,
        conversation: str = "",
        deadline: float = math.inf,
    ) -> PlayedStretch:
        """Play a stretch through the proxy, under a name or none, until a deadline on the monotonic clock."""
        played = PlayedStretch(stretch)
        meter = ReuseMeter(stretch.saved.tools if stretch.saved else (), self.provider.count)
        has_cache = any(call.usage.cache_read_tokens for call in stretch.calls)
        headers = _headers(stretch) | ({"x-pleat-conversation": conversation} if conversation else {})
        async with self._client(f"{proxy.origin}/v1") as client:
            for at, (sent, body) in enumerate(self._requests(stretch, calls)):
                if time.monotonic() > deadline:
                    played.unreached = [later.call for later in calls[at:]]
                    break
                window_tokens = self._settings.for_model(sent.call.model).context_window
                self.provider.window_tokens = window_tokens and int(window_tokens / sent.factor)
                answer = await self._send(client, sent, body, headers)
                conversation = answer.headers.get("x-pleat-conversation", conversation)
                await proxy.summaries_done()
                if sent.call.counted:
                    played.calls.append(booked := self._booked(sent, body, answer.error, meter))
                    booked.reread_nanos = _reread_nanos(booked, sent.factor, has_cache=has_cache)
        played.compactions = proxy.compactions(conversation)
        return played

    def _client(self, url: str) -> Client:
        """Each play has a key of its own, so that it finds nothing of an earlier one in the cache."""
        self._plays += 1
        return Client(url, key=f"made-up-key-{self._plays}")

    def _requests(self, stretch: Stretch, calls: Sequence[FittedCall]) -> Iterator[tuple[FittedCall, bytes]]:
        """Each call with its body, as the clock moves on to its time."""
        used = {tool_call.name for sent in calls for tool_call in sent.history.message.calls}
        tools = stretch.saved.tools if stretch.saved else [Tool(name) for name in sorted(used)]
        long_cache = any(call.usage.long_cache_write_tokens for call in stretch.calls)
        latest_seconds = stretch.calls[0].at_seconds
        for sent in calls:
            call, messages = sent.call, sent.history.messages()[:-1]
            self.now += min(call.at_seconds - latest_seconds, _LONGEST_PAUSE_SECONDS)
            latest_seconds = call.at_seconds
            if filler := _FILLER * round(sent.fixed_tokens / self._filler_line_tokens):
                messages.insert(0, Message(Role.SYSTEM, (filler,)))
            signed = {(at, message.reasoning): "recorded" for at, message in enumerate(messages)}
            body = request_body(
                api_of(call), messages, tools, model=call.model, signed=signed, long_cache=long_cache
            )
            yield sent, jsonio.dumps(body)

    async def _send(
        self, client: Client, sent: FittedCall, body: bytes, headers: Mapping[str, str]
    ) -> Answer:
        call, reply, provider = sent.call, sent.history.message, self.provider
        provider.received.clear()
        provider.script = lambda _: ScriptedReply(reply.text, reply.calls, reply.reasoning)
        if call.saved:
            provider.revise_usage, provider.cache_seconds = None, self._settings.cache_lifetime_seconds
            provider.bills_cache_writes = bool(
                call.price and call.price.base.cache_write > call.price.base.input
            )
        else:  # the simulator's cache never expires, since the log says when the real one did
            provider.revise_usage, provider.cache_seconds = partial(_as_logged, sent, body), None
            provider.bills_cache_writes = bool(call.usage.cache_write_tokens)
        client.api, client.model = api_of(call), call.model
        answer = await client.post(body, headers=headers)
        self._on_call()
        return answer

    def _booked(self, sent: FittedCall, body: bytes, error: str, meter: ReuseMeter) -> PlayedCall:
        """What the provider has billed since the call was sent."""
        call, played = sent.call, PlayedCall(sent.call, error)
        for received in filter(lambda received: received.usage, self.provider.received):
            usage = _usage_of(received)
            if received.purpose:
                price = self._summarizer_price
                played.summaries.append(usage)
                played.summary_nanos += price.cost(usage).total_nanos if price else call.cost_of(usage)
                continue
            played.usage = replace(usage, web_searches=call.usage.web_searches)
            if call.saved or received.raw != body:
                played.reuse = meter.measure(sent.history.messages(), received.prompt.text)
        played.cost_nanos = played.summary_nanos + (0 if error else call.cost_of(played.usage))
        return played


def api_of(call: LoggedCall) -> Api:
    """The format in which a call is played."""
    if call.saved:
        return call.saved.api
    if "claude" in call.model.lower():
        return "messages"
    return "gemini" if _GEMINI.fullmatch(call.model) else call.file.reader.api


def _reread_nanos(played: PlayedCall, factor: float, *, has_cache: bool) -> int:
    """A re-read costs one more call on the same prompt, and its text, which later calls then carry."""
    if not played.call.price:
        return 0
    reuse, rates = played.reuse, played.call.price.rates(played.usage.input_tokens)
    write_rate = rates.long_cache_write if played.usage.long_cache_write_tokens else rates.cache_write
    old_rate, new_rate = (rates.cache_read, write_rate) if has_cache else (rates.input, rates.input)
    carried_tokens = round(reuse.carried_tokens * factor)
    nanos = carried_tokens * old_rate + round(reuse.reread_tokens * factor) * new_rate
    if reuse.reread_tokens:
        nanos += (played.usage.input_tokens + carried_tokens) * old_rate + _READING_CALL_TOKENS * rates.output
    return round(nanos)


def _headers(stretch: Stretch) -> dict[str, str]:
    if stretch.saved:
        return {}
    is_long = any(call.usage.input_tokens > _CLAUDE_WINDOW_TOKENS for call in stretch.calls)
    headers = dict(stretch.calls[0].file.reader.headers)
    return headers | _LONG_CONTEXT if is_long and api_of(stretch.calls[0]) == "messages" else headers


def _usage_of(received: Received) -> Usage:
    return Usage(**asdict(received.usage)) if received.usage else Usage()


def _as_logged(sent: FittedCall, body: bytes, received: Received, counted: SimulatedUsage) -> SimulatedUsage:
    """What the real provider would have reported for a request that a logged call led to."""
    if received.purpose:
        usage = sent.of_summary(Usage(**asdict(counted)))
    else:
        usage = sent.call.usage if received.raw == body else sent.shortened(Usage(**asdict(counted)))
    return SimulatedUsage(**{name: getattr(usage, name) for name in asdict(counted)})
