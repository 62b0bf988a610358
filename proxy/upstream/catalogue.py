"""Models' prices and windows, from genai-prices."""

import os
import re
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import structlog
from pydantic import ConfigDict, TypeAdapter

from proxy import jsonio
from proxy.textfile import write_privately
from proxy.upstream.model_names import differs_in_size, is_bedrock_id, names_weights, nearest_relative

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

REFRESHED_FILE = "prices.json"
_BUILT_IN = "genai-prices"
_OWN_SERVER = re.compile(r"https?://[^/]+:(11434|1234)(/|$)")  # the ports of Ollama and LM Studio
_NAME_CHARS = 200
log = structlog.get_logger()


class Listing(NamedTuple):
    """A model's entry in the price list."""

    provider: "Provider"
    model: "ModelInfo"


class Catalogue:
    """The price list: a refreshed one, else the built-in one. It is empty until `load` has run."""

    def __init__(self, data_dir: Path) -> None:
        self._refreshed = data_dir / REFRESHED_FILE
        self._providers: list[Provider] = []
        self._find = lru_cache(maxsize=1024)(self._look_up)
        self._stand_in = lru_cache(maxsize=1024)(self._look_up_relative)
        self._read_file_time_ns: int | None = None
        self.source, self.loaded = _BUILT_IN, False

    def load(self) -> None:
        if not self.loaded:
            self._read()

    def load_if_changed(self) -> None:
        """Take in a list that `pleat prices` has stored or removed since the last load."""
        if self.loaded and self._file_time_ns() != self._read_file_time_ns:
            self._read()
            self._find.cache_clear()
            self._stand_in.cache_clear()

    def _file_time_ns(self) -> int | None:
        try:
            return self._refreshed.stat().st_mtime_ns
        except OSError:
            return None

    def _read(self) -> None:
        self._read_file_time_ns = self._file_time_ns()
        try:
            self._providers, self.source = _parse(self._refreshed.read_bytes()), str(self._refreshed)
        except (OSError, ValueError) as fault:
            if not isinstance(fault, FileNotFoundError):
                path = str(self._refreshed)
                log.warning("refreshed prices are unreadable; using the built-in ones", file=path)
            from genai_prices.data import providers

            self._providers, self.source = providers, _BUILT_IN
        self.loaded = True

    @property
    def ignores_refreshed(self) -> bool:
        """Whether a refreshed list is there, and could not be read."""
        return self.source == _BUILT_IN and os.path.lexists(self._refreshed)

    def replace(self, payload: bytes) -> int:
        """Keep a newer price list for later starts. Returns its number of models. Raises ValueError."""
        models = sum(len(provider.models) for provider in _parse(payload))
        if not models:
            raise ValueError("it lists no models")
        write_privately(self._refreshed, payload)
        return models

    def find(self, model: str, base_url: str, price_as: str | None = None) -> Listing | None:
        """The entry for what this server serves under this name, or else for the user's `price_as`."""
        if not self.loaded or not (price_as or model):
            return None
        if not price_as and self.is_self_hosted(model, base_url):
            return None
        return self._find(price_as or model, base_url)

    def stand_in(self, model: str, base_url: str) -> Listing | None:
        """For a hosted model that is not listed, the entry of the nearest in its family."""
        if not self.loaded or not 0 < len(model) <= _NAME_CHARS or self._find(model, base_url):
            return None
        return None if self.is_self_hosted(model, base_url) else self._stand_in(model, base_url)

    def is_self_hosted(self, model: str, base_url: str) -> bool:
        """Whether it runs on a server of the user's, so that no vendor's price or window applies.

        An address cannot tell, since gateways to hosted models run on loopback too.
        """
        if not self.loaded or not model:
            return False
        found = self._find(model, base_url)
        resized = found and differs_in_size(model, found.model.id)
        looks_own = _OWN_SERVER.match(base_url) or names_weights(model) or resized
        return bool(looks_own) and not self._host(base_url)

    def _host(self, base_url: str) -> "Provider | None":
        return next((seller for seller in self._providers if re.match(seller.api_pattern, base_url)), None)

    def _look_up_relative(self, model: str, base_url: str) -> Listing | None:
        if differs_in_size(model, "") and not self._host(base_url):
            return None  # open weights, on a server that may charge nothing
        bare, providers = model.lower().rpartition("/")[2], self._providers
        makers = [maker for maker in providers if maker.model_match and maker.model_match.is_match(bare)]
        sellers = [*filter(None, [self._host(base_url)]), *makers]
        openai = [maker for maker in providers if maker.id == "openai"]  # no rule claims its embeddings
        for same_line, candidates in ((True, sellers + openai), (False, makers or sellers)):
            for provider in candidates:
                listed = {found.id: found for found in provider.models if not found.id.endswith(":free")}
                if nearest := nearest_relative(model, listed, same_line=same_line):
                    return Listing(provider, listed[nearest])
        return None

    def _look_up(self, model: str, base_url: str) -> Listing | None:
        from genai_prices.data_snapshot import DataSnapshot

        # A snapshot remembers every name that it is asked for, and clients can make up any number.
        snapshot = DataSnapshot(self._providers, False)
        maker, _, bare = model.rpartition("/")
        # By the upstream, by the name alone, and last under OpenAI, whose embeddings no rule claims.
        tries = (
            (model, "aws", None) if is_bedrock_id(model) else (model, None, base_url),
            (model, None, None),
            (bare, maker or None, None),
            (bare, None, None),
        )
        for name, provider, url in (*tries, (bare, "openai", None)):
            try:
                return Listing(*snapshot.find_provider_model(name, None, provider, url))
            except LookupError:
                continue
        return None


def _parse(payload: bytes) -> "list[Provider]":
    """Read a published price list, or raise ValueError. genai-prices reads only those that it fetches."""
    from genai_prices.types import ModelPrice, Provider, TieredPrices

    rates = TypeAdapter(dict[str, Decimal | TieredPrices | None])

    def prepared(value: Any, name: str = "") -> Any:
        """The value with each table of rates as a `ModelPrice`, and without the rules for reading usage."""
        if isinstance(value, list):
            return [prepared(item) for item in value]
        if not isinstance(value, dict):
            return value
        if name == "prices":
            return ModelPrice(**rates.validate_python(value))
        return {key: prepared(inner, key) for key, inner in value.items() if key != "extractors"}

    listing = jsonio.loads(payload)
    providers = listing.get("providers") if isinstance(listing, dict) else listing
    adapter = TypeAdapter(list[Provider], config=ConfigDict(arbitrary_types_allowed=True))
    return adapter.validate_python(prepared(providers))
