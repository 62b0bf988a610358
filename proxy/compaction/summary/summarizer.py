"""Have a model write a summary, in the cheaper of two ways.

One adds an instruction to the prompt that was just sent, so that nearly all of it is read from the cache.
The other sends a flattened, clipped transcript without tools, in pieces if need be, to any model.
"""

import asyncio

from msgspec.structs import replace

from proxy.compaction.checkpoint.view import Written
from proxy.compaction.summary.task import SummaryTask
from proxy.compaction.summary.text import instruction, why_no_summary
from proxy.history.counting import Count
from proxy.model_calls import OUTPUT_TOKENS, Completion, Model, ModelClient
from proxy.spend.labels import label
from proxy.upstream.failures import Failure
from proxy.upstream.target import Target, internal_target
from proxy.wire import SUMMARIZER_WIRE
from proxy.wire.headers import CREDENTIALS, key_in


class Summarizer:
    """Writes a summary task's text."""

    def __init__(self, models: ModelClient, count: Count) -> None:
        self._models, self._count = models, count

    async def write(self, task: SummaryTask) -> Completion:
        """Ask for the summary. A useless reply, or a refusal of the request's form, gets one more try."""
        model, asked = self._model(task), instruction(task.call.settings, task.summary_tokens)
        await self._models.discover_window(model)
        cached = self._cached_is_better(task, model, asked)
        completion = await (self._from_cache if cached else self._from_transcript)(task, model, asked)
        refused_form = completion.failure is Failure.OVERFLOW or (
            cached and completion.failure is Failure.VALIDATION
        )
        if completion.rejection or refused_form:
            completion = await self._from_transcript(task, model, asked)
        return completion

    def _model(self, task: SummaryTask) -> Model:
        call, config = task.call, task.call.config
        chosen, requested = call.settings.summarizer, call.request.model or call.labels.request_model
        name = requested if chosen.lower() == "same" else chosen
        labels = replace(call.labels, purpose="summary", request_model=label(name))
        covered_tokens = call.request.history.tokens(task.earlier_end, task.end)

        def validate(text: str, body: bytes, tokens: int, earlier: str) -> str:
            # A transcript is already clipped, so it stands for more than its own size.
            return why_no_summary(
                text, body, min(max(tokens, covered_tokens), 2 * tokens), earlier, self._count
            )

        other = config.router.summarizer or (config.router.serving(name) if name != requested else None)
        if other is None or other == call.target.upstream:
            url = (
                call.target.url
                if name == requested
                else call.request.wire.url_for_model(call.target.url, name)
            )
            target = Target(call.target.upstream, url, call.target.headers)
            return Model(
                name, target, call.request.wire, config, labels, call.sizes.ratio, call.request, validate
            )
        table, headers = call.settings.upstreams.get(other.name), call.target.headers
        shared = table and table.forward_credential and not call.target.upstream.key
        key = (
            next((key_in(headers[name]) for name in CREDENTIALS if name in headers), None) if shared else None
        )
        return Model(
            name,
            internal_target(other, SUMMARIZER_WIRE, name, key),
            SUMMARIZER_WIRE,
            config,
            labels,
            validate=validate,
        )

    def _cached_is_better(self, task: SummaryTask, model: Model, asked: str) -> bool:
        call, view, request = task.call, task.view, task.call.request
        if (
            (model.labels.request_model, model.target.url) != (call.labels.request_model, call.target.url)
            or not call.cache.warm
            or task.end < view.end
            or (task.end == view.end and not isinstance(view.pieces(view.end)[-1], Written))
            or task.earlier_end > view.summary_end
            or not request.wire.can_answer_freely(request)
            or not view.can_be_summarized(task.end)
        ):
            return False
        tokens = call.sizes.scaled(view.tokens(task.end) + self._count(asked))
        limit = self._models.limits(model).input_tokens
        if limit and tokens > 0.98 * limit:
            return False
        price = call.config.prices.find(call.labels.upstream, model.name, call.labels.at_ms)
        if price is None:
            return True  # a local server: its cache saves time
        rates, covered = price.rates(tokens), request.history.entries[task.earlier_end : task.end]
        clipped = sum(min(entry.tokens, OUTPUT_TOKENS) for entry in covered) + self._count(task.earlier)
        return tokens * rates.cache_read <= call.sizes.scaled(clipped) * rates.input

    async def _from_cache(self, task: SummaryTask, model: Model, asked: str) -> Completion:
        request = task.call.request
        changes = request.wire.reply_limit_changes(request, self._models.limits(model).reply_tokens)
        changes |= request.wire.usage_changes(request)
        body = task.view.body_with_instruction(task.end, asked, changes)
        return await self._models.ask(model, body, task.view.tokens(task.end), task.earlier)

    async def _from_transcript(self, task: SummaryTask, model: Model, asked: str) -> Completion:
        opening, *turns = await asyncio.to_thread(task.call.request.history.turns)
        covered = [turn for turn in turns if task.earlier_end <= turn.start < task.end]
        return await self._models.ask_in_pieces(model, opening, covered, asked, task.earlier)
