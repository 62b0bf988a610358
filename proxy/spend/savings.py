"""The usage of the call that was not made, with the provider's cache counted.

Between compactions, the original and the compacted prompt end in the same new tokens, and differ by a
stretch that is cached whenever the rest is. On the call that compacts, the original would still have
found its cache, and the compacted prompt does not.
"""

from dataclasses import dataclass

from proxy.store.records import CallRecord

# A summary from the cache reads the prompt that is folded, which is about this many times the new one.
_FOLDED_RATIO = 3


@dataclass(frozen=True, slots=True)
class Comparison:
    """Sizes in Pleat's own count."""

    original_tokens: int
    compacted_tokens: int
    fixed_tokens: int
    """The system prompt and tools, which stay cached through a compaction."""
    new_tokens: int
    """What the previous call did not have."""
    switched: bool
    """This call is the first on its checkpoint."""
    cache_warm: bool
    """The previous call was lately, and the provider was caching."""
    summary_tokens: int = 0
    """In shadow mode, the summary that would have been bought for this call."""


def enter_comparison(row: CallRecord, sizes: Comparison) -> None:
    billed = row.input_tokens
    sent, other = sizes.compacted_tokens, sizes.original_tokens
    if row.shadow:
        sent, other = other, sent
    if not billed or sent == other:
        return
    scale = billed / sent
    other_tokens, fixed = round(other * scale), round(sizes.fixed_tokens * scale)
    found_cache = row.cache_read_tokens > (fixed + billed - sizes.new_tokens * scale) / 2
    if sizes.switched and row.shadow:
        read = min(row.cache_read_tokens, fixed)
    elif sizes.switched and sizes.cache_warm:
        read = other_tokens - round(sizes.new_tokens * scale)
    elif found_cache:
        read = row.cache_read_tokens + other_tokens - billed
    else:
        read = row.cache_read_tokens
    row.other_cache_read_tokens = read = max(0, min(read, other_tokens))
    fresh = other_tokens - read
    if row.cache_write_tokens:
        row.other_uncached_tokens = min(fresh, row.uncached_tokens)
        row.other_cache_write_tokens = fresh - row.other_uncached_tokens
    else:
        row.other_uncached_tokens = fresh
    if sizes.summary_tokens:
        row.other_output_tokens = sizes.summary_tokens
        if found_cache:
            row.other_cache_read_tokens += _FOLDED_RATIO * other_tokens
        else:
            row.other_uncached_tokens += other_tokens
