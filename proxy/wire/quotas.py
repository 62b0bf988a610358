"""A subscription's quota, as the headers of a reply give it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from proxy.wire.logins import CHATGPT, CLAUDE

_CLAUDE_WINDOW_MINUTES = {"5h": 5 * 60, "7d": 7 * 24 * 60}
_CODEX_SLOTS = ("primary", "secondary")
_MOST_SHARE = 100  # overage takes a share past 1
_MOST_MINUTES = 10**6
_LAST_SECOND = 2**33


class Quota(NamedTuple):
    """One window of a plan."""

    plan: str
    window_minutes: int
    used_share: float
    resets_at_ms: int | None


def read_quotas(headers: Mapping[str, str]) -> list[Quota]:
    """The windows that the headers describe. One whose figures make no sense is left out."""
    quotas = []
    for window, minutes in _CLAUDE_WINDOW_MINUTES.items():
        start = f"anthropic-ratelimit-unified-{window}"
        if (share := _number(headers.get(f"{start}-utilization"), _MOST_SHARE)) is not None:
            quotas.append(Quota(CLAUDE.name, minutes, share, _time_ms(headers.get(f"{start}-reset"))))
    for slot in _CODEX_SLOTS:
        start = f"x-codex-{slot}"
        percent = _number(headers.get(f"{start}-used-percent"), 100 * _MOST_SHARE)
        # A plan that is metered in credits has windows of no length.
        if percent is not None and (length := _number(headers.get(f"{start}-window-minutes"), _MOST_MINUTES)):
            resets_at_ms = _time_ms(headers.get(f"{start}-reset-at"))
            quotas.append(Quota(CHATGPT.name, math.ceil(length), percent / 100, resets_at_ms))
    return quotas


def _number(text: str | None, most: float) -> float | None:
    try:
        return number if text and 0 <= (number := float(text)) <= most else None
    except ValueError:
        return None


def _time_ms(unix_seconds: str | None) -> int | None:
    return int(seconds * 1000) if (seconds := _number(unix_seconds, _LAST_SECOND)) else None
