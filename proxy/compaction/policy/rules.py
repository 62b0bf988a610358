"""When to compact. Sizes here are in the provider's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise

from proxy.compaction.policy import tuning
from proxy.compaction.policy.allowance import checkpoint_tokens
from proxy.settings import Settings, Threshold
from proxy.sizing import AUTO_SHARE, FULL_SHARE
from proxy.upstream.prices import Price


class Urgency(IntEnum):
    """How soon a compaction is due."""

    NONE = 0
    PREPARE = 1
    """Have a summary written in the background."""
    WHEN_READY = 2
    """Compact on the first call that finds the summary ready."""
    NOW = 3
    """Compact on this call, with whatever summary there is."""
    MUST = 4
    """Compact on this call, and wait for a summary if need be."""


@dataclass(frozen=True, slots=True)
class Needs:
    """What a checkpoint has to hold for the work to go on undisturbed, and what it would still lose."""

    tokens: int = 0
    """The user's words, the instructions, the outline and the working files."""
    rereads: float = 0
    """How often the agent can be expected to fetch something else again."""


@dataclass(frozen=True, slots=True)
class Situation:
    """A call in the numbers that the policy decides on."""

    tokens: int
    """What would be forwarded without a new checkpoint."""
    standing_tokens: int
    """The system prompt, tools and opening task, which every prompt holds."""
    newest_tokens: int
    earlier_tokens: Sequence[int]
    """What each call since the last compaction forwarded."""
    window_tokens: int | None
    threshold: Threshold
    price: Price | None
    buys_summaries: bool
    """Whether a compaction for money would buy one."""
    cache_expired: bool = False
    provider_caches: bool = True
    summary_from_cache: bool = True
    """False where the summarizer has to be sent a transcript, at the full price."""
    replied_tokens: int | None = None
    """All that the model has written. None once there is a checkpoint, whose savings carry the next."""
    needs: Needs = Needs()

    @property
    def removable_tokens(self) -> int:
        return max(0, self.tokens - self.standing_tokens - self.newest_tokens)

    def ahead(self) -> "Situation":
        """What to expect by the time that a summary begun now is ready."""
        earlier = self.earlier_tokens
        step = max(0, self.tokens - earlier[0]) // len(earlier) if earlier else 0
        *sizes, tokens = (self.tokens + step * calls for calls in range(tuning.LEAD_CALLS + 1))
        return replace(
            self, tokens=tokens, earlier_tokens=[*self.earlier_tokens, *sizes], cache_expired=False
        )


@dataclass(frozen=True, slots=True)
class Decision:
    """What the policy wants done, and why."""

    urgency: Urgency
    reason: str
    limit_tokens: int | None
    """The hard limit on what is forwarded."""
    warning: str = ""
    media_first: bool = False
    """Only a cap on bytes or images presses, so folding old media may be enough."""
    for_money: bool = False
    """No limit presses, so it should be decided again with the history's `Needs`."""
    wants_summary: bool = True
    settled_end: int | None = None
    """The client keeps changing what comes after this position, so no summary or checkpoint may cover it."""


def decide(now: Situation, settings: Settings) -> Decision:
    limit, name, warning = _hard_limit(now.window_tokens, now.threshold, now.standing_tokens)
    if limit is None:
        options = [(Urgency.NONE, "the window is unknown")]
    elif now.tokens > limit:
        options = [(Urgency.MUST, f"{now.tokens:,} tokens are over {name} of {limit:,}")]
    else:
        options = [
            (Urgency.PREPARE if _is_near(now, limit) else Urgency.NONE, f"under {name} of {limit:,} tokens")
        ]
    pressing = options[0][0]
    if now.price and now.threshold == Threshold():
        basis = f", at the prices of {now.price.stand_in}" if now.price.stand_in else ""
        options += [(urgency, why + basis) for urgency, why in _savings(now, now.price, limit, settings)]
    urgency, reason = max(options, key=lambda option: option[0])
    reason = warning if warning and urgency is Urgency.NONE else reason
    wants_summary = urgency is not Urgency.NOW and (
        now.buys_summaries or pressing > Urgency.NONE or not urgency
    )
    return Decision(
        urgency, reason, limit, warning, for_money=urgency > pressing, wants_summary=wants_summary
    )


def _savings(
    now: Situation, price: Price, limit: int | None, settings: Settings
) -> list[tuple[Urgency, str]]:
    """The reasons to compact for money. None of them makes a call wait."""
    soon, floor = now.ahead(), settings.saving_floor_tokens
    if soon.tokens < floor:
        return []
    room = None if limit is None else limit - now.standing_tokens
    kept, kept_soon = (
        checkpoint_tokens(
            at.removable_tokens, room, tuning.MONEY_SHARE * settings.keep_share, now.needs.tokens
        )
        for at in (now, soon)
    )
    options = [_price_tier(now, price, kept)] if now.tokens >= floor else []
    if now.needs.tokens > kept_soon:  # the working files would not fit
        return options
    if now.tokens >= floor:
        options.append(_ski_rental(now, price, kept, settings))
    if _ski_rental(soon, price, kept_soon, settings)[0]:
        options.append((Urgency.PREPARE, "a compaction will soon pay"))
    return options


