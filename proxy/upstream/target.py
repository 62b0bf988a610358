"""The URL and headers of one upstream call."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from urllib.parse import unquote

from multidict import CIMultiDict

from proxy.upstream.routing import Route, Upstream
from proxy.wire import MESSAGES, Wire
from proxy.wire import headers as names

HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
_NEVER_FORWARDED = HOP_BY_HOP | {"host", "content-length", "expect"}
_WITHOUT_CREDENTIAL = _NEVER_FORWARDED | {*names.CREDENTIALS, *names.ACCOUNT}


@dataclass(slots=True, repr=False)
class Target:
    upstream: Upstream
    url: str
    headers: CIMultiDict[str]

    def for_own_call(self, purpose: str) -> "Target":
        headers = self.headers.copy()
        for name in (*names.ONE_CALL_ONLY, "content-encoding"):
            headers.popall(name, None)
        headers.update({"x-pleat-purpose": purpose, "content-type": "application/json"})
        return Target(self.upstream, self.url, headers)


def client_target(
    upstream: Upstream,
    route: Route,
    query: str,
    headers: Mapping[str, str],
    *,
    with_credential: bool,
    withheld: Collection[str] = (),
) -> Target:
    """`withheld` names further headers that must stay behind, in lower case."""
    with_credential = with_credential and not upstream.key
    dropped = _NEVER_FORWARDED if with_credential else _WITHOUT_CREDENTIAL
    if listed := headers.get("connection", "").lower().replace(",", " ").split():
        withheld = (*withheld, *listed)
    passed = CIMultiDict(
        [
            pair
            for pair in headers.items()
            if (low := pair[0].lower()) not in dropped and low not in withheld and low[:8] != "x-pleat-"
        ]
    )
    if not with_credential:
        passed = CIMultiDict(
            (name, value) for name, value in passed.items() if not names.GATEWAY_CREDENTIAL.search(name)
        )
    if query and not with_credential:
        pairs = query.split("&")
        query = "&".join(p for p in pairs if unquote(p.partition("=")[0]) not in names.CREDENTIAL_PARAMETERS)
    if upstream.key:
        passed.update(_key_header(upstream, route.wire is MESSAGES or names.is_anthropic_client(headers)))
    return Target(upstream, upstream.url(route.path, query, below_base=route.below_base), passed)


def own_target(upstream: Upstream, wire: Wire, key: str | None = None) -> Target:
    """For a call that no client asked for. `key` is used if the upstream has none of its own."""
    headers = CIMultiDict(names.ANTHROPIC_VERSION if wire is MESSAGES else {})
    if upstream.key or key:
        headers.update(_key_header(upstream, wire is MESSAGES, key or ""))
    return Target(upstream, upstream.url(wire.path), headers)


def _key_header(upstream: Upstream, anthropic: bool, fallback_key: str = "") -> dict[str, str]:
    name = upstream.key_header or names.usual_key_header(upstream.base_url, anthropic)
    return names.key_header(name, upstream.key or fallback_key)
