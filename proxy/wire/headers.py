"""The headers that providers and clients give a meaning to, and which of them may be recorded."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from proxy.agents import AGENTS
from proxy.agents.general import SESSION_HEADERS
from proxy.wire.registry import VENDORS

_COMMON_CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
CREDENTIALS = tuple(dict.fromkeys([*_COMMON_CREDENTIALS, *(v.key_header for v in VENDORS.values())]))
"""Headers that carry a key. A caller's hash depends on their order, so new ones go last."""
CREDENTIAL_PARAMETERS = ("key", "api-key", "api_key", "access_token")
ACCOUNT = ("cookie", "openai-organization", "openai-project", "chatgpt-account-id")
"""Headers that name the client's account. They go only where its credential goes."""
GATEWAY_CREDENTIAL = re.compile(r"auth|(api|subscription|virtual)-?key|token$|secret", re.IGNORECASE)
ONE_CALL_ONLY = ("idempotency-key", "x-request-id", "x-client-request-id")
NO_RETRY = {"x-should-retry": "false"}
RETRY_SOON = {"retry-after": "1"}

_SETTING = re.compile(r"^(anthropic-(beta|version)|openai-beta|x-initiator)$|\b(region|geo|retention|zdr)\b")
_SWITCHES = frozenset({"true", "false", "yes", "no", "on", "off", "0", "1"})
_LOGIN_BETA = re.compile(r"\s*oauth-[^,]*,?")
_NAME = "x-pleat-conversation"
# An agent's own header comes first: a Codex sub-agent has a thread of its own in its parent's session.
_SESSIONS = (_NAME, *filter(None, (agent.sessions.id_header for agent in AGENTS.values())), *SESSION_HEADERS)
_PARENTS = tuple(filter(None, (agent.sessions.parent_header for agent in AGENTS.values())))

_REQUEST_IDS = ("request-id", "x-request-id", "x-amzn-requestid", "apim-request-id")
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?:-|$)"
)
_SELECTS_LIMITS = re.compile(
    r"beta|(organization|project|account-id|workspace-id|provider|tier)$", re.IGNORECASE
)
_MILLION_TOKENS = re.compile(r"\bcontext-(\d)m\b")

REMOVED = "[removed by Pleat]"
_NAMES = frozenset(
    {"authorization", "authorization_token", "api_key", "api-key", "x-api-key", "access_token"}
)
_ENDINGS = ("_api_key", "_secret", "_secret_access_key", "_session_token", "_ad_token", "_credentials")
_HEADER_FIELDS = ("headers", "extra_headers")
_SCHEMA_FIELDS = ("parameters", "input_schema", "output_schema", "schema")


def limit_scope(headers: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    """The values of the headers that can change a provider's limits: beta features, account and tier."""
    return frozenset(
        (name.lower(), value.strip())
        for name, values in headers.items()
        if _selects_limits(name)
        for value in values.split(",")
    )


@lru_cache(maxsize=512)
def _selects_limits(name: str) -> bool:
    return _SELECTS_LIMITS.search(name) is not None


def beta_window_tokens(headers: Mapping[str, str]) -> int:
    """The window that a beta header asks Claude for, or 0."""
    found = (_MILLION_TOKENS.match(value) for _, value in limit_scope(headers))
    return max((int(match[1]) * 10**6 for match in found if match), default=0)


def session_name(headers: Mapping[str, str]) -> str:
    """The name or id that a client gives its conversation, if it sends one."""
    return next(filter(None, map(headers.get, _SESSIONS)), "")


def parent_name(headers: Mapping[str, str]) -> str:
    """The id of the session that started a sub-agent, unless the user has named the conversation."""
    return "" if headers.get(_NAME) else next(filter(None, map(headers.get, _PARENTS)), "")


def request_id(reply_headers: Mapping[str, str]) -> str:
    """The id by which a provider's support finds a call."""
    return next(filter(None, map(reply_headers.get, _REQUEST_IDS)), "")


def trace_id(traceparent: str) -> str:
    """The trace that a W3C `traceparent` names. Empty if that is malformed."""
    found = _TRACEPARENT.match(traceparent) if traceparent else None
    return found[1] if found else ""


def key_header(name: str, key: str) -> dict[str, str]:
    return {name: f"Bearer {key}" if name == "authorization" else key}


def key_in(value: str) -> str:
    """The key in a credential header's value."""
    return value[7:].strip() if value[:7].lower() == "bearer " else value.strip()


def recordable_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that cannot hold a credential: known settings, and any whose value is a mere switch."""
    kept: dict[str, str] = {}
    for name, value in ((name.lower(), value) for name, value in headers.items()):
        is_setting = _SETTING.search(name) or value.lower() in _SWITCHES
        if is_setting and not (GATEWAY_CREDENTIAL.search(name) or name.startswith("x-stainless-")):
            kept[name] = f"{kept[name]},{value}" if name in kept else value
    if betas := _LOGIN_BETA.sub("", kept.pop("anthropic-beta", "")).strip(", "):
        kept["anthropic-beta"] = betas
    return kept


def without_credentials(value: Any) -> Any:
    """A request's fields with their credentials masked. A schema's properties stay, whatever their names."""
    if isinstance(value, list):
        return list(map(without_credentials, value))
    if not isinstance(value, dict):
        return value
    result = {}
    for name, inner in value.items():
        if name in _SCHEMA_FIELDS:
            result[name] = inner
        elif name in _HEADER_FIELDS and isinstance(inner, dict):
            result[name] = dict.fromkeys(inner, REMOVED)
        elif inner and (name.lower() in _NAMES or name.lower().endswith(_ENDINGS)):
            result[name] = REMOVED
        else:
            result[name] = without_credentials(inner)
    return result


def without_masks(value: Any) -> Any:
    """Recorded fields without those whose credential was masked."""
    if isinstance(value, dict):
        return {name: without_masks(inner) for name, inner in value.items() if inner != REMOVED}
    return list(map(without_masks, value)) if isinstance(value, list) else value


def credentials_in(value: Any) -> Iterator[str]:
    """The strings that `without_credentials` masks."""
    return _masked(value, without_credentials(value))


def _masked(value: Any, safe: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _masked(inner, safe if safe == REMOVED else safe[name])
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from _masked(inner, safe if safe == REMOVED else safe[at])
    elif isinstance(value, str) and safe == REMOVED:
        yield value
