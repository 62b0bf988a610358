"""What tokens cost: by the user's own prices, else by the catalogue."""

import re
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from proxy.settings import ModelSettings, Settings
from proxy.upstream.catalogue import Catalogue, Listing, is_bedrock_id
from proxy.upstream.routing import base_urls
from proxy.wire.reply import NANOS_PER_USD, Usage

_NANOS_A_TOKEN_PER_USD_A_MTOK = 1000
_PRICE_SLOT_MS = 15 * 60 * 1000  # off-peak prices change on the quarter hour at the finest
# Published terms that the catalogue does not list for every model.
_PATIENT_FACTORS = {"flex": "0.5", "batch": "0.5", "background-2h": "0.7", "background-8h": "0.6"}
_GEMINI_PRIORITY_FACTOR = Decimal("1.8")
_REGIONAL_FACTOR = Decimal("1.1")
_DEARER_IN_A_REGION = re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9])|gpt-(5\.[4-9]|[6-9])")
_NO_REGION = ("", "global", "not_available")
_LONG_WRITE_FACTOR = Decimal(2)
# Counts for which the price of text is no guide, and the catalogue's key for each.
_PRICED_APART = {
    "web_searches": "web_searches_kcount",
    "file_searches": "storage_searches_kcount",
    "audio_seconds": "audio_hours",
    "output_image_tokens": "output_image_mtok",
}


@dataclass(frozen=True, slots=True)
class Rates:
    """Nanodollars a token, or a use."""

    input: Decimal
    cache_read: Decimal
    cache_write: Decimal
    long_cache_write: Decimal
    output: Decimal
    input_audio: Decimal
    output_audio: Decimal
    input_image: Decimal = Decimal(0)
    output_image: Decimal = Decimal(0)
    audio_second: Decimal = Decimal(0)
    file_search: Decimal = Decimal(0)
    web_search: Decimal = Decimal(0)
    request: Decimal = Decimal(0)


class Cost(NamedTuple):
    uncached_nanos: int
    cache_read_nanos: int
    cache_write_nanos: int
    output_nanos: int
    fee_nanos: int

    @property
    def total_nanos(self) -> int:
        return sum(self)


