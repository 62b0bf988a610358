"""Send one request of Pleat's own to a model: within the budgets, booked, judged and retried."""

import asyncio
import dataclasses
import random
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from proxy import jsonio
from proxy.config import Config
from proxy.history.entry import counted_text
from proxy.history.message import Message
from proxy.history.tokens import Count
from proxy.jsonio import as_list, as_object
from proxy.ledger.accounting import Accounting
from proxy.ledger.budgets import BudgetRefusal, Demand
from proxy.ledger.rows import Labels, Result, SentPrompt, build_row, new_call_id
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.failures import (
    Failure,
    classify,
    classify_exception,
    no_answer_message,
    retry_delay_seconds,
    storable_message,
)
from proxy.upstream.model_facts import ModelFacts
from proxy.upstream.target import Target
from proxy.wire import Wire
from proxy.wire.errors import Overflow, read_error
from proxy.wire.headers import request_id
from proxy.wire.reply import Reply, Usage
from proxy.wire.request import Request
from proxy.wire.vendor import region_of

Validator = Callable[[str, bytes, int, str], str]
"""From an answer, the request's body and tokens, and the answer before: why it is of no use, or nothing."""

_TAGS = r"(?:seed:)?think(?:ing)?|reasoning|thought"
_THINKING_START = re.compile(rf"\s*(?:<(?:{_TAGS})>|\[THINK\])")
_THINKING_END = re.compile(rf"(?<![`'\"])(?:</(?:{_TAGS})>|\[/THINK\])|</(?:{_TAGS})>(?![`'\"])")


@dataclass(frozen=True, slots=True)
class Model:
    """A model at one upstream, and on whose account it is asked."""

    name: str
    target: Target
    wire: Wire
    config: Config
    labels: Labels
    """For the rows of its calls. Each gets an id of its own."""
    ratio: float = 1.0
    """Its tokens for each of Pleat's."""
    like: Request | None = None
    """A request that this server has taken, from which ours start."""
    tidy: Callable[[str], str] = str
    """Is applied to an answer before it is validated."""
    validate: Validator = lambda *_: ""

    def untuned(self) -> "Model":
        """The model, asked without the sampling and reasoning settings that the client chose for it."""
        # A format takes those over only from a request that names the same model.
        return dataclasses.replace(self, like=self.like and dataclasses.replace(self.like, model=""))


@dataclass(frozen=True, slots=True)
class Completion:
    """A model's answer, or why there is none."""

    text: str = ""
    failure: Failure | None = None
    overflow: Overflow | None = None
    rejection: str = ""
    """Why a reply that did come is of no use."""
    headers: Mapping[str, str] = field(default_factory=dict)
    over_budget: bool = False
    out_of_time: bool = False
    """It used all its time. Another try would too, and would hold a small server's only slot meanwhile."""
    refuses_usage_option: bool = False

    @property
    def ok(self) -> bool:
        return not (self.failure or self.rejection)

    @property
    def problem(self) -> str:
        return f"{self.failure}: {self.failure.advice}" if self.failure else self.rejection


def read_answer(wire: Wire, body: bytes, content_type: str) -> Reply:
    if framing := wire.framing.of_reply(content_type, body):
        return wire.read_events(framing.payloads(body))
    try:
        return wire.read_reply(jsonio.as_object(jsonio.loads(body)))
    except ValueError:
        return Reply(error=body or b"?")


def why_useless(reply: Reply, said: list[Message], text: str) -> str:
    """Why a reply is no answer, whatever the question was. Empty if it may be one."""
    if any(message.calls for message in said):
        return "the model called a tool"
    parts = (as_object(part) for item in reply.items for part in [item, *as_list(item.get("content"))])
    if any(part.get("refusal") for part in parts):
        return "the model declined"
    if not reply.finished:
        return "the model stopped before it had finished; summary_max_tokens may be too low for it"
    return "" if text else "the model wrote nothing"


def without_thinking(text: str) -> str:
    """The answer without the thinking that local servers often leave in it.

    Many chat templates write the opening tag themselves, so only the closing one shows. A quoted tag stays.
    """
    if end := _THINKING_END.search(text):
        return text[end.end() :].strip()
    return "" if _THINKING_START.match(text) else text.strip()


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
    request_id: str = ""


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
            region=region_of(model.target.url),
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
            row = build_row(
                labels,
                prompt,
                tried.result,
                estimate=tried.estimate,
                latency_ms=latency_ms,
                request_id=tried.request_id,
            )
            self._accounting.record(row, model.config.prices, reservation, traceparent=labels.traceparent)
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
            return dataclasses.replace(self._judged(request, reply), request_id=request_id(response.headers))
        error = read_error(reply.error)
        failure = classify(status, error)
        completion = Completion(
            failure=failure,
            overflow=error.overflow,
            headers=response.headers,
            refuses_usage_option=error.refuses_usage_option,
        )
        message = storable_message(error.said, response.request_info, jsonio.loads(request.body))
        return _Try(
            completion,
            Result("error", status, str(failure), reply, message),
            None,
            request_id(response.headers),
        )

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
