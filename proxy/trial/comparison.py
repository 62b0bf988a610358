"""The public form of a trial's result: the same logs without Pleat and with it."""

from proxy.jsonio import JsonObject
from proxy.spend.money import usd
from proxy.trial.playback import PlaybackTotals

_COMPACTION_FIELDS = ("turn", "method", "reason", "tokens_before", "tokens_after")


def compared(direct: PlaybackTotals, proxied: PlaybackTotals) -> JsonObject:
    return {
        "calls": proxied.calls,
        "failed_calls": proxied.failed_calls,
        "first_error": proxied.first_error or None,
        "summary_calls": proxied.summary_calls,
        "compactions": len(proxied.compactions),
        "direct_usd": usd(direct.bill_nanos),
        "pleat_usd": usd(proxied.bill_nanos),
        "summary_usd": usd(proxied.summary_nanos),
        # A call that failed cost nothing, which must not pass for a saving.
        "saved_usd": None if proxied.failed_calls else usd(direct.bill_nanos - proxied.bill_nanos),
        "bill_ratio": None if proxied.failed_calls else _share(proxied.bill_nanos, direct.bill_nanos),
        "direct_input_tokens": direct.input_tokens,
        "pleat_input_tokens": proxied.input_tokens,
        "direct_cache_hit_rate": _share(direct.cached_tokens, direct.input_tokens),
        "pleat_cache_hit_rate": _share(proxied.cached_tokens, proxied.input_tokens),
        "direct_largest_prompt_tokens": direct.largest_prompt_tokens,
        "pleat_largest_prompt_tokens": proxied.largest_prompt_tokens,
        "names_reused": direct.names,
        "names_in_view": _share(proxied.names, direct.names),
        "lines_reused": direct.lines,
        "lines_in_view": _share(proxied.lines, direct.lines),
    }


def checkpoints(proxied: PlaybackTotals) -> list[JsonObject]:
    return [{name: getattr(record, name) for name in _COMPACTION_FIELDS} for record in proxied.compactions]


def _share(part: int, whole: int) -> float | None:
    return round(part / whole, 4) if whole else None
