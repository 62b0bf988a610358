"""The calls that failed, each with what the provider said and what to do about it."""

from datetime import tzinfo

from proxy.jsonio import JsonObject
from proxy.reports.figures import call_fields
from proxy.store import Reader, Scope
from proxy.upstream.failures import advice_for


def failed_calls(
    reader: Reader,
    scope: Scope,
    limit: int,
    offset: int = 0,
    *,
    own: bool = False,
    zone: tzinfo | None = None,
) -> list[JsonObject]:
    """The rows that `errors` counts, latest first. With `own`, Pleat's own calls and resent attempts too."""
    return [
        call_fields(call, zone) | {"advice": advice_for(call.error_class, call.status)}
        for call in reader.failed_calls(scope, limit, offset, own=own)
    ]
