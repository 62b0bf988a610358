"""Choose the upstream, format and key for Pleat's own calls: on a client's behalf, or for a command."""

from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from proxy.call import Call
from proxy.errors import UserError
from proxy.settings import Settings
from proxy.upstream.routing import Router, Upstream, configured_url, is_loopback, vendor_upstream_name
from proxy.upstream.target import Target, internal_target
from proxy.wire import SUMMARIZER_WIRE, Wire
from proxy.wire.headers import CREDENTIALS, key_in
from proxy.wire.logins import subscription_of
from proxy.wire.registry import DEFAULT_VENDOR, VENDORS, main_wire, model_vendor, server_vendor
from proxy.wire.request import Request
from proxy.wire.vendor import Vendor


@dataclass(frozen=True, slots=True)
class Endpoint:
    """An upstream that is ready to be called: its target, its format and the source of its key."""

    target: Target
    wire: Wire
    key_variable: str = ""
    """The environment variable that its key came from. Empty without a key."""
    key_advice: str = ""
    """What to tell a user who must give it a key."""

    @property
    def upstream(self) -> Upstream:
        return self.target.upstream


class EndpointResolver:
    """Finds endpoints from the settings and the environment. Raises UserError for an unset key variable."""

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self._settings, self._environ = settings, environ
        self.router = Router(settings, environ)

    def for_model(self, model: str) -> Endpoint:
        """The endpoint to which the proxy would route a call from the SDK of the model's vendor."""
        router = self.router
        if router.summarizer and model == self._settings.summarizer:
            return self.to(router.summarizer, model=model)
        if served := router.serving(model):
            return self.to(served, model=model)
        # A gateway serves a model in several formats, and the key that is set shows which the agent uses.
        vendor = model_vendor(model)
        upstream = router.by_vendor.get(vendor, router.default)
        if vendor is not DEFAULT_VENDOR and (upstream != router.default or self._key_points_to(vendor)):
            return self.to(upstream, main_wire(vendor), model)
        return self.to(router.default, model=model)

    def for_run(self, model: str, run_model: str, upstream_name: str, wire: Wire) -> Endpoint:
        """The endpoint that a recorded run used, unless `model` belongs elsewhere. Raises UserError."""
        router = self.router
        known = {vendor_upstream_name(v): upstream for v, upstream in router.by_vendor.items()} | router.named
        elsewhere = (
            router.serving(model)
            or router.serving(run_model)
            or model_vendor(model) is not model_vendor(run_model)
            or (router.summarizer and model == self._settings.summarizer)
        )
        if model != run_model and elsewhere:
            return self.for_model(model)
        if upstream_name not in known:
            raise UserError(
                f"This run went to the upstream {upstream_name!r}, which these settings lack; "
                "pass the proxy's --config, or use --no-model."
            )
        upstream = known[upstream_name]
        if upstream.vendor.resells and not upstream.vendor.key_variable:
            raise UserError(
                f"This run went to {upstream_name}, which only an agent's own credentials reach; "
                "name a model that another upstream serves, or use --no-model."
            )
        return self.to(upstream, main_wire(upstream.vendor) if upstream.vendor.resells else wire, model)

    def to(self, upstream: Upstream, wire: Wire | None = None, model: str = "") -> Endpoint:
        """The endpoint at this upstream. Without `wire`, in the format that it most likely speaks."""
        wire = wire or main_wire(_likely_vendor(upstream))
        setting, variable = self._key_setting(upstream)
        if variable:
            return Endpoint(internal_target(upstream, wire, model), wire, variable)
        if not self._gets_sdk_key(upstream, wire.vendor):
            advice = f"name a variable that holds its key in {setting}"
            return Endpoint(internal_target(upstream, wire, model), wire, key_advice=advice)
        variable = wire.vendor.key_variable
        if not variable:
            advice = "make a call through Pleat, since only an agent has such a token"
            return Endpoint(internal_target(upstream, wire, model), wire, key_advice=advice)
        key = self._environ.get(variable, "").strip()
        target = internal_target(upstream, wire, model, key)
        for owner in target.key_owners():
            if not self.router.is_meant_for(upstream, owner):
                advice = f"set {owner.url_settings[0]} to it, if it is to have the key in {variable}"
                return Endpoint(internal_target(upstream, wire, model), wire, key_advice=advice)
        return Endpoint(target, wire, variable if key else "", f"export {variable}")

    def is_unconfigured(self, upstream: Upstream) -> bool:
        """Whether this is a vendor's public host only because the user named no other upstream."""
        vendor = _vendor_of_built_in(upstream)
        return vendor is not None and not configured_url(self._settings, vendor)

    def check_destination(self, endpoint: Endpoint, run_origin: str) -> None:
        """Raise UserError if a forgotten --upstream would send a transcript and a key to a company."""
        vendor = _vendor_of_built_in(endpoint.upstream)
        if vendor is None or configured_url(self._settings, vendor):
            return
        where = endpoint.upstream.base_url
        if _host(run_origin) != _host(where):
            flag = "--" + (vendor.url_setting or DEFAULT_VENDOR.url_setting).replace("_", "-")
            raise UserError(
                f"This run went to {run_origin or 'an upstream that was not recorded'}, so its transcript is "
                f"not sent to {where} unasked; pass {flag} or the proxy's --config, or use --no-model."
            )
        if not endpoint.key_variable:
            raise UserError(f"There is no key for {where}; {endpoint.key_advice}, or use --no-model.")

    def _key_points_to(self, vendor: Vendor) -> bool:
        """Whether the keys that are set show that the default upstream is called in this vendor's format."""
        # A format with a version of its own lies beside the default upstream, where there may be nothing.
        has_usual_key = self.router.default.key or self._environ.get(DEFAULT_VENDOR.key_variable)
        doubtful = vendor.version != "/v1" and has_usual_key
        return (
            vendor in self.router.by_vendor and bool(self._environ.get(vendor.key_variable)) and not doubtful
        )

    def _key_setting(self, upstream: Upstream) -> tuple[str, str | None]:
        """The setting that can name the upstream's key variable, and that setting's value."""
        settings = self._settings
        if table := settings.upstreams.get(upstream.name):
            return f"upstreams.{upstream.name}.key_env", table.key_env
        vendor = _vendor_of_built_in(upstream)
        setting = vendor.key_setting if vendor else "summarizer_key_env"
        return setting, getattr(settings, setting) if setting else None

    def _gets_sdk_key(self, upstream: Upstream, vendor: Vendor) -> bool:
        """Whether the SDK's key may go here: an agent's would, and the environment names no other host."""
        table = self._settings.upstreams.get(upstream.name)
        usual = self.router.by_vendor.get(vendor)
        if upstream != usual and not (table and table.forward_credential):
            return False
        tied_to = _host(self._environ.get(vendor.url_variable, ""))
        return not tied_to or is_loopback(tied_to) or tied_to == _host(upstream.base_url)


