"""One client's call, from its admission to its ledger row."""

import asyncio
import time
from dataclasses import dataclass, field
from urllib.parse import quote

import msgspec
from aiohttp import web

from proxy.compaction.call import Call, Plan
from proxy.faults import contained
from proxy.history.entry import counted_text
from proxy.history.estimate import estimate_tokens
from proxy.server.access import Caller
from proxy.server.refusal import Refusal
from proxy.server.services import Services
from proxy.spend.budgets import BudgetRefusal, Reservation
from proxy.spend.rows import enter_reply, enter_usage, label, new_call_id, usage_of
from proxy.store.records import CallRecord, Outcome
from proxy.upstream.failures import classify_exception, describe_exception
from proxy.upstream.routing import BadRoute, Route
from proxy.upstream.target import Target, client_target
from proxy.wire import Wire
from proxy.wire import headers as names
from proxy.wire.reply import Reply, Usage
from proxy.wire.request import Request

_COUNTED_REPLY_CHARS = 50_000
_HEADER_SAFE = " !\"#$&'()*+,/:;<=>?@[]^`{|}"


@dataclass(slots=True)
class Exchange:
    services: Services
    http: web.Request
    route: Route
    caller: Caller
    wire: Wire
    """Where the route is none of the three, the format that errors and usage most likely have."""
    started: float = field(default_factory=time.perf_counter)
    row: CallRecord = field(init=False)
    target: Target = field(init=False)
    request: Request | None = None
    """None where Pleat could not read it."""
    call: Call | None = None
    plan: Plan | None = None
    shadow_plan: asyncio.Task[Plan] | None = None
    reservation: Reservation | None = None
    sending: bool = False
    """The provider has the call, and has not refused it."""
    booked: bool = False

    def __post_init__(self) -> None:
        headers, at_ms = self.http.headers, self.services.books.now_ms()
        self.row = CallRecord(
            id=new_call_id(at_ms),
            at_ms=at_ms,
            conversation=label(headers.get("x-pleat-conversation") or names.session_name(headers)),
            caller=self.caller.name,
            tag=label(headers.get("x-pleat-tag") or self.route.tag),
            api=self.route.wire.name if self.route.wire else "other",
            shadow=self.services.settings.shadow,
        )

    @property
    def is_billed(self) -> bool:
        """Whether it gets a row even if its reply reports no usage."""
        return bool(self.route.wire or (self.route.generates and self.row.status == 200))

    def aim(self, model: str) -> None:
        http, caller, model = self.http, self.caller, model or self.route.info.model
        try:
            upstream, credential = self.services.router.choose(self.route, model, http.headers)
        except BadRoute as fault:
            raise Refusal(404, "unknown_upstream", str(fault)) from None
        query = http.rel_url.raw_query_string
        if caller.own_key:
            query = "&".join(
                pair
                for pair in query.split("&")
                if quote(caller.own_key, "") not in pair and caller.own_key not in pair
            )
        self.target = client_target(
            upstream, self.route, query, http.headers, with_credential=credential, withheld=caller.withheld
        )
        if upstream.base_url.startswith("http:"):  # Pleat itself speaks no TLS, so only this can be a loop
            hops = self.target.headers.popall("via", [])
            self.target.headers["via"] = ", ".join([*hops, f"1.1 {self.services.instance}"])
        self.row.upstream, self.row.request_model = upstream.name, label(model)

    async def reserve(self, reply_limit: int, unread_tokens: int = 0) -> None:
        if not self.services.settings.budgets:
            return
        call, plan, refused = self.call, self.plan, ""
        with contained("the budgets"):
            tokens = call.scaled(plan.view.tokens()) if call and plan else self.row.tokens_forwarded
            try:
                budgets = self.services.books.budgets
                self.reservation = await budgets.reserve(self.row, tokens + unread_tokens, reply_limit)
            except BudgetRefusal as refusal:
                refused = str(refusal)
        if refused:
            self.row.error_class = "budget"
            self.enter_sizes()
            self.book("refused")
            raise Refusal(429, "budget", refused, names.NO_RETRY | self.reply_headers())

    def unreachable(self, fault: BaseException) -> Refusal:
        """Book a call that got no whole reply, and explain that to the client."""
        failure = classify_exception(fault)
        self.row.error_class = str(failure)
        if (self.route.wire or self.row.request_model) and not self.route.counts_tokens:
            self.book("incomplete" if self.row.status == 200 else "error")
        message = (
            f"Pleat got no answer from its upstream {self.target.upstream.base_url}: "
            f"{describe_exception(fault)}; {failure.advice}."
        )
        return Refusal(
            504 if isinstance(fault, TimeoutError) else 502,
            f"upstream_{failure}",
            message,
            self.reply_headers(),
        )

    def reply_headers(self) -> dict[str, str]:
        row, name = self.row, self.row.conversation
        return {
            "x-pleat-call-id": row.id,
            "x-pleat-conversation": name if name.isascii() and name.isalnum() else quote(name, _HEADER_SAFE),
            "x-pleat-compaction": row.compaction,
            "x-pleat-tokens-original": str(row.tokens_original),
            "x-pleat-tokens-forwarded": str(row.tokens_forwarded),
        }

    def change_plan(self, plan: Plan) -> None:
        """The row's sizes were those of the last plan, and are entered again."""
        self.plan = plan
        if self.call:
            self.call.counted = False

    def enter_sizes(self) -> None:
        """Counts what is new, so it is left until the request has gone wherever that can be."""
        if self.call and self.plan and not self.call.counted:
            with contained("counting"):
                self.services.engine.measuring.enter_sizes(self.call, self.plan)

    def abandon(self) -> None:
        """Close the accounts of a call that has ended without being booked."""
        if self.shadow_plan:
            self.shadow_plan.cancel()
        if self.booked:
            return
        if self.route.wire and not self.route.counts_tokens and (self.sending or self.row.status):
            self.enter_sizes()
            self.book("partial" if self.sending else "error")
        elif self.reservation:
            with contained("the budgets"):
                self.services.books.budgets.release(self.reservation, self.row.id)

    def book_attempt(self) -> None:
        """The provider refused this form of the call, and another is about to be sent."""
        row = self.row
        with contained("the books"):
            attempt = msgspec.structs.replace(
                row, id=new_call_id(row.at_ms), purpose="attempt", outcome="error"
            )
            self.services.books.record(attempt)
        row.status, row.error_class = 0, ""

    def book(self, outcome: Outcome, reply: Reply | None = None) -> None:
        """Only the first time counts. The row is on disk when this returns."""
        if self.booked:
            return
        self.booked, row, reply = True, self.row, reply or Reply(output_counted=False)
        row.outcome, row.latency_ms = outcome, int((time.perf_counter() - self.started) * 1000)
        with contained("reading the usage"):
            enter_reply(row, reply)
            wrote = outcome == "error" and any(counted_text(self.wire.decode(item)) for item in reply.items)
            if (outcome in ("ok", "incomplete", "partial") or reply.usage or wrote) and not reply.deferred:
                self._estimate_what_is_missing(reply)
            if self.call and self.plan and row.usage_source != "none":
                self.services.engine.measuring.learn_from_usage(self.call, self.plan)
        with contained("the books"):
            self.services.books.record(row, self.reservation)
            if self.call and self.plan:
                self.services.aftermath.follow(self.call, self.plan, reply.items)

    def _estimate_what_is_missing(self, reply: Reply) -> None:
        """The provider bills for what it read and wrote, whether or not it got to say how much."""
        if self.row.api == "other" or (reply.usage and reply.usage.input_tokens and reply.output_counted):
            return
        usage = Usage(self.row.tokens_forwarded)
        if reply.usage and reply.usage.input_tokens:
            usage = usage_of(self.row)
        elif self.call and self.plan:
            usage = self.services.engine.measuring.likely_usage(self.call, self.plan)
        said = "".join(counted_text(self.wire.decode(item)) for item in reply.items)
        count = self.services.tokenizer.count if len(said) < _COUNTED_REPLY_CHARS else estimate_tokens
        usage.output_tokens = max(self.row.output_tokens, count(said))
        enter_usage(self.row, usage, reported=False)
