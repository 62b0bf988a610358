"""Find out whether an upstream works, with requests that no provider can bill."""

import asyncio
from dataclasses import dataclass, replace
from difflib import get_close_matches
from urllib.parse import quote

from proxy import jsonio
from proxy.checkup.finding import CheckResult, Level
from proxy.model_calls import Endpoint
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.failures import Failure, classify, describe_exception
from proxy.upstream.routing import Upstream
from proxy.upstream.target import Target
from proxy.wire.errors import read_error
from proxy.wire.served import Served, served_models

_PATIENCE_SECONDS = 10
_PAGE_BYTES = 2**24
_NO_SUCH_ROUTE = (404, 405, 501)
_NAMES_SHOWN = 5


@dataclass(frozen=True, slots=True)
class _ProbeReply:
    """An upstream's answer to a probe."""

    status: int
    body: bytes

    @property
    def content(self) -> object:
        """The parsed body. None unless it is a success, in JSON."""
        try:
            return jsonio.loads(self.body) if self.status == 200 else None
        except ValueError:
            return None

    @property
    def served(self) -> Served | None:
        return served_models(self.content)


class UpstreamProbe:
    """Checks one upstream, and then whether it serves a model."""

    def __init__(self, client: UpstreamClient, endpoint: Endpoint) -> None:
        self._client, self._endpoint, self._upstream = client, endpoint, endpoint.upstream
        self.served: Served | None = None

    async def upstream(self) -> CheckResult:
        level: Level = "problem"
        try:
            level, text = await self._verdict()
        except TransportError as fault:
            text = f"cannot be reached: {describe_exception(fault)}; {Failure.NETWORK.advice}."
        except ValueError:
            text = "cannot be asked: its URL or key holds a line break or the like; retype it."
        return CheckResult("Upstream", level, f"{self._upstream.base_url} {text}")

    async def model(self, model: str) -> CheckResult:
        served, where = self.served, self._upstream.base_url
        if served is None:
            return CheckResult("Model", "note", f"{model}: there is no list of models to look it up in.")
        if served.has(model) or await self._knows_alias(model):
            return CheckResult("Model", "ok", f"{model} is served by {where}.")
        if not served.exhaustive:
            return CheckResult(
                "Model", "note", f"{model} is not listed, but {where} may take other names too."
            )
        if close := get_close_matches(model, served.names, 1):
            advice = f"did you mean {close[0]}?"
        elif served.names:
            more = f" or {len(served.names) - _NAMES_SHOWN} more" if served.names[_NAMES_SHOWN:] else ""
            advice = f"use one of {', '.join(served.names[:_NAMES_SHOWN])}{more}."
        else:
            advice = "it has none yet, so load one there."
        return CheckResult("Model", "problem", f"{where} does not list the model {model}; {advice}")

    async def _verdict(self) -> tuple[Level, str]:
        page = await self._deciding_page(self._upstream)
        variable = self._endpoint.key_variable
        if _is_no_api(page):
            return "problem", await self._why_no_api()
        if 300 <= page.status < 400:
            return "problem", "redirects, and Pleat follows no redirect; use the final URL (https, perhaps)."
        if page.status in (401, 403) and not variable:
            return "note", f"answers, and wants a key; to try one, {self._endpoint.key_advice}."
        failure = classify(page.status, read_error(page.body)) if page.status != 200 else None
        if failure is Failure.AUTHENTICATION:
            return "problem", f"refused the key in {variable}; export a valid key for this provider there."
        if failure not in (None, Failure.VALIDATION):
            level: Level = "note" if failure is Failure.RATE_LIMIT else "problem"
            return level, f"answers with status {page.status}: {failure.advice}."
        return "ok", f"answers, and did not refuse the key in {variable}." if variable else "answers."

    async def _deciding_page(self, upstream: Upstream) -> _ProbeReply:
        wire = self._endpoint.wire
        call_path = wire.call_path(wire.vendor.probe_model or "")
        if not wire.vendor.models_path:
            return await self._fetch(upstream, call_path, b"{}")
        listing = await self._fetch(upstream, wire.vendor.models_path)
        self.served = listing.served
        keyless = self.served and not self._endpoint.key_variable
        if 300 <= listing.status < 400 or keyless or wire.vendor.probe_model is None:
            return listing
        # Some servers have no list, show it to anyone, or keep it from a key that may still call. A call
        # that has no model and no messages tells more, and there is nothing in it to bill.
        call = await self._fetch(upstream, call_path, b"{}")
        if self.served:
            return call if call.status in (401, 402) else listing
        return listing if _is_no_api(call) and listing.status in (401, 403) else call

    async def _why_no_api(self) -> str:
        base = self._upstream.base_url
        if not base.endswith("/v1") and self._endpoint.wire.vendor.version == "/v1":
            page = await self._deciding_page(replace(self._upstream, base_url=f"{base}/v1"))
            self.served = None
            if not _is_no_api(page):
                return f"lacks its /v1; write {base}/v1."
        return "answers, but not as a model API; copy the base URL from the provider's documentation."

    async def _knows_alias(self, model: str) -> bool:
        models_path = self._endpoint.wire.vendor.models_path.partition("?")[0]
        try:
            page = await self._fetch(self._upstream, f"{models_path}/{quote(model, errors='replace')}")
        except TransportError:
            return False
        described = jsonio.as_object(page.content)
        return bool(described) and page.served is None and not self._endpoint.wire.error_in(described)

    async def _fetch(self, upstream: Upstream, path: str, body: bytes | None = None) -> _ProbeReply:
        url = upstream.own_url(self._endpoint.wire.vendor, path)
        target = Target(upstream, url, self._endpoint.target.for_internal_call("check").headers)
        async with (
            asyncio.timeout(_PATIENCE_SECONDS),
            await self._client.send(target, body, method="POST" if body else "GET") as reply,
        ):
            read = bytearray()
            while len(read) < _PAGE_BYTES and (chunk := await reply.content.readany()):
                read += chunk
            return _ProbeReply(reply.status, bytes(read))


def _is_no_api(page: _ProbeReply) -> bool:
    """Whether the answer to an empty call shows that this is no model API.

    A web site answers anything with 200, and a model API refuses an empty call.
    """
    return page.status in _NO_SUCH_ROUTE or (page.status == 200 and page.served is None)
