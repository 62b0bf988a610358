"""Who may use Pleat's own routes: the dashboard, the API and the metrics."""

import hmac
from urllib.parse import urlsplit

from aiohttp import web

from proxy.history.entry import encoded
from proxy.server.access import RELAYED_HEADERS
from proxy.server.refusal import Refusal
from proxy.settings import Settings
from proxy.upstream.routing import is_loopback
from proxy.wire import headers as names


class AdminGuard:
    """Guards Pleat's own routes."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._admin_token = encoded(settings.admin_token) if settings.admin_token else None

    def check(self, http: web.Request) -> None:
        """Guard /metrics and /pleat/, but for the page, which holds no data and asks for the token."""
        if self._admin_token is None:
            self._check_local(http)
        elif http.path not in ("/pleat", "/pleat/") and not http.path.startswith("/pleat/static/"):
            offered = encoded(names.key_in(http.headers.get("authorization", "")))
            if not hmac.compare_digest(offered, self._admin_token):
                raise Refusal(401, "admin_token", "Send the admin_token as 'Authorization: Bearer TOKEN'.")

    def _check_local(self, http: web.Request) -> None:
        if not is_loopback(self._settings.host) or any(name in http.headers for name in RELAYED_HEADERS):
            raise Refusal(403, "admin_token", "Beyond loopback this route is off until admin_token is set.")
        # A web page can reach loopback, directly or through a name of its own that resolves there.
        host = http.headers.get("host", "localhost")
        origin = http.headers.get("origin", f"http://{host}")
        if not is_loopback(_host_name(host)) or origin != f"http://{host}":
            advice = "Open the dashboard at 127.0.0.1 or localhost, or set admin_token."
            raise Refusal(403, "foreign_origin", advice)


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
