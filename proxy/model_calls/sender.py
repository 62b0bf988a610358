"""Send one request of Pleat's own: within the budgets, booked, and retried where that can help."""

import asyncio
import dataclasses
import random
import time
from dataclasses import dataclass

from msgspec.structs import replace

from proxy import jsonio
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.model_calls.answers import read_answer, why_useless, without_thinking
from proxy.model_calls.model import Completion, Model
from proxy.spend.accounting import Accounting
from proxy.spend.budgets import BudgetRefusal, Demand
from proxy.spend.labels import new_call_id
from proxy.spend.rows import Result, SentPrompt, build_row
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.failures import classify, classify_exception, no_answer_message, retry_delay_seconds
from proxy.upstream.model_facts import ModelFacts
from proxy.upstream.redaction import storable_message
from proxy.wire.errors import read_error
from proxy.wire.reply import Reply, Usage


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """A body that is ready to be sent to a model."""

    model: Model
    body: bytes
    counted_tokens: int
    """Its input, in Pleat's count."""
    reply_tokens: int
    earlier: str = ""
    """The model's answer so far, which this one may repeat."""

    @property
    def input_tokens(self) -> int:
        return round(self.counted_tokens * self.model.ratio)


@dataclass(frozen=True, slots=True)
class _Try:
    completion: Completion
    result: Result
    estimate: Usage | None = None


class ModelSender:
    """Sends Pleat's own requests. Every try is a ledger row."""

    def __init__(self, client: UpstreamClient, accounting: Accounting, count: Count) -> None:
        self._client, self._accounting, self._count = client, accounting, count

    async def send(self, request: ModelRequest, facts: ModelFacts) -> Completion:
        """Send a request. A stream is asked for its usage, unless this model refuses that."""
        model = request.model
        changes = model.wire.usage_changes(model.like) if model.like else {}
        if not changes or facts.refuses_usage_option:
            return await self._retried(request)
        body = jsonio.dumps(jsonio.loads_exact(request.body) | changes)
        completion = await self._retried(dataclasses.replace(request, body=body))
        if completion.refuses_usage_option:
            completion = await self._retried(request)
            facts.refuses_usage_option = not completion.failure
        return completion

    async def _retried(self, request: ModelRequest) -> Completion:
        retries = 0
        while True:
            completion = await self._booked_try(request)
            if not (completion.failure and completion.failure.retryable) or completion.out_of_time:
                return completion
            delay = retry_delay_seconds(retries, completion.headers, time.time(), random.random())
            if delay is None:
                return completion
            await asyncio.sleep(delay)
            retries += 1

    async def _booked_try(self, request: ModelRequest) -> Completion:
        model, tokens = request.model, request.input_tokens
        # Its row has the time of the call that led to it, so that `pleat forget` covers it with that call.
        started = time.monotonic()
        labels = replace(
            model.labels,
            id=new_call_id(self._accounting.now_ms()),
            upstream=model.target.upstream.name,
            api=model.wire.name,
        )
        if why := await self._accounting.stops.refusal(labels):
            return Completion(rejection=why, over_budget=True)
        try:
            budgets = self._accounting.budgets
            reservation = await budgets.reserve(model.config, labels, Demand(tokens, request.reply_tokens))
        except BudgetRefusal as refusal:
            return Completion(rejection=str(refusal), over_budget=True)
        tried = _Try(Completion(), Result("partial"), Usage(tokens))  # if it is cancelled
        try:
            tried = await self._try(request)
        finally:
            prompt = SentPrompt(tokens_original=tokens, tokens_forwarded=tokens)
            latency_ms = int((time.monotonic() - started) * 1000)
            row = build_row(labels, prompt, tried.result, estimate=tried.estimate, latency_ms=latency_ms)
            self._accounting.record(row, model.config.prices, reservation)
        return tried.completion

    async def _try(self, request: ModelRequest) -> _Try:
        model, status = request.model, 0
        target = model.target.for_internal_call(model.labels.purpose)
        deadline = asyncio.timeout(model.config.settings.summary_timeout_seconds or None)
        try:
            async with deadline, await self._client.send(target, request.body) as response:
                status = response.status
                body = await response.read()
        except TransportError as fault:
            failure, late = classify_exception(fault), deadline.expired()
            # After that long the provider may well have read it, and will bill it.
            estimate = Usage(request.input_tokens) if late else None
            result = Result("error", status, str(failure), error_message=no_answer_message(fault))
            return _Try(Completion(failure=failure, out_of_time=late), result, estimate)
        reply = (
            read_answer(model.wire, body, response.content_type)
            if status == 200
            else Reply(error=body or b"?")
        )
        if not reply.error:
            return self._judged(request, reply)
        error = read_error(reply.error)
        failure = classify(status, error)
        completion = Completion(
            failure=failure,
            overflow=error.overflow,
            headers=response.headers,
            refuses_usage_option=error.refuses_usage_option,
        )
        message = storable_message(error.said, response.request_info, jsonio.loads(request.body))
        return _Try(completion, Result("error", status, str(failure), reply, message))

    def _judged(self, request: ModelRequest, reply: Reply) -> _Try:
        said = [request.model.wire.decode(item) for item in reply.items]
        text = request.model.tidy(without_thinking("\n".join(m.text for m in said if m.text)))
        rejection = why_useless(reply, said, text) or request.model.validate(
            text, request.body, request.counted_tokens, request.earlier
        )
        tried = _Try(
            Completion(text, rejection=rejection), Result("rejected" if rejection else "ok", 200, "", reply)
        )
        if reply.usage:
            return tried
        output = sum(self._count(counted_text(message)) for message in said)
        return dataclasses.replace(tried, estimate=Usage(request.input_tokens, output_tokens=output))
