"""Fill in a ledger row: its usage from the reply, then its cost and savings from the prices."""

import os
import random
import re
from dataclasses import fields, replace
from operator import attrgetter

from proxy.spend.prices import Price, Prices
from proxy.store.records import CallRecord
from proxy.wire.reply import Reply, Usage

_USAGE_FIELDS = tuple(field.name for field in fields(Usage))
_USAGE_OF = attrgetter(*_USAGE_FIELDS)
# Quicker than the system's source, and apart from the one that a program around Pleat may seed.
_CHANCE = random.Random()
os.register_at_fork(after_in_child=_CHANCE.seed)
_LABEL_CHARS = 128
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def new_call_id(at_ms: int) -> str:
    """Ids sort by time, which keeps inserts at the end of the index."""
    return f"{at_ms:011x}{_CHANCE.getrandbits(56):014x}"


def label(text: str) -> str:
    """A name chosen by a client or provider, made fit for a row, a header and a log line."""
    return (
        text
        if len(text) <= _LABEL_CHARS and text.isprintable()
        else _UNPRINTABLE.sub("?", text[:_LABEL_CHARS])
    )


def usage_of(row: CallRecord) -> Usage:
    return Usage(*_USAGE_OF(row))


def enter_usage(row: CallRecord, usage: Usage, *, reported: bool) -> None:
    for name in _USAGE_FIELDS:
        setattr(row, name, getattr(usage, name))
    row.usage_source = "reported" if reported else "estimated"


def enter_reply(row: CallRecord, reply: Reply) -> None:
    row.response_model, row.service_tier, row.region = map(
        label, (reply.model, reply.service_tier, reply.region)
    )
    if reply.usage:
        enter_usage(row, reply.usage, reported=True)
    if reply.cost_nanos is not None:
        row.cost_nanos = reply.cost_nanos


def enter_cost(row: CallRecord, prices: Prices) -> None:
    """The provider's own cost wins. The row stays pending while the catalogue is loading."""
    if row.usage_source == "none" and row.cost_nanos is None:
        row.cost_source, row.cost_nanos = ("unknown", None) if row.outcome == "ok" else ("none", 0)
        return
    price = prices.find(
        row.upstream, row.request_model, row.at_ms, row.response_model, row.service_tier, row.region
    )
    if price is None and not prices.catalogue.loaded:
        return
    row.cost_source = "provider" if row.cost_nanos is not None else price.source if price else "unknown"
    if price:
        _enter_priced(row, price)
    if row.purpose == "summary":
        row.saved_nanos = -(row.cost_nanos or 0)


def _enter_priced(row: CallRecord, price: Price) -> None:
    usage = usage_of(row)
    cost = price.cost(usage)
    listed = cost.total_nanos
    billed = row.cost_nanos = listed if row.cost_nanos is None else row.cost_nanos

    def as_billed(nanos: int) -> int:
        """The list price only shares out a cost that the provider stated."""
        return nanos * billed // listed if listed else 0

    inputs = cost[:3] if billed == listed else tuple(map(as_billed, cost[:3]))
    row.uncached_nanos, row.cache_read_nanos, row.cache_write_nanos = inputs
    row.output_nanos = as_billed(listed - cost.fee_nanos) - sum(inputs)
    if not (row.other_uncached_tokens or row.other_cache_read_tokens or row.other_cache_write_tokens):
        return
    long_lived = usage.long_cache_write_tokens * 2 > usage.cache_write_tokens
    other = replace(
        usage,
        uncached_tokens=row.other_uncached_tokens,
        cache_read_tokens=row.other_cache_read_tokens,
        cache_write_tokens=row.other_cache_write_tokens,
        long_cache_write_tokens=row.other_cache_write_tokens if long_lived else 0,
        output_tokens=usage.output_tokens + row.other_output_tokens,
    )
    difference = as_billed(price.cost(other).total_nanos - listed)
    if row.shadow:
        row.shadow_saved_nanos = -difference
    else:
        row.saved_nanos = difference
