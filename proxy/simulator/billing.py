"""What the simulated provider counts, caches and charges. Its cache matches whole blocks, from the start."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate

from xxhash import xxh3_128_digest

MINIMUM_TOKENS = 1024
_STEP_TOKENS = 128
_LOOKBACK_BLOCKS = 20
_WRITTEN_BREAKPOINTS = 3
_SHORT_SECONDS = 300


@dataclass(frozen=True, slots=True)
class SimulatedUsage:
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
class Tariff:
    """Dollars for a million tokens."""

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal
    long_cache_write: Decimal

    @classmethod
    def of(
        cls, input: str, output: str, cache_read: str = "", cache_write: str = "", long_cache_write: str = ""
    ) -> "Tariff":
        """Prices from their decimal texts. A cache price that is left out equals the input's."""
        write = cache_write or input
        return cls(*map(Decimal, (input, output, cache_read or input, write, long_cache_write or write)))

    def cost_usd(self, usage: SimulatedUsage) -> Decimal:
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


@dataclass(frozen=True, slots=True)
class Prefixes:
    """For each block of a prompt, the key and size of the prefix that ends with it."""

    keys: list[bytes]
    tokens: list[int]

    @classmethod
    def of(cls, owner: bytes, digests: Sequence[bytes], tokens: Sequence[int]) -> "Prefixes":
        keys = accumulate(digests, lambda key, digest: xxh3_128_digest(key + digest), initial=owner)
        return cls(list(keys)[1:], list(accumulate(tokens)))


class PromptCache:
    """The prefixes that the provider has cached."""

    def __init__(self) -> None:
        self._expiry: dict[bytes, float] = {}

    def automatic(self, prefixes: Prefixes, now: float, lifetime_seconds: float) -> SimulatedUsage:
        """Look a prompt up and cache it. OpenAI's way up to GPT-5.5: every prefix is kept, at no charge."""
        total = prefixes.tokens[-1] if prefixes.tokens else 0
        read = self._longest(prefixes, range(len(prefixes.keys)), now)
        self._expiry.update(dict.fromkeys(prefixes.keys, now + lifetime_seconds))
        read -= read % _STEP_TOKENS
        return SimulatedUsage(total - read, read)

    def by_entries(
        self, prefixes: Prefixes, input_ends: Sequence[int], marked: Sequence[int], now: float, seconds: float
    ) -> SimulatedUsage:
        """Look a prompt up and cache it.

        OpenAI's way from GPT-5.6: an entry is written at the prompt's end and at the last breakpoints, and is
        looked for at the breakpoints and at the last ends of input.
        """
        total = prefixes.tokens[-1] if prefixes.tokens else 0
        if total < MINIMUM_TOKENS:
            return SimulatedUsage(total, 0)
        read = self._longest(prefixes, sorted({*input_ends[-_LOOKBACK_BLOCKS - 1 :], *marked}), now)
        self._expiry.update(
            {prefixes.keys[at]: now + seconds for at in (*marked[-_WRITTEN_BREAKPOINTS:], -1)}
        )
        return SimulatedUsage(0, read, total - read)

    def by_markers(
        self, prefixes: Prefixes, lifetimes: Sequence[int], now: float, expires: bool
    ) -> SimulatedUsage:
        """Look a prompt up and cache it.

        Anthropic's way: only prefixes that end at a marker are kept; each marker looks a little back.
        """
        total = prefixes.tokens[-1] if prefixes.tokens else 0
        marked = [at for at, life in enumerate(lifetimes) if life and prefixes.tokens[at] >= MINIMUM_TOKENS]
        reach = sorted({at for end in marked for at in range(max(0, end - _LOOKBACK_BLOCKS), end + 1)})
        read = self._longest(prefixes, reach, now)
        for at in marked:
            self._expiry[prefixes.keys[at]] = now + lifetimes[at] if expires else math.inf
        kept = max((prefixes.tokens[at] for at in marked), default=0)
        kept_long = max((prefixes.tokens[at] for at in marked if lifetimes[at] > _SHORT_SECONDS), default=0)
        return SimulatedUsage(total - kept, read, kept - read, max(0, kept_long - read))

    def by_breakpoints(
        self, prefixes: Prefixes, marked: Sequence[int], now: float, seconds: float
    ) -> SimulatedUsage:
        """Look a prompt up and cache it. OpenAI's explicit mode: only at the marked blocks themselves."""
        total = prefixes.tokens[-1] if prefixes.tokens else 0
        read = self._longest(prefixes, marked, now)
        self._expiry.update({prefixes.keys[at]: now + seconds for at in marked})
        kept = max((prefixes.tokens[at] for at in marked if prefixes.tokens[at] >= MINIMUM_TOKENS), default=0)
        return SimulatedUsage(total - kept, read, kept - read)

    def _longest(self, prefixes: Prefixes, candidates: Sequence[int], now: float) -> int:
        alive = (at for at in reversed(candidates) if self._expiry.get(prefixes.keys[at], -math.inf) > now)
        tokens = next((prefixes.tokens[at] for at in alive), 0)
        return tokens if tokens >= MINIMUM_TOKENS else 0
