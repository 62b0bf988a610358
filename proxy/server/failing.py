"""The result of a call that failed, with a message that is fit for its row."""

import aiohttp

from proxy.faults import contained
from proxy.server.attempt import Attempt
from proxy.spend.rows import Result
from proxy.upstream.failures import classify, classify_exception, no_answer_message
from proxy.upstream.redaction import storable_message
from proxy.wire.errors import ProviderError
from proxy.wire.reply import Reply


def refused_by_provider(
    attempt: Attempt, http: aiohttp.ClientResponse, error: ProviderError, reply: Reply | None = None
) -> Result:
    """Fallback: no message."""
    message = ""
    with contained("reading the error"):
        fields = attempt.plan.call.request.other_fields() if attempt.plan else None
        message = storable_message(error.said, http.request_info, fields)
    return Result("error", http.status, str(classify(http.status, error)), reply, message)


def unanswered(status: int, fault: BaseException, reply: Reply | None = None) -> Result:
    """`status` is 0 if the upstream gave none."""
    message = no_answer_message(fault)
    return Result(
        "incomplete" if status == 200 else "error", status, str(classify_exception(fault)), reply, message
    )
