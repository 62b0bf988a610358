"""Have a model write a summary, in the cheaper of two ways.

One adds an instruction to the prompt that was just sent, so that nearly all of it is read from the cache.
The other sends a flattened, clipped transcript without tools, in pieces if need be, to any model.
"""

import asyncio
from dataclasses import dataclass
from operator import attrgetter
from urllib.parse import quote

from proxy import jsonio
from proxy.compaction.call import Call
from proxy.compaction.clipping import clip_chars
from proxy.compaction.summary_text import (
    OUTPUT_TOKENS,
    instruction,
    objection_to,
    piece_prompt,
    transcript_pieces,
)
from proxy.compaction.view import View, Written
from proxy.history.counting import Count
from proxy.settings import Settings
from proxy.spend.own_calls import Answer, OwnCalls, Question
from proxy.spend.prices import NANOS_PER_USD, Prices
from proxy.spend.rows import label
from proxy.store.records import CallRecord
from proxy.upstream.failures import Failure
from proxy.upstream.routing import Router
from proxy.upstream.target import Target, own_target
from proxy.upstream.windows import Windows
from proxy.wire import CHAT, Wire
from proxy.wire.headers import CREDENTIALS, key_in

_LEAST_REPLY_TOKENS = 1000
_UNKNOWN_WINDOW_TOKENS = 32_000
_LEAST_PIECE_TOKENS, _MOST_PIECE_TOKENS = 300, 100_000
_TASK_CHARS = 4000


@dataclass(frozen=True, slots=True)
class Order:
    call: Call
    view: View
    end: int
    """The summary is to cover the history up to this position."""
    earlier: str
    earlier_end: int
    summary_tokens: int


@dataclass(frozen=True, slots=True)
class Writer:
    target: Target
    wire: Wire
    model: str


def fit_to_summarize(view: View, end: int) -> bool:
    """Images and cancelled calls are kept from a summarizer, which the prompt as it was sent cannot do."""
    entries = view.request.history.entries
    return not (
        any(map(attrgetter("has_media"), entries[:end])) or any(e.cancelled for e in entries[view.end : end])
    )


