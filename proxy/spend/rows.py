"""Build a ledger row from the values that a call's stages returned.

A new column is a field of `CallRecord`, a migration, and a field of the value here that knows it.
"""

from dataclasses import fields
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import asdict

from proxy.spend.labels import Labels, label
from proxy.store.records import CallRecord, Outcome
from proxy.wire.reply import Reply, Usage

_USAGE_FIELDS = tuple(field.name for field in fields(Usage))
_USAGE_VALUES = attrgetter(*_USAGE_FIELDS)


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


class Result(Struct, frozen=True):
    """How a call ended."""

    outcome: Outcome
    status: int = 0
    error_class: str = ""
    reply: Reply | None = None


def build_row(
    labels: Labels,
    prompt: SentPrompt,
    result: Result,
    *,
    estimate: Usage | None = None,
    counterfactual: Usage | None = None,
    latency_ms: int = 0,
    added_us: int = 0,
) -> CallRecord:
    """A row without its cost. An `estimate` stands in for usage that the provider left out."""
    columns = asdict(labels) | asdict(prompt)
    if reply := result.reply:
        columns["response_model"], columns["cost_nanos"] = label(reply.model), reply.cost_nanos
        columns["service_tier"], columns["region"] = label(reply.service_tier), label(reply.region)
    if usage := estimate or (reply and reply.usage):
        columns.update(zip(_USAGE_FIELDS, _USAGE_VALUES(usage), strict=True))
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
        latency_ms=latency_ms,
        added_us=added_us,
    )


def usage_of(row: CallRecord) -> Usage:
    return Usage(*_USAGE_VALUES(row))