@dataclass(frozen=True, slots=True)
class Price:
    """What a model charges."""

    source: Literal["settings", "catalogue"]
    base: Rates
    tiers: dict[int, Rates] = field(default_factory=dict)
    """Input above each size reprices the whole request. In rising order."""
    unlisted: tuple[str, ...] = ()
    """The counts of a `Usage` that it has no rate for."""
    omitted: tuple[str, ...] = ()
    """The surcharges that apply, and whose size it does not know."""
    stand_in: str = ""
    """The model whose price this really is, where the one in question has none."""

    @property
    def is_free(self) -> bool:
        base = self.base
        return not (base.input or base.output or base.request or base.audio_second or base.output_image)

    def rates(self, input_tokens: int) -> Rates:
        return next((self.tiers[start] for start in reversed(self.tiers) if input_tokens > start), self.base)

    def cost(self, usage: Usage) -> Cost:
        # Requests that were added up are tiered by their mean.
        rates = self.rates(usage.input_tokens // usage.requests if usage.requests else 0)
        uncached = (
            usage.uncached_tokens * rates.input
            + usage.input_audio_tokens * (rates.input_audio - rates.input)
            + usage.input_image_tokens * (rates.input_image - rates.input)
        )
        long = usage.long_cache_write_tokens
        written = (usage.cache_write_tokens - long) * rates.cache_write + long * rates.long_cache_write
        output = (
            usage.output_tokens * rates.output
            + usage.output_audio_tokens * (rates.output_audio - rates.output)
            + usage.output_image_tokens * (rates.output_image - rates.output)
        )
        fees = (
            usage.web_searches * rates.web_search
            + usage.file_searches * rates.file_search
            + usage.audio_seconds * rates.audio_second
            + max(1, usage.requests) * rates.request
        )
        read = usage.cache_read_tokens * rates.cache_read
        return Cost(round(uncached), round(read), round(written), round(output), round(fees))

    def omits(self, usage: Usage) -> list[str]:
        """The counts that `cost` leaves out or prices too low, for want of a rate."""
        return [*self.omitted, *(count for count in self.unlisted if getattr(usage, count))]


class Prices:
    """Finds the price of a call."""

    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self.catalogue, self._settings = catalogue, settings
        self._base_urls = base_urls(settings)  # a model's price can depend on who serves it
        self._find = lru_cache(maxsize=2048)(self._look_up)

    def find(
        self, upstream: str, model: str, at_ms: int, served_model: str = "", tier: str = "", region: str = ""
    ) -> Price | None:
        """The model's own price."""
        price = self.likely(upstream, model, at_ms, served_model, tier, region)
        return None if price is None or price.stand_in else price

    def likely(
        self, upstream: str, model: str, at_ms: int, served_model: str = "", tier: str = "", region: str = ""
    ) -> Price | None:
        """The model's own price, or else a stand-in. For budgets and decisions, and never for a cost."""
        slot_ms = at_ms - at_ms % _PRICE_SLOT_MS
        return self._find(upstream, model, served_model, tier, region, slot_ms, self.catalogue.loaded)

    def _look_up(
        self, upstream: str, model: str, served_model: str, tier: str, region: str, at_ms: int, _loaded: bool
    ) -> Price | None:
        catalogue, url, price_as = self.catalogue, self._base_urls.get(upstream, ""), None
        for own in (self._settings.for_model(name, upstream) for name in (model, served_model) if name):
            if own.input_usd_per_mtok is not None:
                return _own_price(own)
            if price_as := own.price_as:
                break
        if not price_as and catalogue.is_self_hosted(served_model, url):
            return None
        names = [model, served_model] if is_bedrock_id(model) else [served_model, model]
        names = [price_as] if price_as else names
        if found := next(filter(None, (catalogue.find(name, url, price_as) for name in names)), None):
            return _listed_price(found, at_ms, tier, region)
        if found := next(filter(None, (catalogue.stand_in(name, url) for name in names)), None):
            price = _listed_price(found, at_ms, tier, region)
            return price and replace(price, stand_in=found.model.id)
        return None


def _own_price(own: ModelSettings) -> Price:
    listed = {
        "input_mtok": own.input_usd_per_mtok,
        "output_mtok": own.output_usd_per_mtok,
        "cache_read_mtok": own.cache_read_usd_per_mtok,
        "cache_write_mtok": own.cache_write_usd_per_mtok,
        "cache_write_1h_mtok": own.long_cache_write_usd_per_mtok,
    }
    rates = _rates({k: v for k, v in listed.items() if v is not None}, Decimal(1), Decimal(1))
    return Price("settings", rates, unlisted=("web_searches", "file_searches", "audio_seconds"))


def _listed_price(listing: Listing, at_ms: int, tier: str, region: str) -> Price | None:
    model = listing.model
    context = {"service_tier": tier, "processing": tier, "speed": tier, "inference_geo": region}
    prices = model.get_prices(datetime.fromtimestamp(at_ms / 1000, UTC), context)
    listed: dict[str, Any] = {key: price for key, price in vars(prices).items() if price is not None}
    if listed and not listed.keys() & {"input_mtok", "output_mtok", "requests_kcount", "audio_hours"}:
        return None  # billed by something that no reply measures
    if model.id.startswith("gpt-image") and "output_mtok" in listed:
        listed.setdefault("output_image_mtok", listed["output_mtok"])  # images are all that they put out
    variants = {value for variant in model.price_variants or () for value in variant.when.values()}
    is_regional = region not in (*_NO_REGION, *variants) and _DEARER_IN_A_REGION.match(model.id)
    factor = _REGIONAL_FACTOR if is_regional else Decimal(1)
    factor *= 1 if tier in variants else Decimal(_PATIENT_FACTORS.get(tier, 1))
    omitted: tuple[str, ...] = ()
    if tier in ("priority", "fast", "ultrafast") and not variants & {"priority", "fast", tier}:
        if model.id.startswith("gemini"):
            factor *= _GEMINI_PRIORITY_FACTOR
        else:
            omitted = ("service_tier",)

    def rates(input_tokens: int) -> Rates:
        usd = {}
        for key, price in listed.items():
            reached = [tier.price for tier in getattr(price, "tiers", ()) if input_tokens > tier.start]
            usd[key] = reached[-1] if reached else getattr(price, "base", price)
        return _rates(usd, factor, _LONG_WRITE_FACTOR)

    starts = sorted({tier.start for price in listed.values() for tier in getattr(price, "tiers", ())})
    unlisted = tuple(count for count, key in _PRICED_APART.items() if key not in listed)
    if "audio_hours" in listed and "input_mtok" not in listed:
        unlisted += ("input_tokens",)
    return Price("catalogue", rates(0), {start: rates(start + 1) for start in starts}, unlisted, omitted)


def _rates(usd: dict[str, Decimal], factor: Decimal, long_write_factor: Decimal) -> Rates:
    def per_token(key: str, otherwise: Decimal) -> Decimal:
        return usd[key] * _NANOS_A_TOKEN_PER_USD_A_MTOK * factor if key in usd else otherwise

    plain, output = per_token("input_mtok", Decimal(0)), per_token("output_mtok", Decimal(0))
    write = per_token("cache_write_mtok", plain)
    return Rates(
        input=plain,
        cache_read=per_token("cache_read_mtok", plain),
        cache_write=write,
        long_cache_write=per_token("cache_write_1h_mtok", write * long_write_factor),
        output=output,
        input_audio=per_token("input_audio_mtok", plain),
        output_audio=per_token("output_audio_mtok", output),
        input_image=per_token("input_image_mtok", plain),
        output_image=per_token("output_image_mtok", output),
        audio_second=usd.get("audio_hours", Decimal(0)) * NANOS_PER_USD / 3600,
        file_search=usd.get("storage_searches_kcount", Decimal(0)) * NANOS_PER_USD / 1000,
        web_search=usd.get("web_searches_kcount", Decimal(0)) * NANOS_PER_USD / 1000,
        request=usd.get("requests_kcount", Decimal(0)) * NANOS_PER_USD / 1000,
    )
