"""A call's prices and the state of its cache, as the policy takes them."""

from proxy.call import Call
from proxy.compaction import AUTO_SHARE, TokenPrices, View
from proxy.settings import Threshold


def prices_for(call: Call, view: View) -> TokenPrices | None:
    """The prices that the policy weighs. None where nothing is compacted for money."""
    request, cache, tokens = call.request, call.cache, call.sizes.scaled(view.tokens())
    if tokens < call.settings.saving_floor_tokens or call.threshold != Threshold() or request.compacts:
        return None
    # A model that is only visited must not undo the cache of the usual one.
    if call.avoids_compaction or call.thread.slides or cache.other_model:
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
        dearer_from_tokens=call.sizes.unscaled(
            max((start for start in tiers if start < tokens), default=None)
        ),
        paid_end=request.history.leading + call.thread.paid_length,
    )
