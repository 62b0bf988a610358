"""The headers that providers and clients give a meaning to."""

import re
from collections.abc import Mapping

CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
CREDENTIAL_PARAMETERS = ("key", "api-key", "api_key", "access_token")
ACCOUNT = ("cookie", "openai-organization", "openai-project", "chatgpt-account-id")
"""These belong with the client's credential, and go only where it goes."""
GATEWAY_CREDENTIAL = re.compile(r"auth|(api|subscription|virtual)-?key|token$|secret", re.IGNORECASE)
ONE_CALL_ONLY = ("idempotency-key", "x-request-id", "x-client-request-id")
NO_RETRY = {"x-should-retry": "false"}
ANTHROPIC_VERSION = {"anthropic-version": "2023-06-01"}

# The most specific first: a Codex sub-agent has its own thread in its parent's session.
_SESSIONS = (
    "thread-id",
    "x-claude-code-session-id",
    "x-opencode-session-id",
    "x-session-id",
    "session-id",
    "session_id",
)


def session_name(headers: Mapping[str, str]) -> str:
    return next((headers[name] for name in _SESSIONS if name in headers), "")


def is_anthropic_client(headers: Mapping[str, str]) -> bool:
    return "anthropic-version" in headers


def usual_key_header(base_url: str, anthropic: bool) -> str:
    return "x-api-key" if anthropic else "api-key" if ".azure.com" in base_url else "authorization"


def key_header(name: str, key: str) -> dict[str, str]:
    return {name: f"Bearer {key}" if name == "authorization" else key}


def key_in(value: str) -> str:
    return value[7:].strip() if value[:7].lower() == "bearer " else value.strip()
