"""Build a ledger row from its labels and from the values that a call's stages returned.

A new column is a field of `CallRecord`, a migration, and a field of the value here that knows it.
"""

import hashlib
import os
import random
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from proxy.store.records import CallRecord, HoldoutGroup, MissCause, Outcome, Purpose
from proxy.text import label
from proxy.wire.reply import USAGE_FIELDS, Reply, Usage, usage_values

# Quicker than the system's source, and apart from the one that a program around Pleat may seed.
_RANDOM = random.Random()
os.register_at_fork(after_in_child=_RANDOM.seed)


class Labels(Struct, frozen=True, kw_only=True):
    """The columns of a row that are known before the call is sent. `CallRecord` describes them."""

    id: str
    at_ms: int
    purpose: Purpose = "client"
    conversation: str = ""
    task: str = ""
    turn: int = 0
    thread: str = ""
    exchange: str = ""
    caller: str = ""
    tag: str = ""
    upstream: str = ""
    api: str = ""
    request_model: str = ""
    region: str = ""
    shadow: bool = False
    subscription: str = ""
    holdout_group: HoldoutGroup = ""
    holdout_ppm: int = 0
    holdout_due: bool = False
    end_user: str = ""
    project: str = ""
    trace_id: str = ""
    traceparent: str = ""
    """The client's header, for the call's span. It is no column."""


def new_call_id(at_ms: int) -> str:
    """A unique id. Ids sort by time, which keeps inserts at the end of the index."""
    return f"{at_ms:011x}{random_hex(14)}"


def random_hex(chars: int) -> str:
    """Digits for an id. They are no secret."""
    return _RANDOM.randbytes(chars // 2).hex()


class SentPrompt(Struct, frozen=True, kw_only=True):
    """The columns that describe what was sent, in the provider's tokens. `CallRecord` describes them."""

    tokens_original: int = 0
    tokens_forwarded: int = 0
    window_tokens: int = 0
    system_tokens: int = 0
    tool_schema_tokens: int = 0
    result_tokens: int = 0
    dialogue_tokens: int = 0
    compaction: str = ""
    checkpoint_id: str = ""
    compactions: int = 0
    files_reread: int = 0
    edits_failed: int = 0
    unfoldings: int = 0


class Result(Struct, frozen=True):
    """How a call ended."""

    outcome: Outcome
    status: int = 0
    error_class: str = ""
    reply: Reply | None = None
    error_message: str = ""


class Waste(Struct, frozen=True, kw_only=True):
    """The columns that say what a call spent for nothing. `CallRecord` describes them."""

    cache_miss: str = ""
    cache_miss_cause: MissCause | Literal[""] = ""
    cache_miss_tokens: int = 0
    tool_set: str = ""
    unused_tools: str = ""
    in_loop: bool = False
    tool_calls: int = 0
    tool_errors: int = 0


def build_row(
    labels: Labels,
    prompt: SentPrompt,
    result: Result,
    *,
    estimate: Usage | None = None,
    counterfactual: Usage | None = None,
    waste: Waste | None = None,
    latency_ms: int = 0,
    added_us: int = 0,
    request_id: str = "",
) -> CallRecord:
    """A row without its cost. An `estimate` stands in for usage that the provider left out."""
    columns = asdict(labels) | asdict(prompt)
    del columns["traceparent"]
    if waste:
        columns |= asdict(waste)
    if reply := result.reply:
        columns["response_model"], columns["cost_nanos"] = label(reply.model), reply.cost_nanos
        columns["service_tier"], columns["region"] = (
            label(reply.service_tier),
            labels.region or label(reply.region),
        )
        if reply.job or reply.cost_omits:
            columns["job"], columns["cost_omits"] = job_key(reply.job), " ".join(reply.cost_omits)
    if usage := estimate or (reply and reply.usage):
        columns.update(zip(USAGE_FIELDS, usage_values(usage), strict=True))
        columns["usage_source"] = "estimated" if estimate else "reported"
    if counterfactual:
        columns["other_uncached_tokens"] = counterfactual.uncached_tokens
        columns["other_cache_read_tokens"] = counterfactual.cache_read_tokens
        columns["other_cache_write_tokens"] = counterfactual.cache_write_tokens
        columns["other_output_tokens"] = counterfactual.output_tokens
    return CallRecord(
        **columns,
        outcome=result.outcome,
        status=result.status,
        error_class=result.error_class,
        error_message=result.error_message,
        latency_ms=latency_ms,
        added_us=added_us,
        provider_request_id=label(request_id),
    )


def extra_row(call: CallRecord, row_id: str, work: Reply, at_ms: int) -> CallRecord:
    """The row for work that the provider reported apart from the call that asked for it."""
    model = label(work.model) or call.request_model
    labels = replace(labels_of(call), id=row_id, at_ms=at_ms, purpose="extra", request_model=model)
    return build_row(labels, SentPrompt(), Result("ok", 200, reply=work))


def job_key(provider_id: str) -> str:
    """What the ledger knows a job by. The provider's own id would lead to its content."""
    return provider_id and hashlib.sha256(provider_id.encode(errors="replace")).hexdigest()[:24]


def labels_of(row: CallRecord) -> Labels:
    return Labels(**{name: getattr(row, name) for name in Labels.__struct_fields__ if name != "traceparent"})


def usage_of(row: CallRecord) -> Usage:
    return Usage(*usage_values(row))