class Summarizer:
    def __init__(
        self,
        settings: Settings,
        router: Router,
        windows: Windows,
        prices: Prices,
        calls: OwnCalls,
        count: Count,
    ) -> None:
        self._settings, self._router, self._windows = settings, router, windows
        self._prices, self._calls, self._count = prices, calls, count

    def writer_for(self, call: Call) -> Writer:
        name, requested = self._settings.summarizer, call.request.model or call.row.request_model
        model = requested if name.lower() == "same" else name
        other = self._router.summarizer or (self._router.serving(model) if model != requested else None)
        if other and other != call.target.upstream:
            table = self._settings.upstreams.get(other.name)
            headers = call.target.headers
            shared = table and table.forward_credential and not call.target.upstream.key
            key = (
                next((key_in(headers[name]) for name in CREDENTIALS if name in headers), None)
                if shared
                else None
            )
            return Writer(own_target(other, CHAT, key), CHAT, model)
        # Azure names the model in the path.
        url = call.target.url.replace(f"/deployments/{quote(requested)}/", f"/deployments/{quote(model)}/")
        return Writer(Target(call.target.upstream, url, call.target.headers), call.request.wire, model)

    async def write(self, order: Order) -> Answer:
        """A reply that is of no use, or a refusal of the request's form, gets one more try."""
        writer = self.writer_for(order.call)
        own = self._settings.for_model(writer.model, writer.target.upstream.name)
        if probe := self._windows.discover(writer.target, writer.model, own):
            await asyncio.shield(probe)
        cached = self._cached_is_better(order, writer)
        answer = await (self._from_cache if cached else self._from_transcript)(order, writer)
        refused_form = answer.failure is Failure.OVERFLOW or (cached and answer.failure is Failure.VALIDATION)
        if answer.objection or refused_form:
            answer = await self._from_transcript(order, writer)
        return answer

    def _room(self, order: Order, writer: Writer) -> tuple[int | None, int]:
        """The summarizer's input limit, and the reply limit that goes with it."""
        own = self._settings.for_model(writer.model, writer.target.upstream.name)
        reply = self._settings.summary_max_tokens
        window = self._windows.find(writer.target, writer.model, own, order.call.row.caller, reply)
        if window is None:
            return None, reply
        reply = max(_LEAST_REPLY_TOKENS, min(reply, window.tokens // 8))
        return window.usable(reply), reply

    def _cached_is_better(self, order: Order, writer: Writer) -> bool:
        call, view, request = order.call, order.view, order.call.request
        entries = request.history.entries
        if (
            (writer.model, writer.target.url) != (request.model or call.row.request_model, call.target.url)
            or not call.cache_warm
            or order.end
            < view.end + (view.end == order.end and not isinstance(view.pieces(view.end)[-1], Written))
            or order.earlier_end > view.summary_end
            or not request.wire.can_answer_freely(request)
            or not fit_to_summarize(view, order.end)
        ):
            return False
        tokens = call.scaled(
            view.tokens(order.end) + self._count(instruction(self._settings, order.summary_tokens))
        )
        if tokens > 0.98 * (self._room(order, writer)[0] or 2 * tokens):
            return False
        price = self._prices.find(call.row.upstream, writer.model, call.row.at_ms)
        if price is None:
            return True  # a local server: its cache saves time
        rates = price.rates(tokens)
        clipped = sum(min(entry.tokens, OUTPUT_TOKENS) for entry in entries[order.earlier_end : order.end])
        return tokens * rates.cache_read < call.scaled(clipped + self._count(order.earlier)) * rates.input

    async def _from_cache(self, order: Order, writer: Writer) -> Answer:
        request, reply_tokens = order.call.request, self._room(order, writer)[1]
        changes = request.wire.reply_limit_changes(request, reply_tokens)
        body = order.view.body_with_instruction(
            order.end, instruction(self._settings, order.summary_tokens), changes
        )
        return await self._ask(order, writer, body, order.view.tokens(order.end), reply_tokens, order.earlier)

    async def _from_transcript(self, order: Order, writer: Writer) -> Answer:
        limit, reply_tokens = self._room(order, writer)
        asked = instruction(self._settings, order.summary_tokens)
        task, pieces = await asyncio.to_thread(
            self._transcript, order, writer, limit or _UNKNOWN_WINDOW_TOKENS, asked
        )
        like = order.call.request if writer.target.upstream == order.call.target.upstream else None
        answer = Answer(order.earlier)
        for piece in pieces:
            prompt = piece_prompt(task, answer.text, piece, asked)
            body = jsonio.dumps(writer.wire.plain_request(writer.model, prompt, reply_tokens, like))
            tokens = await asyncio.to_thread(self._count, prompt)
            answer = await self._ask(order, writer, body, tokens, reply_tokens, answer.text)
            if not answer.ok:
                break
        return answer

    def _transcript(
        self, order: Order, writer: Writer, limit_tokens: int, asked: str
    ) -> tuple[str, list[str]]:
        turns = order.call.request.history.turns()
        room = int(0.85 * limit_tokens / max(1, order.call.ratio))
        task = clip_chars("\n\n".join(m.text for m in turns[0].user_messages), min(_TASK_CHARS, room // 4))
        carried = self._count(task + asked) + max(
            self._count(order.earlier), min(room // 4, _LEAST_REPLY_TOKENS)
        )
        piece_tokens = max(_LEAST_PIECE_TOKENS, min(_MOST_PIECE_TOKENS, room - carried))
        total_tokens = piece_tokens * self._settings.summary_max_pieces
        price = self._prices.find(writer.target.upstream.name, writer.model, order.call.row.at_ms)
        if price and price.base.input:
            affordable = int(self._settings.summary_max_usd * NANOS_PER_USD / price.base.input)
            total_tokens = min(total_tokens, max(_LEAST_PIECE_TOKENS, affordable))
        covered = [turn for turn in turns[1:] if order.earlier_end <= turn.start < order.end]
        return task, transcript_pieces(covered, piece_tokens, total_tokens, self._count)

    async def _ask(
        self, order: Order, writer: Writer, body: bytes, tokens: int, reply_tokens: int, earlier: str
    ) -> Answer:
        asker = order.call.row
        row = CallRecord(
            id="", at_ms=0, purpose="summary", request_model=label(writer.model), turn=asker.turn
        )
        row.conversation, row.task, row.caller, row.tag = (
            asker.conversation,
            asker.task,
            asker.caller,
            asker.tag,
        )
        sent_tokens = order.call.scaled(tokens)
        question = Question(
            writer.target,
            writer.wire,
            body,
            row,
            sent_tokens,
            reply_tokens,
            self._settings.summary_timeout_seconds,
        )
        # Against the turns that it stands for, since their transcript is already clipped.
        covered = max(tokens, order.call.request.history.tokens(order.earlier_end, order.end))
        answer = await self._calls.ask(
            question, lambda text: objection_to(text, body, min(covered, 2 * tokens), earlier, self._count)
        )
        if answer.overflow:
            self._windows.learn(writer.target, writer.model, asker.caller, answer.overflow, sent_tokens)
        return answer
