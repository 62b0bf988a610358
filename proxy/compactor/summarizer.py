"""Have a model write a summary, in the cheaper of two ways.

One adds an instruction to the prompt that was just sent, so that nearly all of it is read from the cache.
The other sends a flattened, clipped transcript without tools, in pieces if need be, to any model.
"""

import asyncio
import dataclasses
from collections.abc import Awaitable

from msgspec.structs import replace

from proxy.call import Call
from proxy.compaction import SummaryTask, Written, instruction, why_no_summary, without_own_marks
from proxy.history.counting import Count
from proxy.history.message import Role
from proxy.model_calls import Completion, Model, ModelClient, TranscriptQuestion
from proxy.model_calls.endpoints import destination_for
from proxy.text.lines import label
from proxy.upstream.failures import Failure
from proxy.wire import SUMMARIZER_WIRE


class Summarizer:
    """Writes a summary task's text."""

    def __init__(self, models: ModelClient, count: Count) -> None:
        self._models, self._count = models, count

    async def write(self, call: Call, task: SummaryTask) -> Completion:
        """Ask for the summary. A useless reply, or a refusal of the request's form, gets one more try."""
        history, asked = call.request.history, instruction(call.settings, task.summary_tokens)
        model = self._model(call, history.tokens(task.earlier.end, task.end))
        await self._models.discover_window(model)
        opening, *turns = await asyncio.to_thread(history.turns)
        turns = [turn for turn in turns if task.earlier.end <= turn.start < task.end]

        def transcript(model: Model) -> Awaitable[TranscriptQuestion]:
            return asyncio.to_thread(self._models.transcript, model, opening, turns, asked, task.earlier.text)

        written = await transcript(model)
        if cached := self._cached_is_better(call, task, model, asked, written.tokens):
            completion = await self._from_cache(task, model, asked)
        else:
            completion = await self._from_transcript(model, written)
        refused_form = cached and completion.failure is Failure.VALIDATION
        if refused_form or completion.failure is Failure.OVERFLOW or completion.rejection:
            # The client's reasoning effort may be what used up the reply.
            model = model.untuned() if completion.rejection else model
            completion = await self._from_transcript(model, await transcript(model))
        return completion

    async def shares_one_slot(self, call: Call) -> bool:
        """Whether a summary would keep the client's server from answering anyone else."""
        model = self._model(call)
        same_server = model.target.upstream.base_url == call.target.upstream.base_url
        return same_server and await self._models.has_one_slot(model)

    def _model(self, call: Call, covered_tokens: int = 0) -> Model:
        name = _summarizer_name(call)
        target, like = destination_for(call, name)
        plan = call.labels.subscription if target.upstream == call.target.upstream and like else ""
        labels = replace(call.labels, purpose="summary", request_model=label(name), subscription=plan)

        def validate(text: str, body: bytes, tokens: int, earlier: str) -> str:
            # A transcript is already clipped, so it stands for more than its own size.
            return why_no_summary(
                text, body, min(max(tokens, covered_tokens), 2 * tokens), earlier, self._count
            )

        same_server = target.upstream.base_url == call.target.upstream.base_url
        wire, ratio = (call.request.wire, call.sizes.ratio) if same_server else (SUMMARIZER_WIRE, 1.0)
        return Model(name, target, wire, call.config, labels, ratio, like, without_own_marks, validate)

    def _cached_is_better(
        self, call: Call, task: SummaryTask, model: Model, asked: str, transcript_tokens: int
    ) -> bool:
        view, request, end = task.view, call.request, _prompt_end(task)
        if (
            model.labels.request_model != call.labels.request_model
            or model.target.upstream != call.target.upstream
            or not call.cache.warm
            or call.cache.other_model
            or end < view.end
            or (end == view.end and not isinstance(view.pieces(view.end)[-1], Written))
            or not task.is_in_view
            or not request.wire.can_answer_freely(request)
            or not view.can_be_summarized(end)
        ):
            return False
        tokens = call.sizes.scaled(view.tokens(end) + self._count(asked))
        limit = self._models.limits(model).input_tokens
        if limit and tokens > 0.98 * limit:
            return False
        price = call.config.prices.likely(call.labels.upstream, model.name, call.labels.at_ms)
        if price is None:
            return True  # a local server: its cache saves time
        rates = price.rates(tokens)
        cached_tokens = int(tokens * call.cache.cached_share)
        cost = cached_tokens * rates.cache_read + (tokens - cached_tokens) * rates.input
        return cost <= call.sizes.scaled(transcript_tokens) * rates.input

    async def _from_cache(self, task: SummaryTask, model: Model, asked: str) -> Completion:
        request = task.view.request
        changes = request.wire.reply_limit_changes(request, self._models.limits(model).reply_tokens)
        body = task.view.body_with_instruction(_prompt_end(task), asked, changes)
        return await self._models.ask(model, body, task.view.tokens(_prompt_end(task)), task.earlier.text)

    async def _from_transcript(self, model: Model, transcript: TranscriptQuestion) -> Completion:
        completion = await self._models.ask_in_pieces(model, transcript)
        if not (completion.ok and transcript.left_out):
            return completion
        note = (
            f"Turns {transcript.left_out[0]} to {transcript.left_out[-1]} were too many to be read for this."
        )
        return dataclasses.replace(completion, text=f"{note}\n{completion.text}")


def _prompt_end(task: SummaryTask) -> int:
    """Where the prompt ends that the instruction follows. Some formats let no user speak after the system."""
    request, end = task.view.request, task.end
    if request.wire.system_follows_user:
        while end > task.view.end and request.history.entries[end - 1].role is Role.SYSTEM:
            end -= 1
    return end


def _summarizer_name(call: Call) -> str:
    """The model that the settings name, or the call's. A visit to a dearer one leaves it to the usual."""
    chosen, usual = call.settings.summarizer, call.cache.other_model
    if chosen.lower() != "same":
        return chosen
    usual_price = usual and call.config.prices.likely(call.labels.upstream, usual, call.labels.at_ms)
    is_dearer = usual_price and call.price and call.price.base.input > usual_price.base.input
    return usual if is_dearer else call.model
