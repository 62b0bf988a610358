"""Errors of Pleat's own, in the shape of the provider that the client thinks it is talking to."""

from collections.abc import Mapping

import structlog
from aiohttp import web

from proxy import jsonio
from proxy.upstream.client import SocksProxy
from proxy.upstream.failures import Failure, classify_exception, describe_exception
from proxy.upstream.target import Target
from proxy.wire import Wire
from proxy.wire.headers import NO_RETRY, RETRY_SOON

log = structlog.get_logger()


class ProxyError(Exception):
    """An error response of Pleat's. Its message says what to do, and never quotes the request."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        self.status, self.code, self.message, self.headers = status, code, message, dict(headers or {})

    @property
    def is_upstreams(self) -> bool:
        """Whether it stands for an answer that the upstream did not give."""
        return self.code.startswith("upstream_")

    def log(self) -> None:
        """Log it, unless its call has a row, and with that a line."""
        if "x-pleat-call-id" not in self.headers:
            log.warning("refused", status=self.status, cause=self.message)

    def body(self, wire: Wire) -> bytes:
        if self.code == "budget":
            return jsonio.dumps(wire.quota_error(self.message))
        return jsonio.dumps(wire.error_body(self.status, self.code, self.message))

    def response(self, wire: Wire) -> web.Response:
        return web.Response(
            status=self.status,
            body=self.body(wire),
            content_type="application/json",
            headers=self.headers,
        )


def over_limit(status: int, setting: str, limit: float) -> ProxyError:
    message = f"The request exceeds Pleat's limit {setting} = {limit:.0f}. Send less, or raise that setting."
    return ProxyError(status, setting, message)


def body_too_large(limit_bytes: int) -> ProxyError:
    """The refusal for a body over `max_body_bytes`. An agent cannot send less, so it names a way on."""
    message = (
        f"The request exceeds Pleat's limit max_body_bytes = {limit_bytes}. Raise that setting, as with "
        f"PLEAT_MAX_BODY_BYTES={2 * limit_bytes}, restart Pleat and send the request again: the conversation "
        "goes on where it was. Or start a new conversation from the brief that `pleat handoff` writes."
    )
    return ProxyError(413, "max_body_bytes", message, NO_RETRY)


def unreachable(target: Target, fault: BaseException, headers: Mapping[str, str]) -> ProxyError:
    """The refusal for a call that got no whole answer from its upstream."""
    if isinstance(fault, SocksProxy):
        message = f"Pleat did not call its upstream: {fault.ADVICE}."
        return ProxyError(502, "socks_proxy", message, {**headers, **NO_RETRY})
    failure = classify_exception(fault)
    if failure is Failure.OPEN_FILES:
        message = f"The call was not sent, since {describe_exception(fault)}; {failure.advice}."
        return ProxyError(503, str(failure), message, {**headers, **RETRY_SOON})
    message = (
        f"Pleat got no answer from its upstream {target.upstream.base_url}: "
        f"{describe_exception(fault)}; {failure.advice}."
    )
    return ProxyError(
        504 if isinstance(fault, TimeoutError) else 502, f"upstream_{failure}", message, headers
    )
