"""The engine's answer for one call, and the prices that it is weighed by."""

from msgspec import Struct

from proxy.call import Call
from proxy.compaction import AUTO_SHARE, CheckpointRecord, Forgetting, TokenPrices, View
from proxy.settings import Threshold
from proxy.upstream.limits import PromptSize


class Plan(Struct, frozen=True):
    """What a call is to forward, and why."""

    call: Call
    """With the sizes that this plan was made for."""
    view: View
    note: str
    """What was done, or why nothing."""
    compaction: CheckpointRecord | None = None
    """The compaction that happened on this call."""
    forgetting: Forgetting = Forgetting()
    assumes_summary: bool = False
    """In shadow mode, a summary would have been bought for its compaction."""

    @property
    def switched(self) -> bool:
        """Whether this call is the first on its checkpoint."""
        return self.compaction is not None

    @property
    def is_untried(self) -> bool:
        """Whether it has a checkpoint that no reply has followed yet."""
        return self.switched or bool(
            self.view.checkpoint and self.view.made_at == len(self.call.request.history)
        )

    @property
    def size(self) -> PromptSize:
        return PromptSize(
            self.call.sizes.scaled(self.view.tokens()), self.view.size_bytes(), self.view.images()
        )

    @property
    def fits(self) -> bool:
        """Whether it is within every limit of the provider's that is known."""
        return self.call.sizes.fit(self.view)

    @classmethod
    def unchanged(cls, call: Call, view: View, why: str) -> "Plan":
        """A plan that makes no new checkpoint."""
        return cls(call, view, f"{'reused' if view.checkpoint else 'none'}: {why}")


def may_compact_for_money(call: Call) -> bool:
    is_spared = call.request.compacts or call.avoids_compaction or call.thread.slides
    return call.threshold == Threshold() and not is_spared


def prices_for(call: Call, view: View) -> TokenPrices | None:
    """The prices that the policy weighs. None where nothing is compacted for money."""
    request, cache, tokens = call.request, call.cache, call.sizes.scaled(view.tokens())
    # A model that is only visited must not undo the cache of the usual one.
    if tokens < call.settings.saving_floor_tokens or not may_compact_for_money(call) or cache.other_model:
        return None
    if len(request.history.turn_starts) < 2 or not (price := call.price):
        return None
    rates = price.rates(tokens)
    read, write = rates.cache_read, rates.cache_write
    if (request.wire.cache_lifetime_seconds(request, writes_billed=cache.writes_billed) or 0) >= 3600:
        write = max(write, rates.long_cache_write)
    if not cache.provider_caches:
        read = write = rates.input
    if not read:
        return None
    from_cache = view.can_be_summarized(len(request.history)) and request.wire.can_answer_freely(request)
    tiers = (int(AUTO_SHARE * start) for start in price.tiers)  # counts are never exact
    return TokenPrices(
        read=float(read),
        write=float(write),
        output=float(rates.output),
        summary_input=float(read if from_cache else rates.input),
        cache_expired=cache.warm is False,
        opening_is_cached=not (request.wire.caches_whole_messages and cache.has_lost_first_entry),
        dearer_from_tokens=call.sizes.unscaled(
            max((start for start in tiers if start < tokens), default=None)
        ),
        paid_end=request.history.leading + call.thread.paid_length,
    )
