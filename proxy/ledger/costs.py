"""Give a row its cost and its savings, and give a price later to rows that had none.

Between compactions, the original and the compacted prompt end in the same new tokens, and differ by a
stretch that is cached whenever the rest is. On the call that compacts, the original would still have
found its cache, and the compacted prompt does not.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from proxy import jsonio
from proxy.faults import contained
from proxy.ledger.rows import usage_of
from proxy.store import Store
from proxy.store.records import CallRecord
from proxy.upstream.prices import Price, Prices
from proxy.wire.reply import Usage

# A summary from the cache reads the prompt that is folded, which is about this many times the new one.
_FOLDED_RATIO = 3

_BATCH_ROWS = 256


@dataclass(frozen=True, slots=True)
class Comparison:
    """The original and the compacted prompt side by side, in Pleat's own count."""

    original_tokens: int
    compacted_tokens: int
    fixed_tokens: int
    """The start of the prompt, which stays cached through a compaction."""
    new_tokens: int
    """What the previous call did not have."""
    switched: bool
    """This call is the first on its checkpoint."""
    cache_warm: bool
    """The previous call was lately, and the provider was caching."""
    summary_tokens: int = 0
    """In shadow mode, the summary that would have been bought for this call."""
    shadow: bool = False
    """The original was sent, so the call that was not made is the compacted one."""


def counterfactual(usage: Usage, sizes: Comparison) -> Usage | None:
    """The input that the other prompt would have been billed, and any output beyond this call's."""
    billed = usage.input_tokens
    sent, other = sizes.compacted_tokens, sizes.original_tokens
    if sizes.shadow:
        sent, other = other, sent
    if not billed or sent == other:
        return None
    scale = billed / sent
    other_tokens, fixed = round(other * scale), round(sizes.fixed_tokens * scale)
    found_cache = usage.cache_read_tokens > (fixed + billed - sizes.new_tokens * scale) / 2
    if sizes.switched and sizes.shadow:
        read = min(usage.cache_read_tokens, fixed)
    elif sizes.switched and sizes.cache_warm:
        read = other_tokens - round(sizes.new_tokens * scale)
    elif found_cache and not sizes.switched:
        read = usage.cache_read_tokens + other_tokens - billed
    else:
        read = usage.cache_read_tokens
    read = max(0, min(read, other_tokens))
    fresh = other_tokens - read
    uncached = min(fresh, usage.uncached_tokens) if usage.cache_write_tokens else fresh
    written = fresh - uncached
    if sizes.summary_tokens and found_cache:
        read += _FOLDED_RATIO * other_tokens
    elif sizes.summary_tokens:
        uncached += other_tokens
    return Usage(uncached, read, written, output_tokens=sizes.summary_tokens)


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


class Repriced(NamedTuple):
    """What came of pricing the rows that lacked a price."""

    rows: int
    cost_nanos: int


def no_price_notice(model: str, stand_in: str) -> str:
    """That a model has no price, what follows from it, and the remedy."""
    meanwhile = (
        f"Budgets and compaction go by the prices of {stand_in}"
        if stand_in
        else "Budgets cannot count its calls, and refuse them unless budget_unpriced is allow"
    )
    return f"{model} has no price, so its cost is unknown. {meanwhile}. To mend that, {price_remedy(model)}."


def price_remedy(model: str) -> str:
    table = f"[models.{jsonio.dumps(model).decode()}]"
    return (
        "run `pleat prices --refresh`, or set price_as, or input_usd_per_mtok and output_usd_per_mtok, "
        f"under {table}; then run `pleat reload` and `pleat prices --reprice`"
    )


def reprice(store: Store, prices: Prices) -> Repriced:
    """Price the rows that have usage but no cost. Those that still have no price get today's stand-in."""
    prices.catalogue.load()
    rows = cost_nanos = after_seq = 0
    while True:
        with store.read() as reader:
            page, after_seq = reader.calls_without_price(after_seq, _BATCH_ROWS)
        if not page:
            return Repriced(rows, cost_nanos)
        changed = [new for old in page if (new := _priced_afresh(old, prices)) != old]
        if changed:
            store.set_costs(changed)
        costs = [row.cost_nanos for row in changed if row.cost_nanos is not None]
        rows, cost_nanos = rows + len(costs), cost_nanos + sum(costs)


def _priced_afresh(row: CallRecord, prices: Prices) -> CallRecord:
    new = priced(replace(row, stand_in_model="", stand_in_nanos=0), prices)
    # Other settings than the server's may not know the family. That must not give a budget its money back.
    return new if new.cost_nanos is not None or new.stand_in_model else row
