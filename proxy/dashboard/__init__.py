"""The web page at /pleat/, and the JSON API that it sits on."""

from proxy.dashboard.public import is_open
from proxy.dashboard.routes import WITHHELD_HEADER, add_routes

__all__ = ["WITHHELD_HEADER", "add_routes", "is_open"]
