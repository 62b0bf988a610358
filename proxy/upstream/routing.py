"""Decide where a request goes. Only the settings name hosts; a request can at most pick among them."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.settings.model import matches
from proxy.wire import Wire
from proxy.wire.base import PathInfo
from proxy.wire.logins import KeyOwner
from proxy.wire.registry import DEFAULT_VENDOR, VENDORS, client_vendor, is_api_path, match_wire, path_vendor
from proxy.wire.vendor import Vendor

OPENAI_URL = VENDORS["openai"].default_url
ANTHROPIC_URL = VENDORS["anthropic"].default_url
# Built-in upstreams have their names in brackets, so that a user can still name one "default".
DEFAULT, SUMMARIZER = "(default)", "(summarizer)"

_PREFIX = re.compile(r"/([tu])/([^/]+)(?=/|$)")
_VERSION = re.compile(r"(?:/v1)+(?=/|$)")
_ANY_VERSION_AT_END = re.compile(r"/v1(?:(?:alpha|beta)\d*)?$")


class BadRoute(Exception):
    """The path is malformed, or names an unknown upstream. The message is for the client."""


@dataclass(frozen=True, slots=True)
class Route:
    """A request's path, without Pleat's own prefixes."""

    path: str
    below_base: bool
    """The path continues the upstream's base URL. Otherwise it starts beside that URL's `/v1`."""
    tag: str = ""
    upstream_name: str = ""
    wire: Wire | None = None
    """The format that claims the path, if any."""
    info: PathInfo = field(default_factory=PathInfo)
    vendor: Vendor | None = None
    """The vendor whose path this is, where the path shows it."""
    may_cost: bool = False
    """Though no format claims it, this request may start billed work."""

    @property
    def counts_tokens(self) -> bool:
        return self.info.counts_tokens

    def unread(self) -> "Route":
        """This route without its format, for a request that is relayed without being read."""
        return replace(self, wire=None) if self.wire else self


@lru_cache(maxsize=512)
def parse_route(raw_path: str) -> Route:
    """Take the `/t/` and `/u/` prefixes and `/v1` off a path, and classify the rest. Raises BadRoute."""
    prefixes: dict[str, str] = {}
    path = re.sub("^/+", "/", raw_path)
    while (prefix := _PREFIX.match(path)) and prefix[1] not in prefixes:
        prefixes[prefix[1]], path = unquote(prefix[2]), path[prefix.end() :]
    if (path and path[0] != "/") or ".." in re.split(r"[/\\]", unquote(path)):
        raise BadRoute("The path must start with / and hold no '..'.")
    if version := _VERSION.match(path):
        path = re.sub("^/+", "/", path[version.end() :])
    wire, info = match_wire(path)
    return Route(
        path,
        below_base=bool(version) or is_api_path(path),
        tag=prefixes.get("t", ""),
        upstream_name=prefixes.get("u", ""),
        wire=wire,
        info=info,
        vendor=wire.vendor if wire else path_vendor(path),
    )


@dataclass(frozen=True, slots=True)
class Upstream:
    """A server that Pleat sends calls to, with the key that Pleat holds for it, if any."""

    name: str
    base_url: str
    query: str = ""
    key: str | None = None
    key_header: str | None = None
    vendor: Vendor = DEFAULT_VENDOR
    """The vendor whose built-in upstream this is. Any other upstream follows the default one's ways."""

    def __repr__(self) -> str:
        return f"Upstream({self.name})"

    @classmethod
    def at(cls, name: str, url: str, key: str | None = None, key_header: str | None = None) -> "Upstream":
        base, _, query = url.partition("?")
        return cls(name, base, query, key, key_header)

    def url(self, path: str, query: str = "", *, below_base: bool = True) -> str:
        """The URL of a client's path. `below_base`: the path has lost its `/v1`, or needs one."""
        base = self.base_url if below_base else self.base_url.removesuffix("/v1")
        if below_base and self.vendor.version != "/v1":
            base += "/v1"
        if path.startswith("/openai/"):
            base = base.removesuffix("/openai")
        query = "&".join(filter(None, (self.query, query)))
        return f"{base}{path}?{query}" if query else base + path

    def own_url(self, vendor: Vendor, path: str) -> str:
        """The URL for a call of Pleat's own, to a path below the vendor's version."""
        path, _, query = path.partition("?")
        if vendor.version == "/v1":
            return self.url(path, query)
        return self.url(vendor.version + path, query, below_base=False)

    def regional(self, path: str) -> "Upstream":
        """The vendor's public host for this path, if this is its public upstream and it has several."""
        vendor = self.vendor
        url = vendor.regional_url(path) if vendor.regional_url and self.base_url == vendor.default_url else ""
        return replace(self, base_url=url) if url else self


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def vendor_upstream_name(vendor: Vendor) -> str:
    """The name of the built-in upstream for a vendor's formats."""
    return DEFAULT if vendor is DEFAULT_VENDOR else f"({vendor.name})"


