"""What recorded calls cost at list prices, or at the user's own."""

from collections import Counter
from collections.abc import Iterable

from proxy.replay.logs.reader import RecordedUsage
from proxy.replay.pricing import SimulatedPricing
from proxy.replay.recorded.survey import SurveyedCall
from proxy.simulator import Usage as SimulatedUsage
from proxy.wire.reply import Usage


def cost_nanos(
    pricing: SimulatedPricing, call: SurveyedCall, usage: RecordedUsage | SimulatedUsage, model: str = ""
) -> int | None:
    """The cost of this usage at the call's time and tier, and of its model unless another is given."""
    price = pricing.likely(model or call.model, call.at_seconds, call.service_tier)
    counts = {name: getattr(usage, name) for name in usage.__slots__}
    return price.cost(Usage(**counts)).total_nanos if price else None


def price_calls(calls: Iterable[SurveyedCall], pricing: SimulatedPricing, fallback_model: str) -> list[str]:
    """Give each call its cost, and say which prices are missing.

    A model without a price becomes the fallback, if there is one.
    """
    notes: Counter[str] = Counter()
    for call in calls:
        price = pricing.likely(call.model, call.at_seconds, call.service_tier) if call.model else None
        if not price or price.stand_in:
            problem = f"No price is known for {call.model}" if call.model else "The log names no model"
            other = price.stand_in if price else fallback_model
            notes[f"{problem}: " + (f"priced as {other}" if other else "left out of the costs")] += (
                call.counted
            )
            call.model = call.model if price else fallback_model or call.model
        if price or fallback_model:
            call.cost_nanos = cost_nanos(pricing, call, call.usage)
    remedy = "Set a price under [models], or use --model."
    return [f"{note} ({count:,} call{'s' * (count > 1)}). {remedy}" for note, count in notes.items() if count]
