"""Give a ledger row its cost and its savings."""

import dataclasses

from msgspec.structs import replace

from proxy.faults import contained
from proxy.spend.rows import usage_of
from proxy.store.records import CallRecord
from proxy.upstream.prices import Price, Prices
from proxy.wire.reply import Usage


def priced(row: CallRecord, prices: Prices) -> CallRecord:
    """The row with its cost. The provider's own figure wins. It stays pending while the catalogue loads."""
    with contained("pricing"):
        return _priced(row, prices)
    return replace(row, cost_source="unknown" if row.cost_nanos is None else "provider")


def _priced(row: CallRecord, prices: Prices) -> CallRecord:
    if row.usage_source == "none" and row.cost_nanos is None:
        if row.outcome in ("error", "refused"):
            return replace(row, cost_source="none", cost_nanos=0)
        return replace(row, cost_source="unknown")
    price = prices.likely(
        row.upstream, row.request_model, row.at_ms, row.response_model, row.service_tier, row.region
    )
    if price is None and not prices.catalogue.loaded:
        return row
    usage = usage_of(row)
    if row.cost_nanos is not None:
        columns = _cost_columns(row, usage, price) if price and not price.stand_in else {}
        row = replace(row, cost_source="provider", cost_omits="", **columns)
    elif price is None:
        return replace(row, cost_source="unknown")
    elif price.stand_in:
        nanos = price.cost(usage).total_nanos
        return replace(row, cost_source="unknown", stand_in_model=price.stand_in, stand_in_nanos=nanos)
    else:
        omits = " ".join([*row.cost_omits.split(), *price.omits(usage)])
        row = replace(row, cost_source=price.source, cost_omits=omits, **_cost_columns(row, usage, price))
    return replace(row, saved_nanos=-(row.cost_nanos or 0)) if row.purpose == "summary" else row


def _cost_columns(row: CallRecord, usage: Usage, price: Price) -> dict[str, int]:
    cost = price.cost(usage)
    listed = cost.total_nanos
    billed = listed if row.cost_nanos is None else row.cost_nanos

    def as_billed(nanos: int) -> int:
        """A listed amount's share of the cost, which the provider may have stated itself."""
        return nanos * billed // listed if listed else 0

    uncached, read, written = cost[:3] if billed == listed else map(as_billed, cost[:3])
    columns = {
        "cost_nanos": billed,
        "uncached_nanos": uncached,
        "cache_read_nanos": read,
        "cache_write_nanos": written,
        "output_nanos": as_billed(listed - cost.fee_nanos) - uncached - read - written,
    }
    if row.cache_miss_tokens:
        extra = listed - price.cost(_with_a_hit(row, usage)).total_nanos
        columns["cache_miss_nanos"] = as_billed(max(0, extra))
    if row.tool_set:
        columns["tool_schema_nanos"] = _tools_nanos(row, read, uncached + written)
    if row.other_uncached_tokens or row.other_cache_read_tokens or row.other_cache_write_tokens:
        difference = as_billed(price.cost(_counterfactual(row, usage)).total_nanos - listed)
        columns |= {"shadow_saved_nanos": -difference} if row.shadow else {"saved_nanos": difference}
    return columns


def _with_a_hit(row: CallRecord, usage: Usage) -> Usage:
    """The usage, had the missed tokens been read from the cache."""
    read = usage.cache_read_tokens + row.cache_miss_tokens
    written = max(0, usage.cache_write_tokens - row.cache_miss_tokens)
    if row.cache_miss_cause == "unmarked":  # a marker would have had the rest written, which costs extra
        written = usage.input_tokens - read
    return dataclasses.replace(
        usage,
        uncached_tokens=usage.input_tokens - read - written,
        cache_read_tokens=read,
        cache_write_tokens=written,
        long_cache_write_tokens=usage.long_cache_write_tokens * written // max(1, usage.cache_write_tokens),
    )


def _tools_nanos(row: CallRecord, read_nanos: int, fresh_nanos: int) -> int:
    """The cost of the tools' definitions. They open the prompt, so they are the first to be cached."""
    tokens = min(row.tool_schema_tokens, row.input_tokens)
    read, fresh_tokens = min(tokens, row.cache_read_tokens), row.input_tokens - row.cache_read_tokens
    cached_nanos = read_nanos * read // max(1, row.cache_read_tokens)
    return cached_nanos + fresh_nanos * (tokens - read) // max(1, fresh_tokens)


def _counterfactual(row: CallRecord, usage: Usage) -> Usage:
    long_lived = usage.long_cache_write_tokens * 2 > usage.cache_write_tokens
    return dataclasses.replace(
        usage,
        uncached_tokens=row.other_uncached_tokens,
        cache_read_tokens=row.other_cache_read_tokens,
        cache_write_tokens=row.other_cache_write_tokens,
        long_cache_write_tokens=row.other_cache_write_tokens if long_lived else 0,
        output_tokens=usage.output_tokens + row.other_output_tokens,
    )
