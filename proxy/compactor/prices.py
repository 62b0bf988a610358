"""A call's prices and the state of its cache, as the policy takes them."""

from proxy.call import Call
from proxy.compaction import AUTO_SHARE, Prices, View
from proxy.settings import Threshold


def prices_for(call: Call, view: View) -> Prices | None:
    """None where nothing is compacted for money."""
    request, cache, tokens = call.request, call.cache, call.sizes.scaled(view.tokens())
    if tokens < call.settings.saving_floor_tokens or call.threshold != Threshold() or request.compacts:
        return None
    # A model that is only visited must not undo the cache of the usual one.
    if cache.other_model or len(request.history.turn_starts) < 2 or not (price := call.price):
        return None
    rates = price.rates(tokens)
    read, write = rates.cache_read, rates.cache_write
    if (request.wire.cache_lifetime_seconds(request, writes_billed=cache.writes_billed) or 0) >= 3600:
        write = max(write, rates.long_cache_write)
    if not cache.provider_caches:
        read = write = rates.input
    from_cache = view.can_be_summarized(len(request.history)) and request.wire.can_answer_freely(request)
    tiers = (int(AUTO_SHARE * start) for start in price.tiers)  # counts are never exact
    dearer_from = max((start for start in tiers if start < tokens), default=None)
    return (
        Prices(
            float(read),
            float(write),
            float(rates.output),
            float(read if from_cache else rates.input),
            cache.warm is False,
            call.sizes.unscaled(dearer_from),
        )
        if read
        else None
    )