def _vendor_of_built_in(upstream: Upstream) -> Vendor | None:
    """The vendor whose built-in upstream this is. None for the summarizer's, and for a named one."""
    return next((v for v in VENDORS.values() if vendor_upstream_name(v) == upstream.name), None)


def _likely_vendor(upstream: Upstream) -> Vendor:
    vendor = _vendor_of_built_in(upstream)
    if vendor is None or vendor is DEFAULT_VENDOR:  # these can be any server
        return server_vendor(upstream.base_url, upstream.key_header)
    return vendor


def _host(url: str) -> str:
    try:
        return urlsplit(url.strip()).hostname or url.strip()
    except ValueError:
        return url


def destination_for(call: Call, name: str) -> tuple[Target, Request | None]:
    """Where to ask a model on a client's behalf and, on that client's server, the request to start from."""
    router, own, wire = call.config.router, call.target, call.request.wire
    is_same = name == call.model
    url = own.url if is_same else wire.url_for_model(own.url, name)
    other = router.summarizer or (None if is_same else router.serving(name))
    if other and (login := subscription_of(own.headers)) and not login.allows_own_calls:
        # Neither the client's token nor its headers and fields may go with a call that it did not make.
        spoken = wire if other.base_url == own.upstream.base_url else SUMMARIZER_WIRE
        return internal_target(other, spoken, name), None
    if other is None or other == own.upstream:
        return Target(own.upstream, url, own.headers), call.request
    table = call.settings.upstreams.get(other.name)
    shared = table and table.forward_credential and not own.upstream.key
    key = next((key_in(own.headers[n]) for n in CREDENTIALS if n in own.headers), None) if shared else None
    if other.base_url != own.upstream.base_url:
        return internal_target(other, SUMMARIZER_WIRE, name, key), None
    return internal_target(other, wire, name, key).with_settings(
        own.without_credential().headers
    ), call.request
