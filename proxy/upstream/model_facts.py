"""All that this process knows of a model: its limits, its way of counting, its cache and its quirks.

Facts are kept for each upstream, model and caller, and never shared: limits differ by account, and an error
can be provoked. They are no cache, since they cannot be worked out again, so no request evicts them.
"""

import asyncio
import time
from dataclasses import dataclass, field

from proxy import jsonio
from proxy.bounded import Memory
from proxy.settings import ModelSettings, Settings
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.limits import Limit, PromptSize
from proxy.upstream.prompt_cache import Lifetimes
from proxy.upstream.routing import OPENAI_URL
from proxy.upstream.target import Target
from proxy.wire import listings
from proxy.wire.errors import LimitKind
from proxy.wire.headers import beta_window_tokens, limit_scope
from proxy.wire.logins import subscription_of

_MOST_MODELS = 20_000  # about 1 kB each
_KNOWN_SECONDS = 3600  # a local server may come back with another window, and an account's tier may rise
_PROBE_SECONDS = 3
_LISTING_BYTES = 2**24
_LISTED_SECONDS = 600
_PROMPT_PROBES = 5
# OpenAI's largest windows set this much aside for the reply, whatever the request asks for.
_OPENAI_LARGE_WINDOW, _OPENAI_REPLY_TOKENS = 400_000, 128_000


@dataclass(slots=True)
class ServerListing:
    """What a server says of a model when it is asked."""

    window: Limit | None = None
    one_slot: bool = False
    """It answers one call at a time."""
    probes: int = 0
    probe: asyncio.Task[None] | None = None
    """The asking that is under way."""
    expires_at: float = 0


@dataclass(slots=True, eq=False)
class ModelFacts:
    """What one model at one upstream has shown to one caller."""

    passed: PromptSize = field(default_factory=PromptSize)
    """The most of each unit that has gone through."""
    token_ratio: float = 0
    """Its tokens for each of Pleat's, in a prompt without media. 0 until one was long enough to tell."""
    refuses_usage_option: bool = False
    refuses_markers: bool = False
    summary_failures: int = 0
    """How many summaries of its calls have failed in a row."""
    summaries_rest_until: float = 0
    lifetimes: Lifetimes = field(default_factory=Lifetimes)
    listing: ServerListing = field(default_factory=ServerListing)
    _limits: dict[LimitKind, tuple[Limit, float]] = field(default_factory=dict)
    _suspected: dict[LimitKind, int] = field(default_factory=dict)
    """For each limit that a call has suggested, the size at which that call was refused."""

    def limit(self, kind: LimitKind) -> Limit | None:
        """The limit that its refusals have lately shown."""
        limit, expires_at = self._limits.get(kind, (None, 0))
        return limit if limit and time.monotonic() < expires_at else None

    def learn(self, limit: Limit) -> None:
        self._limits[limit.kind] = (limit, time.monotonic() + _KNOWN_SECONDS)

    def suspect(self, limit: Limit) -> None:
        """Note a guessed limit. It binds when a second call suggests it, unless the first was disproved."""
        if self.passed.of(limit.kind) < self._suspected.get(limit.kind, 0):
            self.learn(limit)
        self._suspected[limit.kind] = limit.refused

    def note_passed(self, size: PromptSize) -> None:
        self.passed = PromptSize(*map(max, self.passed, size))


class KnownModels:
    """Every `ModelFacts`, and the way to a window: the settings, a refusal, the server or the catalogue."""

    def __init__(self, settings: Settings, client: UpstreamClient, catalogue: Catalogue) -> None:
        self._client, self._catalogue = client, catalogue
        self.discovers = settings.discover_window
        self._facts = Memory(_MOST_MODELS)
        self._probes: set[asyncio.Task[None]] = set()

    def facts(self, target: Target, model: str, caller: str) -> ModelFacts:
        # A reload can give an upstream's name to another server, and a beta header can widen a limit.
        key = (target.upstream.name, target.upstream.base_url, model, caller, limit_scope(target.headers))
        if (facts := self._facts.get(key)) is None:
            self._facts.put(key, facts := ModelFacts(), 1)
        assert isinstance(facts, ModelFacts)
        return facts

    def window(
        self, facts: ModelFacts, target: Target, model: str, settings: ModelSettings, reply_limit: int
    ) -> Limit | None:
        """The lowest limit on a request's tokens that is known now: the window, or a rate cap."""
        known = [facts.limit(LimitKind.WINDOW)]
        if settings.context_window:
            known.append(Limit(settings.context_window, "the settings"))
        if not any(known):
            known = [self._published(facts, target, model, settings.price_as)]
        known.append(facts.limit(LimitKind.RATE))
        return min(filter(None, known), key=lambda limit: limit.usable(reply_limit), default=None)

    def ask_server(self, facts: ModelFacts, target: Target, model: str) -> ServerListing:
        """The server's listing, with a probe under way if one is due."""
        listing, upstream = facts.listing, target.upstream
        if listing.probe or time.monotonic() < listing.expires_at or not self.discovers:
            return listing
        # A login is not for listing models.
        if (
            upstream.base_url != OPENAI_URL
            and upstream.vendor.models_path
            and not subscription_of(target.headers)
        ):
            listing.probe = asyncio.create_task(self._probe(target, model, listing))
            self._probes.add(listing.probe)
            listing.probe.add_done_callback(self._probes.discard)
        return listing

    def discover_window(
        self, facts: ModelFacts, target: Target, model: str, settings: ModelSettings
    ) -> asyncio.Task[None] | None:
        """Ask the server for the window if that is due. Returns the task while no answer is known."""
        listing = None if settings.context_window else self.ask_server(facts, target, model)
        return listing.probe if listing and not listing.window else None

    async def close(self) -> None:
        for probe in self._probes:
            probe.cancel()
        await asyncio.gather(*self._probes, return_exceptions=True)

    async def _probe(self, target: Target, model: str, listing: ServerListing) -> None:
        upstream, headers = target.upstream, target.for_internal_call("discovery").headers
        urls = [upstream.own_url(upstream.vendor, upstream.vendor.models_path)]
        urls += [url for p in listings.ROOT_PATHS if (url := upstream.url(p, below_base=False)) not in urls]
        try:
            pages = await asyncio.gather(*(self._page(Target(upstream, url, headers)) for url in urls))
            listed = next(filter(None, (listings.listed_window(page, model) for page in pages)), None)
            if listed:
                listing.window = Limit(listed.tokens, "the server", listed.counts_reply, listed.shares_reply)
            listing.one_slot = any(map(listings.has_one_slot, pages))
            # Ollama lists a model only once a call has loaded it, so the next call asks again.
            listing.probes += 1
            soon = (
                not listed and listing.probes < _PROMPT_PROBES and any(map(listings.loads_on_demand, pages))
            )
            listing.expires_at = time.monotonic() + (0 if soon else _LISTED_SECONDS)
        finally:
            listing.probe = None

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

    def _published(self, facts: ModelFacts, target: Target, model: str, price_as: str | None) -> Limit | None:
        """The window by the server's list or the catalogue, unless a beta header asks for a wider one."""
        window = facts.listing.window or self._from_catalogue(model, target.upstream.base_url, price_as)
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
        shares = "claude" in name or "gemini" in name  # they stop at the window, where others refuse to start
        return Limit(tokens, source, counts_reply=not shares, shares_reply=shares, unverified=True)
