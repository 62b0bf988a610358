"""The calls that Pleat makes itself: booked, classified, and retried where that can help."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from proxy import jsonio
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.history.message import Message
from proxy.spend.accounting import Accounting
from proxy.spend.budgets import BudgetRefusal
from proxy.spend.rows import enter_reply, enter_usage, new_call_id
from proxy.store.records import CallRecord
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.failures import Failure, classify, classify_exception, retry_delay_seconds
from proxy.upstream.target import Target
from proxy.wire import Wire
from proxy.wire.errors import Overflow, read_error
from proxy.wire.reply import Reply, Usage


@dataclass(slots=True)
class ModelRequest:
    target: Target
    wire: Wire
    body: bytes
    row: CallRecord
    """The purpose, conversation, caller, tag and model for the rows of its calls."""
    input_tokens: int
    reply_tokens: int
    timeout_seconds: float


@dataclass(slots=True)
class Completion:
    text: str = ""
    failure: Failure | None = None
    overflow: Overflow | None = None
    objection: str = ""
    """Why a reply that did come is of no use."""
    headers: Mapping[str, str] = field(default_factory=dict)
    over_budget: bool = False
    out_of_time: bool = False
    """It used all its time. Another try would too, and would hold a small server's only slot meanwhile."""

    @property
    def ok(self) -> bool:
        return not (self.failure or self.objection)

    @property
    def problem(self) -> str:
        return f"{self.failure}: {self.failure.advice}" if self.failure else self.objection


class ModelSender:
    def __init__(self, client: UpstreamClient, books: Accounting, count: Count) -> None:
        self._client, self._books, self._count = client, books, count

    async def ask(
        self, question: ModelRequest, objection_to: Callable[[str], str] = lambda text: ""
    ) -> Completion:
        """Every try is a row."""
        retries = 0
        while True:
            answer = await self._try(question, objection_to)
            if not (answer.failure and answer.failure.retryable) or answer.out_of_time:
                return answer
            delay = retry_delay_seconds(retries, answer.headers, time.time(), random.random())
            if delay is None:
                return answer
            await asyncio.sleep(delay)
            retries += 1

    async def _try(self, question: ModelRequest, objection_to: Callable[[str], str]) -> Completion:
        at_ms, started = self._books.now_ms(), time.monotonic()
        row = msgspec.structs.replace(
            question.row,
            id=new_call_id(at_ms),
            at_ms=at_ms,
            upstream=question.target.upstream.name,
            api=question.wire.name,
        )
        row.tokens_original = row.tokens_forwarded = question.input_tokens
        try:
            reservation = await self._books.budgets.reserve(row, question.input_tokens, question.reply_tokens)
        except BudgetRefusal as refusal:
            return Completion(objection=str(refusal), over_budget=True)
        answer = Completion(failure=Failure.NETWORK)
        deadline = asyncio.timeout(question.timeout_seconds or None)
        try:
            async with deadline:
                answer = await self._exchange(question, row)
            answer.objection = answer.objection or ("" if answer.failure else objection_to(answer.text))
            row.outcome = "error" if answer.failure else "rejected" if answer.objection else "ok"
        except TransportError as fault:
            answer = Completion(failure=classify_exception(fault), out_of_time=deadline.expired())
            row.outcome = "error"
            if answer.out_of_time:  # the provider may well have read it, and will bill it
                enter_usage(row, Usage(question.input_tokens), reported=False)
        except asyncio.CancelledError:
            answer, row.outcome = Completion(), "partial"
            enter_usage(row, Usage(question.input_tokens), reported=False)
            raise
        finally:
            row.error_class = str(answer.failure or "")
            row.latency_ms = int((time.monotonic() - started) * 1000)
            self._books.record(row, reservation)
        return answer

    async def _exchange(self, question: ModelRequest, row: CallRecord) -> Completion:
        target = question.target.for_internal_call(row.purpose)
        async with await self._client.send(target, question.body) as response:
            row.status, body = response.status, await response.read()
        reply = (
            _read(question.wire, body, response.content_type)
            if row.status == 200
            else Reply(error=body or b"?")
        )
        enter_reply(row, reply)
        if reply.error:
            error = read_error(reply.error)
            return Completion(
                failure=classify(row.status, error), overflow=error.overflow, headers=response.headers
            )
        said = [question.wire.decode(item) for item in reply.items]
        if not reply.usage:
            output = sum(self._count(counted_text(message)) for message in said)
            enter_usage(row, Usage(question.input_tokens, output_tokens=output), reported=False)
        text = "\n".join(message.text for message in said if message.text)
        return Completion(_without_thinking(text), objection=_objection(reply, said))


def _read(wire: Wire, body: bytes, content_type: str) -> Reply:
    if wire.framing.is_stream(content_type, body):
        return wire.read_events(wire.framing.payloads(body))
    try:
        return wire.read_reply(jsonio.as_object(jsonio.loads(body)))
    except ValueError:
        return Reply(error=body or b"?")


def _objection(reply: Reply, said: list[Message]) -> str:
    if any(message.calls for message in said):
        return "the model called a tool"
    if not reply.finished:
        return "the model stopped before it had finished; summary_max_tokens may be too low for it"
    return "" if any(_without_thinking(message.text) for message in said) else "the model wrote nothing"


def _without_thinking(text: str) -> str:
    """Local servers often leave a model's thinking in its answer."""
    return (text.rpartition("</think>")[2] if text.lstrip().startswith("<think>") else text).strip()
