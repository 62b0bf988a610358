"""Whose credential it is: subscription logins and their quotas, and the forms of vendors' keys."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_CLAUDE_WINDOW_MINUTES = {"5h": 5 * 60, "7d": 7 * 24 * 60}
_CODEX_SLOTS = ("primary", "secondary")
_MOST_SHARE = 100  # overage takes a share past 1
_MOST_MINUTES = 10**6
_LAST_SECOND = 2**33


@dataclass(frozen=True, slots=True)
class Subscription:
    """One provider's kind of login."""

    name: str
    """Stored in the ledger."""
    allows_own_calls: bool
    """Whether Pleat may use the token for a summary."""
    base_url: str = ""
    """Where its calls go, if that is not the vendor's API."""


CLAUDE = Subscription("claude", allows_own_calls=False)
CHATGPT = Subscription("chatgpt", allows_own_calls=True, base_url="https://chatgpt.com/backend-api/codex")


def subscription_of(headers: Mapping[str, str]) -> Subscription | None:
    """The login that a request's headers carry. None for an API key."""
    if "chatgpt-account-id" in headers:
        return CHATGPT
    token = headers.get("authorization", "")
    if "sk-ant-oat" in (token or headers.get("x-api-key", "")):
        return CLAUDE
    # The token's prefix is not documented, and the beta is.
    is_oauth = token and "oauth-" in headers.get("anthropic-beta", "") and "sk-ant-api" not in token
    return CLAUDE if is_oauth else None


def is_login(headers: Mapping[str, str]) -> bool:
    """Whether the credential is a token that its client refreshes: a subscription's, or Google Cloud's."""
    return headers.get("authorization", "").startswith("Bearer ya29.") or bool(subscription_of(headers))


@dataclass(frozen=True, slots=True)
class KeyOwner:
    """A company that issues credentials of a known form."""

    name: str
    form: re.Pattern[str]
    """Matches the start of its credentials, and not a dummy such as `sk-ant-dummy`."""
    domains: tuple[str, ...]
    url_settings: tuple[str, ...]
    """The settings with which a user names a server that is to have them."""

    def runs(self, host: str) -> bool:
        return any(host == domain or host.endswith(f".{domain}") for domain in self.domains)


_ANTHROPIC = KeyOwner(
    "Anthropic", re.compile(r"sk-ant-(?:api|oat|admin)"), ("anthropic.com",), ("anthropic_upstream",)
)
_OPENAI = KeyOwner(
    "OpenAI",
    re.compile(r"sk-(?:proj-|svcacct-|admin-|\w{20}T3BlbkFJ)"),
    ("openai.com", "chatgpt.com"),
    ("upstream",),
)
_OWNERS = (
    _ANTHROPIC,
    _OPENAI,
    KeyOwner(
        "Google", re.compile(r"AIza|ya29\.|AQ\."), ("googleapis.com",), ("gemini_upstream", "vertex_upstream")
    ),
    KeyOwner("AWS", re.compile("ABSK|bedrock-api-key-"), ("amazonaws.com", "api.aws"), ("bedrock_upstream",)),
)


def key_owners(keys: Iterable[str], headers: Mapping[str, str]) -> list[KeyOwner]:
    """The companies that issued these keys, or the login in these headers, where that is plain."""
    owners = [owner for key in keys for owner in _OWNERS if owner.form.match(key)]
    if not owners and (login := subscription_of(headers)):
        return [_ANTHROPIC if login is CLAUDE else _OPENAI]
    return owners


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
