"""Decide where a request goes. Only the settings name hosts; a request can at most pick among them."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from urllib.parse import unquote

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.settings.model import matches
from proxy.wire import MESSAGES, Wire, paths

OPENAI_URL = "https://api.openai.com/v1"
ANTHROPIC_URL = "https://api.anthropic.com/v1"
# In brackets, so that a user can still name an upstream "anthropic".
DEFAULT, ANTHROPIC, SUMMARIZER = "(default)", "(anthropic)", "(summarizer)"

_PREFIX = re.compile(r"/([tu])/([^/]+)(?=/|$)")
_VERSION = re.compile(r"(?:/v1)+(?=/|$)")


class BadRoute(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Route:
    """A request's path, without Pleat's own prefixes."""

    path: str
    below_base: bool
    """The path continues the upstream's base URL. Otherwise it starts beside that URL's `/v1`."""
    tag: str = ""
    upstream_name: str = ""
    wire: Wire | None = None
    counts_tokens: bool = False
    generates: bool = False
    """Another route on which a model does work that is billed."""
    deployment: str = ""
    """Azure names the model in the path."""

    def unread(self) -> "Route":
        """For a request that is relayed without being read."""
        return replace(self, wire=None) if self.wire else self


@lru_cache(maxsize=512)
def parse_route(raw_path: str) -> Route:
    prefixes: dict[str, str] = {}
    path = re.sub("^/+", "/", raw_path)
    while (prefix := _PREFIX.match(path)) and prefix[1] not in prefixes:
        prefixes[prefix[1]], path = unquote(prefix[2]), path[prefix.end() :]
    if (path and path[0] != "/") or ".." in re.split(r"[/\\]", unquote(path)):
        raise BadRoute("The path must start with / and hold no '..'.")
    if version := _VERSION.match(path):
        path = re.sub("^/+", "/", path[version.end() :])
    bare = path.rstrip("/")
    counted = paths.counting_wire(bare)
    return Route(
        path,
        below_base=bool(version) or paths.is_api_path(path),
        tag=prefixes.get("t", ""),
        upstream_name=prefixes.get("u", ""),
        wire=counted or paths.calling_wire(bare),
        counts_tokens=counted is not None,
        generates=paths.generates(bare),
        deployment=paths.deployment_in(path),
    )


@dataclass(frozen=True, slots=True)
class Upstream:
    name: str
    base_url: str
    query: str = ""
    key: str | None = None
    key_header: str | None = None

    def __repr__(self) -> str:
        return f"Upstream({self.name})"

    @classmethod
    def at(cls, name: str, url: str, key: str | None = None, key_header: str | None = None) -> "Upstream":
        base, _, query = url.partition("?")
        return cls(name, base, query, key, key_header)

    def url(self, path: str, query: str = "", *, below_base: bool = True) -> str:
        base = self.base_url if below_base else self.base_url.removesuffix("/v1")
        if path.startswith("/openai/"):
            base = base.removesuffix("/openai")
        query = "&".join(filter(None, (self.query, query)))
        return f"{base}{path}?{query}" if query else base + path


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def base_urls(settings: Settings) -> dict[str, str]:
    """Each upstream's URL, by the name that the ledger knows it by."""
    urls = {DEFAULT: settings.upstream or OPENAI_URL}
    if settings.anthropic_upstream or not settings.upstream:
        origin, mark, query = (settings.anthropic_upstream or ANTHROPIC_URL).partition("?")
        urls[ANTHROPIC] = f"{origin.removesuffix('/v1')}/v1{mark}{query}"
    if settings.summarizer_upstream:
        urls[SUMMARIZER] = settings.summarizer_upstream
    return urls | {name: table.url for name, table in settings.upstreams.items()}


class Router:
    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        def key(variable: str | None) -> str | None:
            if variable and not environ.get(variable, "").strip():
                raise UserError(f"The settings name the variable {variable}, but it is not set; export it.")
            return environ[variable].strip() if variable else None

        self._settings = settings
        urls = base_urls(settings)

        def built_in(name: str, key_env: str | None) -> Upstream | None:
            return Upstream.at(name, urls[name], key(key_env)) if name in urls else None

        self.default = Upstream.at(DEFAULT, urls[DEFAULT], key(settings.upstream_key_env))
        self.anthropic = built_in(ANTHROPIC, settings.anthropic_key_env) or self.default
        self.summarizer = built_in(SUMMARIZER, settings.summarizer_key_env)
        self.named = {
            name: Upstream.at(name, table.url, key(table.key_env), table.key_header)
            for name, table in settings.upstreams.items()
        }

    @property
    def upstreams(self) -> list[Upstream]:
        """Those that clients' calls can reach."""
        return list(dict.fromkeys([self.default, self.anthropic, *self.named.values()]))

    def choose(self, route: Route, model: str, *, anthropic_client: bool = False) -> tuple[Upstream, bool]:
        """The upstream, and whether the user meant the client's credential for it."""
        if route.upstream_name:
            if route.upstream_name not in self.named:
                known = ", ".join(self.named) or "none"
                raise BadRoute(f"No upstream has this name; add it to Pleat's settings (known: {known}).")
            return self.named[route.upstream_name], True
        if served := self.serving(model):
            return served, self._settings.upstreams[served.name].forward_credential
        anthropic = route.wire is MESSAGES or (route.wire is None and anthropic_client)
        return (self.anthropic if anthropic else self.default), True

    def serving(self, model: str) -> Upstream | None:
        for name, table in self._settings.upstreams.items():
            if model and any(matches(model, pattern) for pattern in table.serves):
                return self.named[name]
        return None
