"""Wire formats: how requests, replies and streams are written. Only this package knows their field names.

Other packages get a `Wire` from a route, a request or a lookup below, and never ask which one it is.
"""

from proxy.wire.base import Wire
from proxy.wire.registry import SUMMARIZER_WIRE, UNKNOWN_ROUTE_WIRE, WIRES, error_wire

__all__ = ["SUMMARIZER_WIRE", "UNKNOWN_ROUTE_WIRE", "WIRES", "Wire", "error_wire"]
