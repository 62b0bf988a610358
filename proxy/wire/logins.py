"""Subscription logins: a plan's short-lived token in place of an API key."""

from collections.abc import Mapping
from dataclasses import dataclass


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
