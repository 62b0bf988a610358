"""The calls that failed. They are apart from the other reports, since their advice loads the HTTP client."""

from datetime import tzinfo

from msgspec import Struct

from proxy.reports.figures import Inline, LedgerRow
from proxy.store import Reader, Scope
from proxy.upstream.failures import advice_for


class FailedCall(Struct):
    """A call that failed, and what to do about it."""

    row: Inline[LedgerRow]
    advice: str


def failed_calls(
    reader: Reader,
    scope: Scope,
    limit: int,
    offset: int = 0,
    *,
    own: bool = False,
    zone: tzinfo | None = None,
) -> list[FailedCall]:
    """The rows that `errors` counts, latest first. With `own`, Pleat's own calls and resent attempts too."""
    return [
        FailedCall(LedgerRow.of(call, zone), advice_for(call.error_class, call.status))
        for call in reader.failed_calls(scope, limit, offset, own=own)
    ]
