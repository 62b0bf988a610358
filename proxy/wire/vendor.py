"""The conventions that one company's wire formats share: address, credential and SDK variables."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

_REGIONAL = re.compile(
    r"https://(\w+)\.api\.openai\.com/|[^?]*/locations/(?!global/)([\w-]{1,40})/publishers/anthropic/"
)
_VERTEX_LOCATION = re.compile(r"/locations/(?:(us|eu)|([a-z]+-[a-z]+\d{1,2}))/")


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Vendor:
    """The maker of an API. Its formats go to one upstream unless the settings route them elsewhere."""

    name: str
    """Stored: the ledger knows the vendor's upstream by this name, in brackets."""
    key_header: str
    key_variable: str = ""
    """The environment variable from which the vendor's SDK takes its key, if it takes one."""
    url_variable: str
    """The one from which it takes its base URL."""
    default_url: str = ""
    """The public base URL. Empty where there is no single one, so that the default upstream serves."""
    regional_url: Callable[[str], str] | None = None
    """The public base URL for a path that `default_url` does not serve. It returns "" for the others."""
    version: str = "/v1"
    """What the paths of Pleat's own calls start with. With any but `/v1`, the base URL is an origin."""
    models_path: str = "/models"
    """The list of models, below the version. Empty if there is none."""
    probe_model: str | None = ""
    """The model of the empty call by which a key is checked. None if the list of models checks it."""
    resells: "Vendor | None" = None
    """The maker of its models. An upstream that is set for the maker serves where this vendor has none."""
    url_setting: str = ""
    """The name of Pleat's setting that replaces that URL, if there is one."""
    key_setting: str = ""
    """The name of Pleat's setting that gives that upstream's key variable, if there is one."""
    host_key_headers: Mapping[str, str] = field(default_factory=dict)
    """Key headers of hosts that use another, by a part of their URL."""
    required_headers: Mapping[str, str] = field(default_factory=dict)
    """Headers that every call must carry."""
    client_header: str = ""
    """A header that only this vendor's clients send."""
    own_paths: re.Pattern[str] | None = None
    """Matches the start of paths that are this vendor's, though no format claims them."""
    model_prefixes: tuple[str, ...] = ()
    """How the names of its models start, in lower case."""
    url_hints: tuple[str, ...] = ()
    """Parts of a base URL which show that a server speaks this vendor's API."""
    api_roots: tuple[str, ...] = ()
    """First path segments that belong below the base URL, even when a client leaves out `/v1`."""

    def key_header_at(self, base_url: str) -> str:
        """The header in which this server expects a key."""
        return next((h for host, h in self.host_key_headers.items() if host in base_url), self.key_header)


def region_of(url: str) -> str:
    """The region that a call's URL holds it to, at OpenAI or for Claude on Vertex. Empty for none."""
    found = _REGIONAL.match(url)
    return found[1] or found[2] if found else ""


def vertex_origin(path: str) -> str:
    """The host of Google's that serves the location in a Vertex path."""
    found = _VERTEX_LOCATION.search(path)
    if found and found[1]:
        return f"https://aiplatform.{found[1]}.rep.googleapis.com"
    return f"https://{found[2]}-aiplatform.googleapis.com" if found else "https://aiplatform.googleapis.com"
