"""How much of each subscription is used."""

from proxy.jsonio import JsonObject
from proxy.store import Reader
from proxy.store.records import QuotaRecord

_DAY_MINUTES = 24 * 60


def quota_states(reader: Reader, now_ms: int) -> list[JsonObject]:
    """The last reading of each caller's windows, latest first, without those that have been reset since."""
    return [
        {
            "plan": quota.plan,
            "window": _window_name(quota.window_minutes),
            "window_minutes": quota.window_minutes,
            "used_share": quota.used_ppm / 10**6,
            "resets_at_ms": quota.resets_at_ms,
            "caller": quota.caller,
            "at_ms": quota.at_ms,
        }
        for quota in reader.quotas()
        if now_ms < _ends_at_ms(quota)
    ]


def _ends_at_ms(quota: QuotaRecord) -> int:
    return quota.resets_at_ms or quota.at_ms + quota.window_minutes * 60_000


def _window_name(minutes: int) -> str:
    for unit, size in (("d", _DAY_MINUTES), ("h", 60)):
        if minutes % size == 0:
            return f"{minutes // size}{unit}"
    return f"{minutes}m"
