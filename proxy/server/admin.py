"""Who may use Pleat's own routes: the dashboard, the API and the metrics."""

import contextlib
import hmac
import os
import secrets
from pathlib import Path
from urllib.parse import quote, urlsplit

from aiohttp import web

from proxy import dashboard
from proxy.errors import UserError
from proxy.hashing import encoded
from proxy.server.access import RELAYED_HEADERS
from proxy.server.refusal import ProxyError
from proxy.settings import Settings
from proxy.textfile import read_text, write_privately
from proxy.upstream.routing import is_loopback
from proxy.wire import headers as names

_NEEDS_TOKEN = (
    "This needs Pleat's token. `pleat dashboard` signs a browser in. A program sends the admin_token, "
    "or else what the data folder's admin-token file holds, as 'Authorization: Bearer TOKEN'."
)

_FILE = "admin-token"
_LEAST_CHARS = 8


class AdminGuard:
    """Guards Pleat's own routes."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        with contextlib.suppress(UserError):  # calls go through without it, and the greeting says why
            token_of(settings)

    def check(self, http: web.Request) -> None:
        """Refuse a request for /metrics or /pleat/ unless it is declared open or has the token."""
        if not self._settings.admin_token:
            self._check_local(http)
        if not (self._is_open(http) or self.has_token(http)):
            raise ProxyError(401, "admin_token", _NEEDS_TOKEN)

    def has_token(self, http: web.Request) -> bool:
        offered = names.key_in(http.headers.get("authorization", ""))
        try:
            # The file is read each time, so that deleting it signs everyone out of every worker.
            return bool(offered) and hmac.compare_digest(encoded(offered), encoded(token_of(self._settings)))
        except UserError:
            return False

    def _is_open(self, http: web.Request) -> bool:
        if http.path in ("/pleat", "/pleat/") or http.path.startswith("/pleat/static/"):
            return True  # the page holds no data
        return not self._settings.admin_token and (http.path == "/metrics" or dashboard.is_open(http))

    def _check_local(self, http: web.Request) -> None:
        if not is_loopback(self._settings.host) or any(name in http.headers for name in RELAYED_HEADERS):
            raise ProxyError(
                403, "admin_token", "Beyond loopback this route is off until admin_token is set."
            )
        # A web page can reach loopback, directly or through a name of its own that resolves there.
        host = http.headers.get("host", "localhost")
        origin = http.headers.get("origin", f"http://{host}")
        if not is_loopback(_host_name(host)) or origin != f"http://{host}":
            advice = "Open the dashboard at 127.0.0.1 or localhost, or set admin_token."
            raise ProxyError(403, "foreign_origin", advice)


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def token_of(settings: Settings) -> str:
    """The `admin_token`, or else the data folder's token, which is made if need be. Raises UserError."""
    if settings.admin_token:
        return settings.admin_token
    path = settings.data_dir / _FILE
    try:
        if not path.exists():
            _create(path)
    except OSError as fault:
        raise UserError(f"Cannot make {path}: {fault.strerror}; set admin_token.") from None
    token = read_text(path).strip()
    if len(token) < _LEAST_CHARS:
        raise UserError(f"{path} holds no token; delete it, and Pleat makes a new one.")
    return token


def sign_in_address(origin: str, token: str) -> str:
    """The dashboard's address. The token is in the fragment, which a browser sends to no server."""
    return f"{origin}/pleat/#token={quote(token, safe='', errors='surrogatepass')}"


def _create(path: Path) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    write_privately(draft, f"{secrets.token_hex(16)}\n".encode())
    try:
        # Unlike a rename, a link never replaces the token of a process that came first.
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()
