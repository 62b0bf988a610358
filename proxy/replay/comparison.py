"""The public form of a trial's result: the same logs without Pleat and with it."""

from collections.abc import Sequence
from typing import NamedTuple

from proxy.jsonio import JsonObject
from proxy.replay.playback import PlaybackTotals
from proxy.settings import Settings
from proxy.spend.money import usd

_COMPACTION_FIELDS = ("turn", "method", "reason", "tokens_before", "tokens_after")


class Pair(NamedTuple):
    """One log, without Pleat and with it."""

    name: str
    model: str
    api: str
    timed: bool
    direct: PlaybackTotals
    proxied: PlaybackTotals


def result(settings: Settings, pairs: Sequence[Pair]) -> JsonObject:
    rows = [
        {"log": pair.name, "model": pair.model, "api": pair.api, "timed": pair.timed}
        | compared(pair.direct, pair.proxied)
        | {"checkpoints": checkpoints(pair.proxied)}
        for pair in pairs
    ]
    totals = compared(PlaybackTotals.of(p.direct for p in pairs), PlaybackTotals.of(p.proxied for p in pairs))
    return {"threshold": str(settings.threshold), "totals": totals, "logs": rows}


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
        "bill_ratio": None if proxied.failed_calls else share(proxied.bill_nanos, direct.bill_nanos),
        "direct_input_tokens": direct.input_tokens,
        "pleat_input_tokens": proxied.input_tokens,
        "direct_cache_hit_rate": share(direct.cached_tokens, direct.input_tokens),
        "pleat_cache_hit_rate": share(proxied.cached_tokens, proxied.input_tokens),
        "direct_largest_prompt_tokens": direct.largest_prompt_tokens,
        "pleat_largest_prompt_tokens": proxied.largest_prompt_tokens,
        "names_reused": direct.names,
        "names_in_view": share(proxied.names, direct.names),
        "lines_reused": direct.lines,
        "lines_in_view": share(proxied.lines, direct.lines),
    }


def checkpoints(proxied: PlaybackTotals) -> list[JsonObject]:
    return [{name: getattr(record, name) for name in _COMPACTION_FIELDS} for record in proxied.compactions]


def share(part: int, whole: int) -> float | None:
    return round(part / whole, 4) if whole else None
