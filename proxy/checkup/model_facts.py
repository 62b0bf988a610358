"""The window, threshold, prices and tokenizer that apply to a model, and where each comes from."""

import os
from decimal import Decimal
from pathlib import Path

from proxy.checkup.finding import CheckResult
from proxy.compaction import hard_limit_tokens
from proxy.history.counting import VOCABULARY, Tokenizer, VocabularyMissing
from proxy.reports.periods import now_ms
from proxy.settings import Settings, Threshold
from proxy.spend.money import plain_number
from proxy.spend.unpriced import no_price_notice, price_remedy
from proxy.upstream.limits import Limit
from proxy.upstream.prices import Prices, Rates
from proxy.upstream.routing import Upstream
from proxy.wire.reply import NANOS_PER_USD


def window_findings(
    settings: Settings, model: str, upstream: Upstream, window: Limit | None
) -> list[CheckResult]:
    for_model = settings.for_model(model, upstream.name)
    usable = window.usable(0) if window else None
    if window is None:
        text = "unknown, so Pleat learns it from the first overflow error; set context_window to say it now."
    else:
        source = _table_with("context_window", settings, model, upstream) or window.source
        text = f"{window.amount:,} tokens, from {source}. Usable input: {usable:,}"
        text += "." if usable == window.amount else ", or the window less a request's own reply limit."
    threshold = for_model.threshold or Threshold()
    limit = hard_limit_tokens(usable, threshold)
    named = f"{threshold}, from {_table_with('threshold', settings, model, upstream) or 'the defaults'}."
    rule = (
        f"At most {limit:,} tokens are forwarded" if limit else "There is no limit until the window is known"
    )
    rule += "; Pleat compacts sooner where that saves money." if threshold == Threshold() else "."
    return [
        CheckResult("Window", "ok" if window else "note", text),
        CheckResult("Threshold", "ok" if limit else "note", f"{named} {rule}"),
    ]


def price_finding(settings: Settings, model: str, upstream: Upstream, prices: Prices) -> CheckResult:
    price, for_model = prices.likely(upstream.name, model, now_ms()), settings.for_model(model, upstream.name)
    if price and price.stand_in:
        rates = f"The stand-in: {_rates(price.base)} for a million tokens."
        return CheckResult("Prices", "note", f"{no_price_notice(model, price.stand_in)} {rates}")
    if price is None:
        fix = price_remedy(model)
        if for_model.price_as:
            return CheckResult(
                "Prices", "problem", f"price_as names {for_model.price_as}, which has none; {fix}."
            )
        has_cap = any(budget.action == "refuse" for budget in settings.budgets.values())
        if has_cap and settings.budget_unpriced == "refuse":
            return CheckResult("Prices", "problem", f"unknown, so your budgets refuse its calls; {fix}.")
        return CheckResult("Prices", "note", f"unknown, so its calls are booked without a cost; {fix}.")
    listed = prices.catalogue.find(model, upstream.base_url, for_model.price_as)
    if price.source == "catalogue" and listed:
        source = f"{prices.catalogue.source} ({listed.provider.id}, {listed.model.id})"
    else:
        source = _table_with("input_usd_per_mtok", settings, model, upstream)
    tiers = "".join(f" Above {start:,} tokens: {_rates(rates)}." for start, rates in price.tiers.items())
    return CheckResult("Prices", "ok", f"{_rates(price.base)} for a million tokens, from {source}.{tiers}")


def tokenizer_finding(settings: Settings) -> CheckResult:
    """Which tokenizer counts. It never downloads one, since that would write into the data folder."""
    variable = "TIKTOKEN_CACHE_DIR"
    folder = Path(os.environ.get(variable) or settings.data_dir / "tiktoken")
    corrected = "Counts are corrected by the usage that the provider reports."
    try:
        Tokenizer().load(settings.data_dir, download=False)
    except VocabularyMissing:
        if settings.download_vocabulary:
            text = f"{VOCABULARY}, which `pleat serve` downloads into {folder}; until then, an estimate."
        else:
            text = f"an estimate, since {folder} lacks {VOCABULARY} and download_vocabulary is off."
        return CheckResult("Tokenizer", "note", f"{text} {corrected}")
    return CheckResult("Tokenizer", "ok", f"{VOCABULARY}, from {folder}. {corrected}")


def _table_with(setting: str, settings: Settings, model: str, upstream: Upstream) -> str:
    """The place in the settings that gives this model the setting. Empty if none does."""
    for heading, table in settings.tables_for(model, upstream.name).items():
        if getattr(table, setting) is not None:
            return heading
    return f"the setting {setting}" if setting in settings.model_fields_set else ""


def _rates(rates: Rates) -> str:
    kinds = {"input": rates.input, "cache read": rates.cache_read}
    kinds |= {"cache write": rates.cache_write} if rates.cache_write != rates.input else {}
    return ", ".join(
        f"{kind} {_usd_a_million(rate)}" for kind, rate in (kinds | {"output": rates.output}).items()
    )


def _usd_a_million(nanos_a_token: Decimal) -> str:
    amount = nanos_a_token * 10**6 / NANOS_PER_USD
    return f"${amount:.2f}" if amount == round(amount, 2) else f"${plain_number(amount)}"
