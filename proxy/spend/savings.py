"""The usage of the call that was not made, with the provider's cache counted.

Between compactions, the original and the compacted prompt end in the same new tokens, and differ by a
stretch that is cached whenever the rest is. On the call that compacts, the original would still have
found its cache, and the compacted prompt does not.
"""

from dataclasses import dataclass

from proxy.wire.reply import Usage

# A summary from the cache reads the prompt that is folded, which is about this many times the new one.
_FOLDED_RATIO = 3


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
