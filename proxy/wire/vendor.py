"""The conventions that one company's wire formats share: address, credential and SDK variables."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Vendor:
    """The maker of an API. Its formats go to one upstream unless the settings route them elsewhere."""

    name: str
    """Stored: the ledger knows the vendor's upstream by this name, in brackets."""
    key_header: str
    key_variable: str
    """The environment variable from which the vendor's SDK takes its key."""
    url_variable: str
    """The one from which it takes its base URL."""
    default_url: str = ""
    """The public base URL. Empty where there is no single one, so that the default upstream serves."""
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
    model_prefixes: tuple[str, ...] = ()
    """How the names of its models start, in lower case."""
    url_hints: tuple[str, ...] = ()
    """Parts of a base URL which show that a server speaks this vendor's API."""
    api_roots: tuple[str, ...] = ()
    """First path segments that belong below the base URL, even when a client leaves out `/v1`."""
    generating_paths: tuple[str, ...] = ()
    """Endings of paths on which a model does billed work."""

    def key_header_at(self, base_url: str) -> str:
        """The header in which this server expects a key."""
        return next((h for host, h in self.host_key_headers.items() if host in base_url), self.key_header)
