"""How much input a model takes: from the settings, an overflow error, the server or the catalogue."""

import asyncio
import time
from dataclasses import dataclass

from proxy import jsonio
from proxy.bounded import BoundedCache
from proxy.settings import ModelSettings, Settings
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.routing import OPENAI_URL
from proxy.upstream.target import Target
from proxy.wire import listings
from proxy.wire.errors import Overflow

_PROBE_SECONDS = 3
_LISTING_BYTES = 2**24
_KNOWN_SECONDS = 3600  # a local server may come back with another window
_UNKNOWN_SECONDS = 600
_USUAL_REPLY_TOKENS = 8192
# OpenAI's largest windows set this much aside for the reply, whatever the request asks for.
_OPENAI_LARGE_WINDOW, _OPENAI_REPLY_TOKENS = 400_000, 128_000
_FIRST_GUESS_SHARE, _LATER_GUESS_SHARE = 0.9, 0.5
_PROMPT_PROBES = 5


@dataclass(frozen=True, slots=True)
class Window:
    """A model's limit on tokens, with where it came from and how the reply counts against it."""

    tokens: int
    source: str
    counts_reply: bool = False
    """The prompt and the request's reply limit together must fit."""
    shares_reply: bool = False
    """The reply gets whatever the prompt leaves."""
    unverified: bool = False
    """From the catalogue, which may be stale, or blind to what this account is allowed."""
    guessed: bool = False

    @classmethod
    def after(cls, overflow: Overflow, sent_tokens: int, *, again: bool = False) -> "Window":
        """What an overflow says of the window. `again`: a smaller form of the same call was refused too."""
        if overflow.limit_tokens:
            return cls(
                overflow.limit_tokens, "an overflow error", overflow.counts_reply, overflow.shares_reply
            )
        share = _LATER_GUESS_SHARE if again else _FIRST_GUESS_SHARE
        return cls(max(1, int(sent_tokens * share)), "an overflow error that named no limit", guessed=True)

    def usable(self, reply_limit: int) -> int:
        if not (self.counts_reply or self.shares_reply):
            return self.tokens
        if self.counts_reply and 0 < reply_limit < self.tokens:
            return self.tokens - reply_limit
        return self.tokens - min(reply_limit or _USUAL_REPLY_TOKENS, self.tokens // 4)


@dataclass(slots=True)
class _Finding:
    window: Window | None = None
    expires_at: float = float("inf")
    probe: asyncio.Task[None] | None = None
    probes: int = 0

    @property
    def current(self) -> Window | None:
        return self.window if time.monotonic() < self.expires_at else None


class Windows:
    """Finds a model's window, and remembers what servers and overflow errors have said of it."""

    def __init__(self, settings: Settings, client: UpstreamClient, catalogue: Catalogue) -> None:
        self._settings, self._client, self._catalogue = settings, client, catalogue
        self._learned: BoundedCache[tuple[str, str, str], _Finding] = BoundedCache(2**21)
        self._listed: BoundedCache[tuple[str, str], _Finding] = BoundedCache(2**20)
        self._probes: set[asyncio.Task[None]] = set()

    def find(
        self, target: Target, model: str, model_settings: ModelSettings, caller: str, reply_limit: int
    ) -> Window | None:
        """The window as far as it is known now."""
        name = target.upstream.name
        findings = (self._learned.get((name, model, "")), self._learned.get((name, model, caller)))
        known = [window for finding in findings if finding and (window := finding.current)]
        if model_settings.context_window:
            known.append(Window(model_settings.context_window, "the settings"))
        if known:
            return min(known, key=lambda window: window.usable(reply_limit))
        listed = self._listed.get((name, model))
        return (listed and listed.window) or self._from_catalogue(
            model_settings.price_as or model, target.upstream.base_url
        )

    def learn(self, target: Target, model: str, caller: str, window: Window) -> None:
        """Remember a window: a stated limit for everyone, and a guess for the caller who met it."""
        key = (target.upstream.name, model, caller if window.guessed else "")
        self._learned.put(key, _Finding(window, time.monotonic() + _KNOWN_SECONDS))

    def discover(
        self, target: Target, model: str, model_settings: ModelSettings
    ) -> asyncio.Task[None] | None:
        """Ask the server in the background when that is due. Returns the task while no answer is known."""
        if (
            model_settings.context_window
            or not self._settings.discover_window
            or target.upstream.base_url == OPENAI_URL
        ):
            return None
        key = (target.upstream.name, model)
        finding = self._listed.get(key)
        if finding is None:
            self._listed.put(key, finding := _Finding(expires_at=0))
        if finding.probe is None and finding.expires_at <= time.monotonic():
            finding.probe = asyncio.create_task(self._probe(target, model, finding))
            self._probes.add(finding.probe)
            finding.probe.add_done_callback(self._probes.discard)
        return None if finding.window else finding.probe

    async def close(self) -> None:
        for probe in self._probes:
            probe.cancel()
        await asyncio.gather(*self._probes, return_exceptions=True)

    async def _probe(self, target: Target, model: str, finding: _Finding) -> None:
        upstream, headers = target.upstream, target.for_internal_call("discovery").headers
        urls = [upstream.url(listings.MODELS_PATH)]
        urls += [url for p in listings.ROOT_PATHS if (url := upstream.url(p, below_base=False)) not in urls]
        try:
            pages = await asyncio.gather(*(self._page(Target(upstream, url, headers)) for url in urls))
            listed = next(filter(None, (listings.listed_window(page, model) for page in pages)), None)
            if listed:
                finding.window = Window(listed.tokens, "the server", listed.counts_reply, listed.shares_reply)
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

    def _from_catalogue(self, model: str, base_url: str) -> Window | None:
        found = self._catalogue.find(model, base_url)
        if not found or not (tokens := found[1].context_window):
            return None
        name, source = found[1].id.rpartition("/")[2], self._catalogue.source
        if tokens >= _OPENAI_LARGE_WINDOW and name.startswith("gpt-"):
            return Window(tokens - _OPENAI_REPLY_TOKENS, source, unverified=True)
        claude = "claude" in name  # it stops at the window, where others refuse to start
        return Window(tokens, source, counts_reply=not claude, shares_reply=claude, unverified=True)
