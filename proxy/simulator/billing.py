"""What the simulated provider counts and charges."""

from dataclasses import dataclass
from decimal import Decimal


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens of one call. The first three are disjoint and add up to the input."""

    uncached_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    long_cache_write_tokens: int = 0
    """Part of the writes."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    """Part of the output."""

    @property
    def input_tokens(self) -> int:
        return self.uncached_tokens + self.cache_read_tokens + self.cache_write_tokens


@dataclass(frozen=True, slots=True)
class Prices:
    """Dollars for a million tokens."""

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal
    long_cache_write: Decimal

    @classmethod
    def of(
        cls, input: str, output: str, cache_read: str = "", cache_write: str = "", long_cache_write: str = ""
    ) -> "Prices":
        """Prices from their decimal texts. A cache price that is left out equals the input's."""
        write = cache_write or input
        return cls(*map(Decimal, (input, output, cache_read or input, write, long_cache_write or write)))

    def cost_usd(self, usage: Usage) -> Decimal:
        return (
            usage.uncached_tokens * self.input
            + usage.cache_read_tokens * self.cache_read
            + (usage.cache_write_tokens - usage.long_cache_write_tokens) * self.cache_write
            + usage.long_cache_write_tokens * self.long_cache_write
            + usage.output_tokens * self.output
        ) / 1_000_000


def rough_count(text: str) -> int:
    """Estimate a text's tokens.

    Four bytes a token: near enough for English, code and Chinese, and it needs no vocabulary.
    """
    return ((len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))) + 3) // 4
