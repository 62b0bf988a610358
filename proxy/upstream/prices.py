"""What tokens cost: by the user's own prices, else by the catalogue."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from proxy.settings import ModelSettings, Settings
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.routing import base_urls
from proxy.wire.reply import NANOS_PER_USD, Usage

_NANOS_A_TOKEN_PER_USD_A_MTOK = 1000
_PRICE_SLOT_MS = 15 * 60 * 1000  # off-peak prices change on the quarter hour at the finest
# Published terms that the catalogue does not list for every model.
_FLEX_FACTOR = Decimal("0.5")
_US_ONLY_FACTOR = Decimal("1.1")
_LONG_WRITE_FACTOR = Decimal(2)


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
    source: Literal["settings", "catalogue"]
    base: Rates
    tiers: dict[int, Rates] = field(default_factory=dict)
    """Input above each size reprices the whole request. In rising order."""

    def rates(self, input_tokens: int) -> Rates:
        return next((self.tiers[start] for start in reversed(self.tiers) if input_tokens > start), self.base)

    def cost(self, usage: Usage) -> Cost:
        rates = self.rates(usage.input_tokens)
        audio_in, audio_out = usage.input_audio_tokens, usage.output_audio_tokens
        long = usage.long_cache_write_tokens
        return Cost(
            round((usage.uncached_tokens - audio_in) * rates.input + audio_in * rates.input_audio),
            round(usage.cache_read_tokens * rates.cache_read),
            round((usage.cache_write_tokens - long) * rates.cache_write + long * rates.long_cache_write),
            round((usage.output_tokens - audio_out) * rates.output + audio_out * rates.output_audio),
            round(usage.web_searches * rates.web_search + rates.request),
        )


class Prices:
    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self.catalogue, self._settings = catalogue, settings
        self._base_urls = base_urls(settings)  # a model's price can depend on who serves it
        self._find = lru_cache(maxsize=2048)(self._look_up)

    def find(
        self, upstream: str, model: str, at_ms: int, served_model: str = "", tier: str = "", region: str = ""
    ) -> Price | None:
        slot_ms = at_ms - at_ms % _PRICE_SLOT_MS
        return self._find(upstream, model, served_model, tier, region, slot_ms, self.catalogue.loaded)

    def _look_up(
        self, upstream: str, model: str, served_model: str, tier: str, region: str, at_ms: int, _loaded: bool
    ) -> Price | None:
        names = [served_model, model]
        for own in (self._settings.for_model(name, upstream) for name in (model, served_model) if name):
            if own.input_usd_per_mtok is not None:
                return _own_price(own)
            if own.price_as:
                names = [own.price_as]
                break
        found = next(
            filter(None, (self.catalogue.find(n, self._base_urls.get(upstream, "")) for n in names)), None
        )
        if found is None:
            return None
        context = {"service_tier": tier, "processing": tier, "speed": tier, "inference_geo": region}
        listed = found[1].get_prices(datetime.fromtimestamp(at_ms / 1000, UTC), context)
        priced = {value for variant in found[1].price_variants or () for value in variant.when.values()}
        factor = _US_ONLY_FACTOR if region == "us" and region not in priced else Decimal(1)
        factor *= _FLEX_FACTOR if tier == "flex" and tier not in priced else 1
        return _listed_price({k: v for k, v in vars(listed).items() if v is not None}, factor)


def _own_price(own: ModelSettings) -> Price:
    listed = {
        "input_mtok": own.input_usd_per_mtok,
        "output_mtok": own.output_usd_per_mtok,
        "cache_read_mtok": own.cache_read_usd_per_mtok,
        "cache_write_mtok": own.cache_write_usd_per_mtok,
        "cache_write_1h_mtok": own.long_cache_write_usd_per_mtok,
    }
    return Price(
        "settings", _rates({k: v for k, v in listed.items() if v is not None}, Decimal(1), Decimal(1))
    )


def _listed_price(listed: dict[str, Any], factor: Decimal) -> Price | None:
    if listed and not listed.keys() & {"input_mtok", "output_mtok", "requests_kcount"}:
        return None  # billed by something other than tokens

    def rates(input_tokens: int) -> Rates:
        usd = {}
        for key, price in listed.items():
            reached = [tier.price for tier in getattr(price, "tiers", ()) if input_tokens > tier.start]
            usd[key] = reached[-1] if reached else getattr(price, "base", price)
        return _rates(usd, factor, _LONG_WRITE_FACTOR)

    starts = sorted({tier.start for price in listed.values() for tier in getattr(price, "tiers", ())})
    return Price("catalogue", rates(0), {start: rates(start + 1) for start in starts})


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
        web_search=usd.get("web_searches_kcount", Decimal(0)) * NANOS_PER_USD / 1000,
        request=usd.get("requests_kcount", Decimal(0)) * NANOS_PER_USD / 1000,
    )
