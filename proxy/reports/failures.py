"""The calls that failed. They are apart from the other reports, since their advice loads the HTTP client."""

from datetime import tzinfo

from msgspec import Struct

from proxy.reports.figures import Inline, LedgerRow
from proxy.store import Reader, Scope
from proxy.upstream.failures import advice_for

_REFUSED = {
    "budget": "raise the budget, or try again when it has room",
    "stopped": "`pleat stop` lists the stops",
}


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
    refused: bool = False,
    zone: tzinfo | None = None,
) -> list[FailedCall]:
    """The rows that `errors` counts, latest first. With `own`, Pleat's own calls and resent attempts too.

    With `refused`, also the calls that a budget or a stop has held back.
    """
    return [
        FailedCall(
            LedgerRow.of(call, zone),
            _REFUSED.get(call.error_class) or advice_for(call.error_class, call.status),
        )
        for call in reader.failed_calls(scope, limit, offset, own=own, refused=refused)
    ]
