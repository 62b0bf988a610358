"""The list of wire formats, and look-ups that pick a format or a vendor from it."""

from collections.abc import Mapping

from proxy.wire.base import PathInfo, Wire
from proxy.wire.formats import chat, claude_clouds, gemini, messages, responses, unclaimed
from proxy.wire.vendor import Vendor

FORMATS: list[Wire] = [
    chat.CHAT,
    responses.RESPONSES,
    messages.MESSAGES,
    claude_clouds.BEDROCK,
    claude_clouds.VERTEX,
    gemini.GEMINI,
]

WIRES = {wire.name: next(first for first in FORMATS if first.name == wire.name) for wire in FORMATS}
"""The formats by their stored names. One that several vendors serve is here as its maker serves it."""
VENDORS = {wire.vendor.name: wire.vendor for wire in FORMATS}

# Nearly every server speaks Chat Completions, so it serves wherever nothing points to another format.
DEFAULT_VENDOR = chat.CHAT.vendor
SUMMARIZER_WIRE: Wire = chat.CHAT
"""The format in which a summarizer on another upstream is called."""
UNKNOWN_ROUTE_WIRE: Wire = unclaimed.UNCLAIMED
"""The format in which usage and errors are read on a route that no format claims."""


def error_wire(path: str = "", headers: Mapping[str, str] | None = None) -> Wire:
    """The format in which to answer a client with an error, even before its path is known to be valid."""
    for wire in FORMATS:
        if wire.vendor is not DEFAULT_VENDOR and wire.resembles_call_path(path):
            return wire
    return main_wire(client_vendor(headers or {}))


def main_wire(vendor: Vendor) -> Wire:
    """The vendor's first format in the list."""
    return next(wire for wire in FORMATS if wire.vendor is vendor)


def client_vendor(headers: Mapping[str, str]) -> Vendor:
    """The vendor whose SDK sent these headers, or the default one."""
    for vendor in VENDORS.values():
        if vendor.client_header and vendor.client_header in headers:
            return vendor
    return DEFAULT_VENDOR


def model_vendor(model: str) -> Vendor:
    """The vendor that makes this model, or the default one."""
    name = model.lower()
    return next((v for v in VENDORS.values() if name.startswith(v.model_prefixes)), DEFAULT_VENDOR)


def server_vendor(base_url: str, key_header: str | None) -> Vendor:
    """The vendor whose API a server speaks, judged by its URL and its configured key header."""
    for vendor in VENDORS.values():
        by_header = key_header == vendor.key_header != DEFAULT_VENDOR.key_header
        if by_header or any(hint in base_url for hint in vendor.url_hints):
            return vendor
    return DEFAULT_VENDOR


def match_wire(path: str) -> tuple[Wire | None, PathInfo]:
    """The format that claims this path, if any, and what the path says."""
    for wire in FORMATS:
        if info := wire.match_path(path):
            return wire, info
    return None, PathInfo(model=next(filter(None, (wire.model_in_path(path) for wire in FORMATS)), ""))


def path_vendor(path: str) -> Vendor | None:
    """The vendor that alone has paths like this one."""
    return next((v for v in VENDORS.values() if v.own_paths and v.own_paths.match(path)), None)


def is_api_path(path: str) -> bool:
    """Whether the path belongs below a base URL, though it came without `/v1`."""
    root = path.removeprefix("/").partition("/")[0]
    return any(root in vendor.api_roots for vendor in VENDORS.values())
