"""Have a model write a summary, in the cheaper of two ways.

One adds an instruction to the prompt that was just sent, so that nearly all of it is read from the cache.
The other sends a flattened, clipped transcript without tools, in pieces if need be, to any model.
"""

import asyncio
from dataclasses import dataclass

from proxy.compaction.call import Call
from proxy.compaction.checkpoint.view import View, Written
from proxy.compaction.summary.text import instruction, objection_to
from proxy.history.counting import Count
from proxy.model_calls.client import Model, ModelClient
from proxy.model_calls.pieces import OUTPUT_TOKENS
from proxy.model_calls.sender import Completion
from proxy.settings import Settings
from proxy.spend.prices import Prices
from proxy.spend.rows import label
from proxy.store.records import CallRecord
from proxy.upstream.failures import Failure
from proxy.upstream.routing import Router
from proxy.upstream.target import Target, internal_target
from proxy.wire import SUMMARIZER_WIRE
from proxy.wire.headers import CREDENTIALS, key_in


@dataclass(frozen=True, slots=True)
class SummaryTask:
    call: Call
    view: View
    end: int
    """The summary is to cover the history up to this position."""
    earlier: str
    earlier_end: int
    summary_tokens: int


def fit_to_summarize(view: View, end: int) -> bool:
    """Images and cancelled calls are kept from a summarizer, which the prompt as it was sent cannot do."""
    history = view.request.history
    return not history.has_media(end) and not any(e.cancelled for e in history.entries[view.end : end])


class Summarizer:
    def __init__(
        self, settings: Settings, router: Router, writers: ModelClient, prices: Prices, count: Count
    ) -> None:
        self._settings, self._router, self._writers = settings, router, writers
        self._prices, self._count = prices, count

    async def write(self, order: SummaryTask) -> Completion:
        """A reply that is of no use, or a refusal of the request's form, gets one more try."""
        writer, asked = self._writer(order), instruction(self._settings, order.summary_tokens)
        await self._writers.discover_window(writer)
        cached = self._cached_is_better(order, writer, asked)
        answer = await (self._from_cache if cached else self._from_transcript)(order, writer, asked)
        refused_form = answer.failure is Failure.OVERFLOW or (cached and answer.failure is Failure.VALIDATION)
        if answer.objection or refused_form:
            answer = await self._from_transcript(order, writer, asked)
        return answer

    def _writer(self, order: SummaryTask) -> Model:
        call, asker = order.call, order.call.row
        name, requested = self._settings.summarizer, call.request.model or asker.request_model
        model = requested if name.lower() == "same" else name
        row = CallRecord(
            id="", at_ms=asker.at_ms, purpose="summary", request_model=label(model), turn=asker.turn
        )
        row.conversation, row.task = asker.conversation, asker.task
        row.caller, row.tag = asker.caller, asker.tag
        covered_tokens = call.request.history.tokens(order.earlier_end, order.end)

        def objection(text: str, body: bytes, tokens: int, earlier: str) -> str:
            # A transcript is already clipped, so it stands for more than its own size.
            return objection_to(
                text, body, min(max(tokens, covered_tokens), 2 * tokens), earlier, self._count
            )

        other = self._router.summarizer or (self._router.serving(model) if model != requested else None)
        if other is None or other == call.target.upstream:
            url = (
                call.target.url
                if model == requested
                else call.request.wire.url_for_model(call.target.url, model)
            )
            target = Target(call.target.upstream, url, call.target.headers)
            return Model(target, call.request.wire, model, row, call.ratio, call.request, objection)
        table, headers = self._settings.upstreams.get(other.name), call.target.headers
        shared = table and table.forward_credential and not call.target.upstream.key
        key = (
            next((key_in(headers[name]) for name in CREDENTIALS if name in headers), None) if shared else None
        )
        target = internal_target(other, SUMMARIZER_WIRE, model, key)
        return Model(target, SUMMARIZER_WIRE, model, row, objection=objection)

    def _cached_is_better(self, order: SummaryTask, writer: Model, asked: str) -> bool:
        call, view, request = order.call, order.view, order.call.request
        if (
            (writer.row.request_model, writer.target.url) != (call.row.request_model, call.target.url)
            or not call.cache_warm
            or order.end < view.end
            or (order.end == view.end and not isinstance(view.pieces(view.end)[-1], Written))
            or order.earlier_end > view.summary_end
            or not request.wire.can_answer_freely(request)
            or not fit_to_summarize(view, order.end)
        ):
            return False
        tokens = call.scaled(view.tokens(order.end) + self._count(asked))
        limit = self._writers.room(writer).input_tokens
        if limit and tokens > 0.98 * limit:
            return False
        price = self._prices.find(call.row.upstream, writer.model, call.row.at_ms)
        if price is None:
            return True  # a local server: its cache saves time
        rates, covered = price.rates(tokens), request.history.entries[order.earlier_end : order.end]
        clipped = sum(min(entry.tokens, OUTPUT_TOKENS) for entry in covered) + self._count(order.earlier)
        return tokens * rates.cache_read <= call.scaled(clipped) * rates.input

    async def _from_cache(self, order: SummaryTask, writer: Model, asked: str) -> Completion:
        request = order.call.request
        changes = request.wire.reply_limit_changes(request, self._writers.room(writer).reply_tokens)
        body = order.view.body_with_instruction(order.end, asked, changes)
        return await self._writers.ask(writer, body, order.view.tokens(order.end), order.earlier)

    async def _from_transcript(self, order: SummaryTask, writer: Model, asked: str) -> Completion:
        opening, *turns = await asyncio.to_thread(order.call.request.history.turns)
        covered = [turn for turn in turns if order.earlier_end <= turn.start < order.end]
        return await self._writers.ask_in_pieces(writer, opening, covered, asked, order.earlier)
