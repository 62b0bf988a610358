"""When to compact. Plain functions of sizes and prices.

1. Over a limit, compact now. Near one, have the summary written.
2. Under `auto`, and above the floor, compact for money too:
3. A compaction's price is the tokens that must be cached anew, one re-read, and a summary if it needs one.
4. Its rent is what the tokens that it would remove have cost since the last compaction. Forks count their
   trunk once.
5. It is due once the rent has reached `saving_patience` times the price, or half that after the first. Nobody
   knows how long a run will go on, and this rule, ski rental, is never far from the best choice in hindsight.
6. After a pause that has emptied the cache the price is below zero, so it is due at once.
7. It is due as well if it keeps the prompt below a size at which prices rise.
8. Of the ways that are due, take the cheapest, with the calls that it is likely to serve.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from proxy.compaction.limits import FULL_SHARE, CompactMode, Sizes, hard_limit_tokens, threshold_tokens
from proxy.compaction.view import View
from proxy.settings import Threshold

LEAD_SHARE = 0.2
"""Of the room under a limit, left when a summary is begun. The turns after that will have to stay whole."""
LEAST_ROOM_SHARE = 0.1
"""Of a limit. With less left for the conversation, meeting the limit would take a compaction a call."""
STEP_TOKENS = 3000
"""The room that a conversation gets where its threshold cannot be met. A compaction frees over half of it."""
NEAR_CAP_SHARE = 0.75
"""Of a cap on bytes, which grow in bursts. From here on a summary is written."""
SUMMARY_TOKENS = 1000
"""What a summary usually takes."""
REREAD_TOKENS, REREAD_REPLY_TOKENS = 2000, 150
"""What an agent reads to get a folded text back, and what it writes to ask for that."""
LEAST_SAVED_SHARE = 0.1
"""Of the prompt. Nothing is forgotten for a smaller saving."""

LATER_PATIENCE_SHARE = 0.5
"""Of the patience, once there is a checkpoint. Only the first compaction can make a run dearer."""
MOST_WAIT_CALLS = 10
"""Between two weighings. What is in use changes, and the price with it."""
HORIZON_SHARE = 0.25
"""Of the calls so far: how long a checkpoint can be expected to serve."""


class Urgency(IntEnum):
    """How near a prompt is to a limit."""

    NONE = 0
    PREPARE = 1
    """Have a summary written in the background."""
    MUST = 2
    """Compact on this call, and wait for a summary if need be."""


@dataclass(frozen=True, slots=True)
class Pressure:
    """What the limits demand of a call, and why."""

    urgency: Urgency
    reason: str
    limit_tokens: int | None
    """The most that may be forwarded, in the provider's tokens."""
    warning: str = ""
    """Why the user's threshold cannot be met, if it cannot."""
    media_first: bool = False
    """Only a cap on bytes or images presses, so folding old media may be enough."""


def pressure_on(view: View, sizes: Sizes, threshold: Threshold, mode: CompactMode = "auto") -> Pressure:
    """What the window, the threshold, the caps and the header x-pleat-compact demand."""
    history, by_tokens = view.request.history, _by_tokens(view, sizes, threshold)
    if by_tokens.urgency is Urgency.MUST:
        return by_tokens
    if over := sizes.exceeded_cap(view):
        return replace(by_tokens, urgency=Urgency.MUST, reason=over, media_first=mode != "force")
    if view.request.compacts:
        return replace(by_tokens, urgency=Urgency.NONE, reason="the client is compacting its history")
    if mode == "force" and view.made_at < len(history):
        return replace(by_tokens, urgency=Urgency.MUST, reason="x-pleat-compact forced it")
    if (near := sizes.exceeded_cap(view, NEAR_CAP_SHARE)) and not view.can_fold_media():
        return replace(by_tokens, urgency=Urgency.PREPARE, reason=near)
    return by_tokens


