"""Play a stretch through the real proxy, to a simulated provider that reports what the real one did."""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from proxy import jsonio
from proxy.history.message import Message, Role
from proxy.replay.logs.reader import History
from proxy.replay.offline import OfflineProxy
from proxy.replay.playback import PlaybackTotals, compactions_of, summaries_written
from proxy.replay.pricing import SimulatedPricing
from proxy.replay.recorded.costs import cost_nanos
from proxy.replay.recorded.scale import Scale, Sized, as_recorded, fitted, scaled, shortened
from proxy.replay.recorded.stretches import Step, Stretch
from proxy.replay.recorded.survey import SurveyedCall, Thread
from proxy.replay.reuse import reused_by
from proxy.settings import Settings
from proxy.simulator import Api, Block, Client, Prompt, Received, Reply, Simulator, Tool, Usage, request_body

_FILLER = "This line stands in for the system text and the tools, which the log does not hold.\n"
_LONGEST_PAUSE_SECONDS = 2 * 86_400
_GEMINI = re.compile(r"gemini[\w.-]*")
_CLAUDE_WINDOW_TOKENS = 200_000
_LONG_CONTEXT = {"anthropic-beta": "context-1m-2025-08-07"}


@dataclass
class Played:
    """The calls of a stretch that were played and lie in the period: as recorded, and through Pleat."""

    stretch: Stretch
    api: Api
    recorded: PlaybackTotals = field(default_factory=PlaybackTotals)
    proxied: PlaybackTotals = field(default_factory=PlaybackTotals)
    saved_nanos: dict[SurveyedCall, int] = field(default_factory=dict)
    """For each of those calls, net of the summaries that it set off."""
    unreached: set[SurveyedCall] = field(default_factory=set)
    """Those that there was no time for. Any other that was not played has no history that fits its usage."""


@dataclass(frozen=True, slots=True)
class _Sending:
    """The call that is under way."""

    call: SurveyedCall
    reply: Message
    body: bytes
    factor: float
    unseen_tokens: int
    """What the provider read beyond the rebuilt prompt. Pleat is not credited with folding any of it."""
    unseen_before_tokens: int


