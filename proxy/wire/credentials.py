"""Credentials inside a request's body: those of remote MCP servers, and the keys that gateways take there."""

from collections.abc import Iterator
from typing import Any

REMOVED = "[removed by Pleat]"
_NAMES = frozenset(
    {"authorization", "authorization_token", "api_key", "api-key", "x-api-key", "access_token"}
)
_ENDINGS = ("_api_key", "_secret", "_secret_access_key", "_session_token", "_ad_token", "_credentials")
_HEADER_FIELDS = ("headers", "extra_headers")
_SCHEMA_FIELDS = ("parameters", "input_schema", "output_schema", "schema")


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