def _is_near(now: Situation, limit_tokens: int) -> bool:
    if now.tokens <= tuning.EARLIEST_SHARE * limit_tokens:
        return False
    # Agents read in bursts, so two more steps like the largest so far must fit as well.
    burst = max((after - before for before, after in pairwise([*now.earlier_tokens, now.tokens])), default=0)
    coming = max(now.ahead().tokens, now.tokens + 2 * burst)
    return coming > limit_tokens or now.tokens > tuning.PREPARE_SHARE * limit_tokens


def hard_limit_tokens(window_tokens: int | None, threshold: Threshold) -> int | None:
    """The most that is forwarded, for a prompt whose system text leaves room."""
    return _hard_limit(window_tokens, threshold, 0)[0]


def _hard_limit(
    window: int | None, threshold: Threshold, standing_tokens: int
) -> tuple[int | None, str, str]:
    """The limit, its name, and a warning where the threshold cannot be met."""
    full = int(FULL_SHARE * window) if window else None
    asked = threshold.tokens or (int(threshold.share * window) if threshold.share and window else None)
    warning = ""
    if asked and (full is None or asked <= full):
        if standing_tokens < (1 - tuning.LEAST_ROOM_SHARE) * asked:
            return asked, "the threshold", ""
        warning = "the system prompt, tools and task alone fill the threshold; raise it, or shorten them"
    if not window:
        return None, "", warning
    usual = int(AUTO_SHARE * window)
    crowded = standing_tokens >= (1 - tuning.LEAST_ROOM_SHARE) * usual
    return full if crowded or (asked and not warning) else usual, "the window's limit", warning


def _price_tier(now: Situation, price: Price, kept_tokens: int) -> tuple[Urgency, str]:
    after = now.standing_tokens + kept_tokens + now.newest_tokens
    start = next((start for start in price.tiers if after < tuning.PREPARE_SHARE * start < now.tokens), None)
    if start is None:
        return Urgency.NONE, ""
    close = Urgency.WHEN_READY if now.tokens > AUTO_SHARE * start else Urgency.PREPARE
    return Urgency.NOW if now.tokens > start else close, f"prices rise above {start:,} tokens"


def _ski_rental(now: Situation, price: Price, kept_tokens: int, settings: Settings) -> tuple[Urgency, str]:
    """Ski rental: compact once the rent paid on old turns has passed the price of a compaction.

    Nobody knows how long a run will go on, and this rule is never far from the best choice in hindsight.
    """
    rates, patience = price.rates(now.tokens), settings.saving_patience
    read = float(rates.cache_read if now.provider_caches else rates.input)
    write = float(rates.cache_write if now.provider_caches else rates.input)
    after = now.standing_tokens + kept_tokens
    if not read or kept_tokens > tuning.MOST_OF_REMOVABLE * now.removable_tokens:
        return Urgency.NONE, ""
    spent = read * sum(tokens - after for tokens in now.earlier_tokens if tokens > after)
    reread = after * read + tuning.REREAD_TOKENS * write + tuning.REREAD_REPLY_TOKENS * float(rates.output)
    forgetting = now.needs.rereads * reread
    if now.cache_expired:
        # Everything is written afresh on this call anyway, and a compacted prompt is less to write.
        if spent + (now.removable_tokens - kept_tokens) * write > patience * (after * write + forgetting):
            return Urgency.NOW, "the provider's cache has expired, so a shorter prompt is cheaper at once"
        return Urgency.NONE, ""
    asking = read if now.summary_from_cache else tuning.TRANSCRIPT_SHARE * float(rates.input)
    summary = now.tokens * asking + tuning.SUMMARY_TOKENS * float(rates.output)
    stake = kept_tokens * (write - read) + summary * now.buys_summaries
    forgetting += 0 if settings.buys_summaries else tuning.UNSUMMARIZED_SHARE * summary
    if now.replied_tokens is not None:
        bill = now.tokens * write + sum(now.earlier_tokens) * read + now.replied_tokens * float(rates.output)
        if stake > tuning.MOST_STAKED_SHARE * bill:
            return Urgency.NONE, ""
    if spent > patience * (stake + forgetting):
        return Urgency.WHEN_READY, "carrying old turns has cost more than a compaction costs"
    return Urgency.NONE, ""