def configured_url(settings: Settings, vendor: Vendor) -> str | None:
    """The URL that the user has set for a vendor's upstream."""
    return getattr(settings, vendor.url_setting) if vendor.url_setting else None


def serving_vendor(settings: Settings, vendor: Vendor) -> Vendor | None:
    """The vendor whose built-in upstream gets this vendor's calls. None if no upstream can take them."""
    if vendor_upstream_name(vendor) in base_urls(settings):
        return vendor
    if _maker_serves(settings, vendor):
        return vendor.resells
    return DEFAULT_VENDOR if settings.upstream else None


def _maker_serves(settings: Settings, vendor: Vendor) -> bool:
    """Whether the user has set the maker's upstream to a server that may be, or lead to, this reseller."""
    url = vendor.resells and configured_url(settings, vendor.resells)
    return bool(vendor.resells and url and _base_url(vendor.resells, url) != vendor.resells.default_url)


def _base_url(vendor: Vendor, url: str) -> str:
    base, mark, query = url.partition("?")
    base = f"{base.removesuffix('/v1')}/v1" if vendor.version == "/v1" else _ANY_VERSION_AT_END.sub("", base)
    return base + mark + query


def base_urls(settings: Settings) -> dict[str, str]:
    """Each upstream's URL, by the name that the ledger knows it by."""
    urls = {DEFAULT: settings.upstream or DEFAULT_VENDOR.default_url}
    for vendor in VENDORS.values():
        # Once the user names an upstream that can serve a vendor, nothing goes to its public host unasked.
        public = "" if settings.upstream or _maker_serves(settings, vendor) else vendor.default_url
        if (url := configured_url(settings, vendor) or public) and vendor is not DEFAULT_VENDOR:
            urls[vendor_upstream_name(vendor)] = _base_url(vendor, url)
    if settings.summarizer_upstream:
        urls[SUMMARIZER] = settings.summarizer_upstream
    return urls | {name: table.url for name, table in settings.upstreams.items()}


class Router:
    """The configured upstreams, and the rules that pick one for a call."""

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        def key(variable: str | None) -> str | None:
            if variable and not environ.get(variable, "").strip():
                raise UserError(f"The settings name the variable {variable}, but it is not set; export it.")
            return environ[variable].strip() if variable else None

        self._settings = settings
        urls = base_urls(settings)

        def built_in(name: str, key_env: str | None) -> Upstream | None:
            return Upstream.at(name, urls[name], key(key_env)) if name in urls else None

        own: dict[Vendor, Upstream] = {}
        for vendor in VENDORS.values():
            key_env = getattr(settings, vendor.key_setting) if vendor.key_setting else None
            if upstream := built_in(vendor_upstream_name(vendor), key_env):
                own[vendor] = replace(upstream, vendor=vendor)
        self.default = own[DEFAULT_VENDOR]
        self.by_vendor = {v: own[by] for v in VENDORS.values() if (by := serving_vendor(settings, v))}
        """Where each vendor's formats go when neither the path nor the model picks an upstream."""
        self.summarizer = built_in(SUMMARIZER, settings.summarizer_key_env)
        self.named = {
            name: Upstream.at(name, table.url, key(table.key_env), table.key_header)
            for name, table in settings.upstreams.items()
        }

    @property
    def upstreams(self) -> list[Upstream]:
        """The upstreams that clients' calls can reach."""
        return list(dict.fromkeys([*self.by_vendor.values(), *self.named.values()]))

    def choose(self, route: Route, model: str, headers: Mapping[str, str]) -> tuple[Upstream, bool]:
        """The upstream for a call, and whether the user meant the client's credential for it."""
        if route.upstream_name:
            if route.upstream_name not in self.named:
                known = ", ".join(self.named) or "none"
                raise BadRoute(f"No upstream has this name; add it to Pleat's settings (known: {known}).")
            return self.named[route.upstream_name], True
        if served := self.serving(model):
            return served, self._settings.upstreams[served.name].forward_credential
        vendor = route.vendor or client_vendor(headers)
        if vendor not in self.by_vendor:
            raise BadRoute(f"Pleat has no upstream for this route; set {vendor.url_setting} in its settings.")
        return self.by_vendor[vendor].regional(route.path), True

    def is_meant_for(self, upstream: Upstream, owner: KeyOwner) -> bool:
        """Whether a vendor's credential may go to an upstream: the vendor's own, or one that is set for it.

        A named upstream gets a credential only where the client's path or `forward_credential` says so.
        """
        server = urlsplit(upstream.base_url)
        if upstream.name in self.named or owner.runs(server.hostname or ""):
            return True
        set_for_it = filter(None, (getattr(self._settings, setting) for setting in owner.url_settings))
        return any(urlsplit(url)[:2] == server[:2] for url in set_for_it)

    def serving(self, model: str) -> Upstream | None:
        """The first named upstream whose `serves` patterns match the model."""
        for name, table in self._settings.upstreams.items():
            if model and any(matches(model, pattern) for pattern in table.serves):
                return self.named[name]
        return None
