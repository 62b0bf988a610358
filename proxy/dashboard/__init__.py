"""The web page at /pleat/, and the JSON API that it sits on."""

from proxy.dashboard.routes import add_routes

__all__ = ["add_routes"]