class RecordedPlayback:
    """Plays stretches. It owns the simulator, and the clock that the proxy runs on."""

    def __init__(self, settings: Settings, pricing: SimulatedPricing, on_call: Callable[[], None]) -> None:
        self._settings, self._pricing, self._on_call = settings, pricing, on_call
        self._now, self._plays = time.time(), 0
        self._sending: _Sending
        self._blocks: dict[int, list[Block]] = {}
        """What the provider reads of each message of the stretch, by the message's identity."""
        self._filler_line_tokens = pricing.tokenizer.count(_FILLER * 100) / 100
        # Its cache never expires: the log says when the real one did.
        self.provider = Simulator(
            strict=False,
            cuts_replies=False,
            count=pricing.tokenizer.count,
            script=self._reply,
            revise_usage=self._usage,
        )

    def clock(self) -> float:
        return self._now

    async def play(self, stretch: Stretch, steps: list[Step], proxy: OfflineProxy, deadline: float) -> Played:
        """The deadline is on the monotonic clock."""
        first = stretch.calls[0]
        played = Played(stretch, _api(first))
        self._plays += 1
        self._blocks.clear()
        scale = fitted(steps, lambda message: self._count(played.api, message))
        # Each play has a key of its own, so that it finds nothing of an earlier one in the cache.
        async with Client(f"{proxy.origin}/v1", key=f"made-up-key-{self._plays}") as client:
            conversation = await self._send_all(client, scale, played, deadline)
        if conversation:
            played.proxied.compactions = await asyncio.to_thread(compactions_of, proxy.settings, conversation)
        return played

    async def _send_all(self, client: Client, scale: Scale, played: Played, deadline: float) -> str:
        """Returns the name of the conversation that they became."""
        calls, conversation = played.stretch.calls, ""
        long_cache = any(call.usage.long_cache_write_tokens for call in calls)
        tools, headers = _tools(scale), {"x-pleat-conversation": f"stretch-{self._plays}"}
        if (
            max(call.usage.input_tokens for call in calls) > _CLAUDE_WINDOW_TOKENS
            and played.api == "messages"
        ):
            headers |= _LONG_CONTEXT
        latest_seconds, unseen = calls[0].at_seconds, dict[Thread, int]()
        for at, sized in enumerate(scale.steps):
            if time.monotonic() > deadline:
                played.unreached = {later.step.call for later in scale.steps[at:]}
                break
            call, history = sized.step
            self._now += min(call.at_seconds - latest_seconds, _LONGEST_PAUSE_SECONDS)
            latest_seconds, client.api, client.model = call.at_seconds, _api(call), call.model
            body = self._body(sized, tools, long_cache)
            unseen_tokens = max(0, call.usage.input_tokens - round(sized.tokens * scale.factor))
            before = unseen.get(call.thread, unseen_tokens)
            self._sending = _Sending(call, history.message, body, scale.factor, unseen_tokens, before)
            unseen[call.thread] = unseen_tokens
            window_tokens = self._settings.for_model(call.model).context_window
            self.provider.window_tokens = window_tokens and int(window_tokens / scale.factor)
            self.provider.bills_cache_writes = bool(call.usage.cache_write_tokens)
            answer = await client.post(body, headers={**call.file.reader.headers, **headers})
            conversation = answer.headers.get("x-pleat-conversation", conversation)
            await summaries_written()
            if call.counted:
                self._book(played, sized.step, answer.error)
            self.provider.received.clear()
            self._on_call()
        return conversation

    def _count(self, api: Api, message: Message) -> int:
        prompt, tokens = self.provider.measure(api, request_body(api, [message]))
        self._blocks[id(message)] = prompt.blocks
        return tokens

    def _body(self, sized: Sized, tools: list[Tool], long_cache: bool) -> bytes:
        call, history = sized.step
        filler = Message(Role.SYSTEM, (_FILLER * round(sized.fixed_tokens / self._filler_line_tokens),))
        messages = [filler] * bool(filler.text) + history.messages()[:-1]
        signed = {(at, message.reasoning): "recorded" for at, message in enumerate(messages)}
        return jsonio.dumps(
            request_body(_api(call), messages, tools, model=call.model, signed=signed, long_cache=long_cache)
        )

    def _reply(self, _received: Received) -> Reply:
        reply = self._sending.reply
        return Reply(reply.text, reply.calls, reply.reasoning)

    def _usage(self, received: Received, counted: Usage) -> Usage:
        sending, recorded = self._sending, self._sending.call.usage
        usage = scaled(counted, sending.factor)
        if received.purpose:
            unseen_tokens = sending.unseen_tokens if usage.cache_read_tokens else 0
            return replace(usage, cache_read_tokens=usage.cache_read_tokens + unseen_tokens)
        if received.raw == sending.body:
            return as_recorded(recorded)
        tokens = min(recorded.input_tokens, usage.input_tokens + sending.unseen_tokens)
        return shortened(recorded, tokens, usage.cache_read_tokens + sending.unseen_before_tokens)

    def _book(self, played: Played, step: Step, error: str) -> None:
        call, recorded, proxied = step.call, played.recorded, played.proxied
        usage = as_recorded(call.usage)
        _add(recorded, usage, call.cost_nanos or 0)
        recorded.calls += 1
        recorded.largest_prompt_tokens = max(recorded.largest_prompt_tokens, usage.input_tokens)
        proxied.calls += 1
        proxied.failed_calls += bool(error)
        proxied.first_error = proxied.first_error or error
        fees_nanos = (call.cost_nanos or 0) - (cost_nanos(self._pricing, call, usage) or 0)
        before_nanos = proxied.bill_nanos
        for received in self.provider.received:
            if received.usage is None:
                continue
            nanos = cost_nanos(self._pricing, call, received.usage, received.model) or 0
            _add(proxied, received.usage, nanos if received.purpose else nanos + fees_nanos)
            if received.purpose:
                proxied.summary_calls += 1
                proxied.summary_nanos += nanos
                continue
            proxied.largest_prompt_tokens = max(proxied.largest_prompt_tokens, received.usage.input_tokens)
            if received.raw != self._sending.body:
                self._book_reuse(played, step.history, received.prompt)
        # A call that failed cost nothing, which must not pass for a saving.
        played.saved_nanos[call] = (
            0 if error else (call.cost_nanos or 0) - (proxied.bill_nanos - before_nanos)
        )

    def _book_reuse(self, played: Played, history: History, forwarded: Prompt) -> None:
        *prompt, reply = history.messages()
        reused = reused_by(reply, Prompt([block for one in prompt for block in self._blocks[id(one)]]))
        for totals, shown in ((played.recorded, reused), (played.proxied, reused.still_in(forwarded.text))):
            totals.names += len(shown.names)
            totals.lines += len(shown.lines)


def _add(totals: PlaybackTotals, usage: Usage, nanos: int) -> None:
    totals.bill_nanos += nanos
    totals.input_tokens += usage.input_tokens
    totals.cached_tokens += usage.cache_read_tokens


def _api(call: SurveyedCall) -> Api:
    if "claude" in call.model.lower():
        return "messages"
    if _GEMINI.fullmatch(call.model):
        return "gemini"
    return "responses" if call.file.reader.uses_responses else "chat"


def _tools(scale: Scale) -> list[Tool]:
    names = {call.name for sized in scale.steps for call in sized.step.history.message.calls}
    return [Tool(name) for name in sorted(names)]
