"""The URL and headers of one upstream call."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

from multidict import CIMultiDict

from proxy.upstream.routing import Route, Upstream
from proxy.wire import Wire
from proxy.wire import headers as names
from proxy.wire.logins import KeyOwner, key_owners
from proxy.wire.registry import DEFAULT_VENDOR, client_vendor
from proxy.wire.vendor import Vendor

HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
HANDSHAKE = frozenset(
    f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol", "accept")
)
_NEVER_FORWARDED = HOP_BY_HOP | HANDSHAKE | {"host", "content-length", "expect"}
_WITHOUT_CREDENTIAL = _NEVER_FORWARDED | {*names.CREDENTIALS, *names.ACCOUNT}
_ABOUT_THE_BODY = ("content-encoding", "content-md5", "content-digest", "digest")
_INITIATOR = "x-initiator"  # Copilot bills the calls that a user began, and not an agent's


@dataclass(slots=True, repr=False)
class Target:
    """Where one call is sent, and with which headers."""

    upstream: Upstream
    url: str
    headers: CIMultiDict[str]

    def unencoded(self) -> "Target":
        """The target for a body that Pleat has rewritten, and so no longer has a content encoding."""
        if "content-encoding" not in self.headers:
            return self
        headers = self.headers.copy()
        del headers["content-encoding"]
        return Target(self.upstream, self.url, headers)

    def for_internal_call(self, purpose: str) -> "Target":
        """A copy for a call that Pleat makes itself, without the headers that belong to a single call."""
        headers = self.headers.copy()
        for name in (*names.ONE_CALL_ONLY, *_ABOUT_THE_BODY):
            headers.popall(name, None)
        if headers.get("openai-beta", "").startswith("responses_websockets"):
            del headers["openai-beta"]
        if _INITIATOR in headers:
            headers[_INITIATOR] = "agent"
        headers.update({"x-pleat-purpose": purpose, "content-type": "application/json"})
        return Target(self.upstream, self.url, headers)

    def without_credential(self) -> "Target":
        """A copy with no header that holds a key or names an account."""
        kept = (
            (name, value)
            for name, value in self.headers.items()
            if name.lower() not in _WITHOUT_CREDENTIAL and not names.GATEWAY_CREDENTIAL.search(name)
        )
        return Target(self.upstream, self.url, CIMultiDict(kept))

    def with_settings(self, headers: Mapping[str, str]) -> "Target":
        """A copy that also has these headers of a client's, none of which may hold a credential."""
        merged = self.headers.copy()
        merged.update(headers)
        return Target(self.upstream, self.url, merged)

    def key_owners(self) -> list[KeyOwner]:
        """The vendors whose credentials it plainly bears, in a header or in its query."""
        keys = [names.key_in(value) for name in names.CREDENTIALS for value in self.headers.getall(name, ())]
        if query := self.url.partition("?")[2]:
            keys += [value for name, value in parse_qsl(query) if name in names.CREDENTIAL_PARAMETERS]
        return key_owners(keys, self.headers)

    @property
    def is_signed(self) -> bool:
        """Whether it bears an AWS signature, which covers the host and the body that the client sent."""
        return self.headers.get("authorization", "").startswith("AWS4-") or "X-Amz-Signature=" in self.url


def client_target(
    upstream: Upstream,
    route: Route,
    query: str,
    headers: Mapping[str, str],
    *,
    with_credential: bool,
    withheld: Collection[str] = (),
) -> Target:
    """The target for a client's call. `withheld` names more headers to leave behind, in lower case."""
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
        vendor = route.vendor or DEFAULT_VENDOR
        passed.update(_key_header(upstream, client_vendor(headers) if vendor is DEFAULT_VENDOR else vendor))
    return Target(upstream, upstream.url(route.path, query, below_base=route.below_base), passed)


def internal_target(upstream: Upstream, wire: Wire, model: str, key: str | None = None) -> Target:
    """The target for a call that Pleat makes itself. `key` is used if Pleat holds none for the upstream."""
    headers = CIMultiDict(wire.vendor.required_headers)
    if upstream.key or key:
        headers.update(_key_header(upstream, wire.vendor, key or ""))
    return Target(upstream, upstream.own_url(wire.vendor, wire.call_path(model)), headers)


def _key_header(upstream: Upstream, vendor: Vendor, fallback_key: str = "") -> dict[str, str]:
    name = upstream.key_header or vendor.key_header_at(upstream.base_url)
    return names.key_header(name, upstream.key or fallback_key)
