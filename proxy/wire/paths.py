"""Classify a URL path by asking every wire format and vendor."""

from proxy.wire.base import PathInfo, Wire
from proxy.wire.registry import FORMATS, VENDORS
from proxy.wire.vendor import Vendor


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