def _by_tokens(view: View, sizes: Sizes, threshold: Threshold) -> Pressure:
    window, tokens = sizes.window_tokens, sizes.scaled(view.tokens())
    limit = hard_limit_tokens(window, threshold)
    if limit is None:
        return Pressure(Urgency.NONE, "the window is unknown", None)
    is_threshold = limit == threshold_tokens(window, threshold)
    name, warning = "the threshold" if is_threshold else "the window's limit", ""
    least = sizes.scaled(view.least_tokens)
    if least > (1 - LEAST_ROOM_SHARE) * limit:
        if is_threshold:
            warning = (
                f"the threshold of {limit:,} cannot be met, since the system text, tools and request fill it"
            )
            name = f"{warning}, and the next step"
        limit = max(limit, least + STEP_TOKENS)
        limit = min(limit, int(FULL_SHARE * window)) if window else limit
    if tokens > limit:
        reason = (
            f"{name} is {limit:,} tokens" if warning else f"{tokens:,} tokens are over {name} of {limit:,}"
        )
        return Pressure(Urgency.MUST, reason, limit, warning)
    reason = f"{name} is {limit:,} tokens" if warning else f"under {name} of {limit:,} tokens"
    is_near = limit - tokens < LEAD_SHARE * (limit - least)
    return Pressure(Urgency.PREPARE if is_near else Urgency.NONE, reason, limit, warning)


@dataclass(frozen=True, slots=True)
class TokenPrices:
    """What a token costs this call, in any one unit. Without a cache, reads and writes cost as input."""

    read: float
    write: float
    output: float
    summary_input: float
    """For each token of the prompt, when a summary of it is asked for."""
    cache_expired: bool = False
    opening_is_cached: bool = True
    """The provider still has an entry that ends with the opening, which a first checkpoint can read."""
    dearer_from_tokens: int | None = None
    """The size above which the model costs more, if this prompt is above one. In Pleat's count."""
    paid_end: int = 0
    """The rent of the history before this position has already paid for another fork's compaction."""


class Option(NamedTuple):
    """A way to compact, as the prompt that it would give."""

    tokens: int
    cached_tokens: int
    """The start that it shares with the previous prompt, as far as the provider has an entry for that."""
    buys_summary: bool = False


class RentAndPrice:
    """What a prompt has cost since its last compaction, and what compacting it would. In Pleat's count."""

    def __init__(self, view: View, prices: TokenPrices, patience: float) -> None:
        history = view.request.history
        self._prices, self._patience, self._calls = prices, patience, len(history.turn_starts)
        self._patience *= LATER_PATIENCE_SHARE if view.checkpoint else 1
        self._tokens, self._newest_tokens = view.tokens(), history.tokens(history.newest_start)
        # The earlier calls' sizes are read off the history, so a restart changes nothing.
        starts = history.turn_starts[bisect_left(history.turn_starts, max(view.made_at, prices.paid_end)) :]
        self._earlier_tokens = [self._tokens - history.tokens(start) for start in starts]

    def price(self, option: Option) -> float:
        prices = self._prices
        if prices.cache_expired:
            rewritten_tokens = option.tokens - self._tokens
        else:
            rewritten_tokens = option.tokens - option.cached_tokens - self._newest_tokens
        reread = (
            option.tokens * prices.read + REREAD_TOKENS * prices.write + REREAD_REPLY_TOKENS * prices.output
        )
        summary = self._tokens * prices.summary_input + SUMMARY_TOKENS * prices.output
        return (
            rewritten_tokens * (prices.write - prices.read) + reread + (summary if option.buys_summary else 0)
        )

    def rent(self, option: Option) -> float:
        kept_tokens = option.tokens - self._newest_tokens
        return self._prices.read * sum(max(0, tokens - kept_tokens) for tokens in self._earlier_tokens)

    def why_due(self, option: Option) -> str:
        """Why it is time for this option. Empty if it is not."""
        dearer_from = self._prices.dearer_from_tokens
        if option.tokens > (1 - LEAST_SAVED_SHARE) * self._tokens:
            return ""
        if dearer_from and option.tokens < (1 - LEAST_SAVED_SHARE) * dearer_from:
            return "the model costs more at this size"
        if self.rent(option) < self._patience * self.price(option):
            return ""
        if self._prices.cache_expired:
            return "the provider's cache has expired, so a shorter prompt is cheaper at once"
        return "carrying old turns has cost more than a compaction costs"

    def best(self, options: Sequence[Option]) -> Option:
        """The option that costs least, with the calls that it is likely to serve."""
        return min(
            options,
            key=lambda way: self.price(way) + HORIZON_SHARE * self._calls * way.tokens * self._prices.read,
        )

    def calls_until_due(self, option: Option) -> int:
        """How many calls it is safe to let pass before this option is weighed again."""
        rent_per_call = self._prices.read * max(1, self._tokens - option.tokens)
        shortfall = self._patience * self.price(option) - self.rent(option)
        # The rent rises with each turn, hence the half.
        return int(min(MOST_WAIT_CALLS, max(1, shortfall / (2 * rent_per_call or 1))))
