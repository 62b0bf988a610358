"""Who is calling, and who may see the books."""

import hashlib
import hmac
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from proxy.errors import UserError
from proxy.history.entry import encoded
from proxy.server.refusal import Refusal
from proxy.settings import Settings
from proxy.spend.labels import label
from proxy.upstream.routing import Router, is_loopback
from proxy.wire import headers as names
from proxy.wire.logins import is_login

KEY_HEADER = "x-pleat-key"
_NAME_CHARS = 12
_RELAYED = ("forwarded", "x-forwarded-for", "x-real-ip")  # a reverse proxy on this machine brought it


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request."""

    name: str
    seed: bytes
    """Keeps this caller's histories apart from everyone else's."""
    withheld: tuple[str, ...] = ()
    """The headers that held a key of Pleat's own."""
    client_key: str = ""

    def __repr__(self) -> str:
        return f"Caller({self.name})"


ANONYMOUS = Caller("", b"")


def check_keys_are_guarded(settings: Settings, router: Router) -> None:
    """Raise UserError if whoever reaches the port could spend with a key that Pleat holds."""
    upstreams = router.upstreams
    if router.summarizer and not is_loopback(settings.host):
        upstreams.append(router.summarizer)
    if any(upstream.key for upstream in upstreams) and not settings.client_keys:
        raise UserError(
            "Pleat holds a provider's key, so its clients need keys of their own; "
            'add NAME = "a long secret" under [client_keys], and give the agent that as its API key.'
        )


class Access:
    """Identifies callers, and guards Pleat's own routes."""

    def __init__(self, settings: Settings, secret: bytes) -> None:
        self._settings, self._secret = settings, secret
        self._client_keys = {name: self._hash("key", key) for name, key in settings.client_keys.items()}
        self._admin_token = self._hash("admin", settings.admin_token) if settings.admin_token else None
        self._scope = b"shadow" if settings.shadow else b""  # its checkpoints were never sent to a provider

    def identify(self, http: web.Request) -> Caller:
        headers, settings = http.headers, self._settings
        if self._client_keys:
            return self._holder_of_key(http)
        if (
            name := (settings.caller_header and headers.get(settings.caller_header))
            or settings.caller_identity
            or (is_login(headers) and settings.login_identity)
        ):
            return Caller(label(name), self._hash("name", name) + self._scope)
        sent = [names.key_in(headers[name]) for name in names.CREDENTIALS if name in headers]
        if http.query_string:
            sent += [http.query[name] for name in names.CREDENTIAL_PARAMETERS if name in http.query]
        seed = self._hash("credential", "\n".join(dict.fromkeys(sent)))
        return Caller(seed.hex()[:_NAME_CHARS], seed + self._scope)

    def _holder_of_key(self, http: web.Request) -> Caller:
        holder, key, withheld = None, "", []
        for header in (KEY_HEADER, *names.CREDENTIALS):
            for value in map(names.key_in, http.headers.getall(header, ())):
                offered = self._hash("key", value)
                # No early exit, so that the time says nothing about which key was near.
                for name in [
                    name for name, known in self._client_keys.items() if hmac.compare_digest(offered, known)
                ]:
                    holder, key = name, value
                    withheld.append(header)
        if holder is None:
            raise Refusal(
                401,
                "invalid_api_key",
                f"Pleat needs one of its client_keys, as the API key or in {KEY_HEADER}.",
            )
        return Caller(label(holder), self._hash("holder", holder) + self._scope, tuple(withheld), key)

    def check_admin(self, http: web.Request) -> None:
        """Guard /metrics and /pleat/, but for the page, which holds no data and asks for the token."""
        if self._admin_token is None:
            self._check_local(http)
        elif http.path not in ("/pleat", "/pleat/") and not http.path.startswith("/pleat/static/"):
            offered = self._hash("admin", names.key_in(http.headers.get("authorization", "")))
            if not hmac.compare_digest(offered, self._admin_token):
                raise Refusal(401, "admin_token", "Send the admin_token as 'Authorization: Bearer TOKEN'.")

    def _check_local(self, http: web.Request) -> None:
        if not is_loopback(self._settings.host) or any(name in http.headers for name in _RELAYED):
            raise Refusal(403, "admin_token", "Beyond loopback this route is off until admin_token is set.")
        # A web page can reach loopback, directly or through a name of its own that resolves there.
        host = http.headers.get("host", "localhost")
        origin = http.headers.get("origin", f"http://{host}")
        if not is_loopback(_host_name(host)) or origin != f"http://{host}":
            advice = "Open the dashboard at 127.0.0.1 or localhost, or set admin_token."
            raise Refusal(403, "foreign_origin", advice)

    def _hash(self, kind: str, text: str) -> bytes:
        return hashlib.blake2b(encoded(text), key=self._secret, person=kind.encode(), digest_size=16).digest()


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
