"""Who is calling."""

import hashlib
import hmac
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from proxy.errors import UserError
from proxy.hashing import encoded
from proxy.server.refusal import ProxyError
from proxy.settings import Settings
from proxy.text import label
from proxy.upstream.routing import Router, is_loopback
from proxy.wire import headers as names
from proxy.wire.logins import is_login

KEY_HEADER = "x-pleat-key"
_NAME_CHARS = 12
RELAYED_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
"""Headers which show that a reverse proxy on this machine brought the request."""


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
    """Identifies callers."""

    def __init__(self, settings: Settings, secret: bytes) -> None:
        self._settings, self._secret = settings, secret
        self._client_keys = {name: self._hash("key", key) for name, key in settings.client_keys.items()}
        self._scope = b"shadow" if settings.shadow else b""  # its checkpoints were never sent to a provider

    def identify(self, http: web.Request) -> Caller:
        headers, settings = http.headers, self._settings
        if self._client_keys:
            return self._holder_of_key(http)
        if (
            name := (settings.caller_header and headers.get(settings.caller_header))
            or settings.caller_identity
            or (is_login(headers) and self._login_name(http))
        ):
            return Caller(label(name), self._hash("name", name) + self._scope)
        sent = [names.key_in(headers[name]) for name in names.CREDENTIALS if name in headers]
        if http.query_string:
            sent += [http.query[name] for name in names.CREDENTIAL_PARAMETERS if name in http.query]
        seed = self._hash("credential", "\n".join(dict.fromkeys(sent)))
        return Caller(seed.hex()[:_NAME_CHARS], seed + self._scope)

    def _login_name(self, http: web.Request) -> str | None:
        """The caller for a token that its client refreshes. On loopback it is whoever runs Pleat."""
        is_local = is_loopback(self._settings.host) and not any(n in http.headers for n in RELAYED_HEADERS)
        return self._settings.login_identity or (f"login-{Path.home().name}" if is_local else None)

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
            raise ProxyError(
                401,
                "invalid_api_key",
                f"Pleat needs one of its client_keys, as the API key or in {KEY_HEADER}.",
            )
        return Caller(label(holder), self._hash("holder", holder) + self._scope, tuple(withheld), key)

    def _hash(self, kind: str, text: str) -> bytes:
        return hashlib.blake2b(encoded(text), key=self._secret, person=kind.encode(), digest_size=16).digest()
