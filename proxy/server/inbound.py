"""A request that has been admitted: who sent it, where it goes, and what it is booked under."""

from dataclasses import replace
from urllib.parse import quote

from aiohttp import web
from msgspec import Struct

from proxy.compaction import CompactMode
from proxy.config import Config
from proxy.server.access import Caller
from proxy.server.refusal import ProxyError
from proxy.spend.labels import Labels, new_call_id
from proxy.text.lines import label
from proxy.upstream.routing import OPENAI_URL, BadRoute, Route
from proxy.upstream.target import Target, client_target
from proxy.wire import Wire
from proxy.wire import headers as names
from proxy.wire.logins import subscription_of

_MODES: dict[str, CompactMode] = {"": "auto", "auto": "auto", "off": "off", "force": "force"}
_SIGNED = (
    "A SigV4 signature cannot pass through Pleat, since it covers the host and the body; "
    "use a Bedrock API key (AWS_BEARER_TOKEN_BEDROCK), or a signing proxy as Pleat's upstream."
)


class Inbound(Struct, frozen=True):
    """What is known of a request before its body is read."""

    http: web.Request
    route: Route
    caller: Caller
    wire: Wire
    """On a route of no known format, the one that errors and usage most likely have."""
    config: Config
    at_ms: int
    started: float
    """By `time.perf_counter`."""

    @property
    def tag(self) -> str:
        return label(self.http.headers.get("x-pleat-tag") or self.route.tag)


def route_upstream(inbound: Inbound, model: str, instance: str) -> tuple[Target, Labels]:
    """Where a request for this model goes, and its labels as far as the headers give them."""
    http, route, model = inbound.http, inbound.route, model or inbound.route.info.model
    target = _target(inbound, model)
    if target.is_signed:
        raise ProxyError(400, "sigv4", _SIGNED, names.NO_RETRY)
    if target.upstream.base_url.startswith("http:"):  # Pleat speaks no TLS, so only this can be a loop
        target.headers["via"] = ", ".join([*target.headers.popall("via", []), f"1.1 {instance}"])
    login = None if target.upstream.key else subscription_of(target.headers)
    return target, Labels(
        id=new_call_id(inbound.at_ms),
        at_ms=inbound.at_ms,
        conversation=label(names.session_name(http.headers)),
        caller=inbound.caller.name,
        tag=inbound.tag,
        upstream=target.upstream.name,
        api=route.wire.name if route.wire else "other",
        request_model=label(model),
        shadow=inbound.config.settings.shadow,
        subscription=login.name if login else "",
    )


def is_preflight(http: web.Request) -> bool:
    """Whether a browser is asking if it may make a call. It sends no key with that question."""
    return (
        http.method == "OPTIONS" and "access-control-request-method" in http.headers and not http.body_exists
    )


def compact_mode(inbound: Inbound) -> CompactMode:
    mode = _MODES.get(inbound.http.headers.get("x-pleat-compact", "").strip().lower())
    if mode is None:
        message = "The header x-pleat-compact must be off or force, or be left out."
        raise ProxyError(400, "x-pleat-compact", message)
    return mode


def _target(inbound: Inbound, model: str) -> Target:
    http, caller = inbound.http, inbound.caller
    try:
        upstream, credential = inbound.config.router.choose(inbound.route, model, http.headers)
    except BadRoute as fault:
        raise ProxyError(404, "unknown_upstream", str(fault)) from None
    if upstream.base_url == OPENAI_URL and not upstream.key and (login := subscription_of(http.headers)):
        upstream = replace(upstream, base_url=login.base_url or upstream.base_url)
    query = http.rel_url.raw_query_string
    if key := caller.client_key:
        query = "&".join(pair for pair in query.split("&") if quote(key, "") not in pair and key not in pair)
    target = client_target(
        upstream, inbound.route, query, http.headers, with_credential=credential, withheld=caller.withheld
    )
    if is_preflight(http):  # anyone may send one, so it must not be lent a key that Pleat holds
        return target.without_credential()
    if not upstream.key:
        _check_credential(inbound, target)
    return target


def _check_credential(inbound: Inbound, target: Target) -> None:
    """Raise ProxyError if one vendor's credential would go to a server that was not set for that vendor."""
    for owner in target.key_owners():
        if not inbound.config.router.is_meant_for(target.upstream, owner):
            message = (
                f"This call has a credential of {owner.name}'s, so Pleat did not send it to "
                f"{target.upstream.base_url}. Set {' or '.join(owner.url_settings)} to the server that is to "
                "have that credential, or give the agent a key for this one. A local server takes any key."
            )
            raise ProxyError(400, "foreign_credential", message, names.NO_RETRY)
