"""How much input a model takes: from the settings, an overflow error, the server or the catalogue."""

import asyncio
import time
from dataclasses import dataclass

from proxy import jsonio
from proxy.bounded import BoundedCache
from proxy.settings import ModelSettings, Settings
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.limits import Experiences, Limit
from proxy.upstream.routing import OPENAI_URL
from proxy.upstream.target import Target
from proxy.wire import listings
from proxy.wire.headers import beta_window_tokens
from proxy.wire.logins import subscription_of
from proxy.wire.overflows import LimitKind

_PROBE_SECONDS = 3
_LISTING_BYTES = 2**24
_UNKNOWN_SECONDS = 600
# OpenAI's largest windows set this much aside for the reply, whatever the request asks for.
_OPENAI_LARGE_WINDOW, _OPENAI_REPLY_TOKENS = 400_000, 128_000
_PROMPT_PROBES = 5


@dataclass(slots=True)
class _Finding:
    window: Limit | None = None
    expires_at: float = 0
    probe: asyncio.Task[None] | None = None
    probes: int = 0
    one_slot: bool = False


def _listing_key(target: Target, model: str, caller: str) -> tuple[str, ...]:
    """A gateway can list other windows for each key, and a reload can give a name to another server."""
    return target.upstream.name, target.upstream.base_url, model, caller


class Windows:
    """Finds a model's window, and remembers what servers and refusals have told each caller."""

    def __init__(self, settings: Settings, client: UpstreamClient, catalogue: Catalogue) -> None:
        self._client, self._catalogue = client, catalogue
        self.discovers = settings.discover_window
        self.experiences = Experiences()
        self._listed: BoundedCache[tuple[str, ...], _Finding] = BoundedCache(2**22)
        self._probes: set[asyncio.Task[None]] = set()

    def find(
        self, target: Target, model: str, model_settings: ModelSettings, caller: str, reply_limit: int
    ) -> Limit | None:
        """The lowest limit on a request's tokens that is known now: the window, or a rate cap."""
        experience = self.experiences.of(target, model, caller)
        known = [experience.limit(LimitKind.WINDOW)]
        if model_settings.context_window:
            known.append(Limit(model_settings.context_window, "the settings"))
        if not any(known):
            known = [self._published(target, model, model_settings.price_as, caller)]
        known.append(experience.limit(LimitKind.RATE))
        return min(filter(None, known), key=lambda limit: limit.usable(reply_limit), default=None)

    def discover(
        self, target: Target, model: str, model_settings: ModelSettings, caller: str
    ) -> asyncio.Task[None] | None:
        """Ask the server in the background when that is due. Returns the task while no answer is known."""
        finding = None if model_settings.context_window else self._asked(target, model, caller)
        return finding.probe if finding and not finding.window else None

    async def lists_one_slot(self, target: Target, model: str, caller: str) -> bool:
        """Whether the server says that it answers one call at a time."""
        finding = self._asked(target, model, caller)
        if finding and finding.probe and not finding.probes:
            await asyncio.shield(finding.probe)
        return bool(finding and finding.one_slot)

    def _asked(self, target: Target, model: str, caller: str) -> _Finding | None:
        """What a server has listed, with a probe under way if one is due. None if it is not to be asked."""
        if (
            not self.discovers
            or target.upstream.base_url == OPENAI_URL
            or not target.upstream.vendor.models_path
            or subscription_of(target.headers)  # a login is not for listing models
        ):
            return None
        key = _listing_key(target, model, caller)
        finding = self._listed.get(key)
        if finding is None:
            self._listed.put(key, finding := _Finding())
        if finding.probe is None and finding.expires_at <= time.monotonic():
            finding.probe = asyncio.create_task(self._probe(target, model, finding))
            self._probes.add(finding.probe)
            finding.probe.add_done_callback(self._probes.discard)
        return finding

    async def close(self) -> None:
        for probe in self._probes:
            probe.cancel()
        await asyncio.gather(*self._probes, return_exceptions=True)

    async def _probe(self, target: Target, model: str, finding: _Finding) -> None:
        upstream, headers = target.upstream, target.for_internal_call("discovery").headers
        urls = [upstream.own_url(upstream.vendor, upstream.vendor.models_path)]
        urls += [url for p in listings.ROOT_PATHS if (url := upstream.url(p, below_base=False)) not in urls]
        try:
            pages = await asyncio.gather(*(self._page(Target(upstream, url, headers)) for url in urls))
            listed = next(filter(None, (listings.listed_window(page, model) for page in pages)), None)
            if listed:
                finding.window = Limit(listed.tokens, "the server", listed.counts_reply, listed.shares_reply)
            finding.one_slot = any(map(listings.has_one_slot, pages))
            # Ollama lists a model only once a call has loaded it, so the next call asks again.
            finding.probes += 1
            soon = (
                not listed and finding.probes < _PROMPT_PROBES and any(map(listings.loads_on_demand, pages))
            )
            finding.expires_at = time.monotonic() + (0 if soon else _UNKNOWN_SECONDS)
        finally:
            finding.probe = None

    async def _page(self, target: Target) -> object:
        try:
            async with (
                asyncio.timeout(_PROBE_SECONDS),
                await self._client.send(target, None, method="GET") as reply,
            ):
                body = bytearray()
                while (
                    reply.status == 200
                    and len(body) < _LISTING_BYTES
                    and (chunk := await reply.content.readany())
                ):
                    body += chunk
                return jsonio.loads(bytes(body))
        except (*TransportError, ValueError):
            return None

    def _published(self, target: Target, model: str, price_as: str | None, caller: str) -> Limit | None:
        """The window by the server's list or the catalogue, unless a beta header asks for a wider one."""
        listed = self._listed.get(_listing_key(target, model, caller))
        window = (listed and listed.window) or self._from_catalogue(model, target.upstream.base_url, price_as)
        asked = beta_window_tokens(target.headers) if "claude" in (price_as or model).lower() else 0
        if asked > (window.amount if window else 0):
            return Limit(asked, "the beta header", shares_reply=True, unverified=True)
        return window

    def _from_catalogue(self, model: str, base_url: str, price_as: str | None) -> Limit | None:
        """The listed window, or that of the nearest model in the family. Neither is grounds to clip."""
        own = self._catalogue.find(model, base_url, price_as)
        found = own or self._catalogue.stand_in(price_as or model, base_url)
        if not found or not (tokens := found.model.context_window):
            return None
        name = found.model.id.rpartition("/")[2]
        source = self._catalogue.source if own else f"{name}, as a stand-in"
        if tokens >= _OPENAI_LARGE_WINDOW and name.startswith("gpt-"):
            return Limit(tokens - _OPENAI_REPLY_TOKENS, source, unverified=True)
        claude = "claude" in name  # it stops at the window, where others refuse to start
        return Limit(tokens, source, counts_reply=not claude, shares_reply=claude, unverified=True)
