"""Models' prices and windows, from genai-prices."""

import re
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import structlog

from proxy import jsonio
from proxy.textfile import write_privately
from proxy.upstream.model_names import differs_in_size, is_bedrock_id, names_weights, nearest_relative

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, Provider

REFRESHED_FILE = "prices.json"
_OWN_SERVER = re.compile(r"https?://[^/]+:(11434|1234)(/|$)")  # the ports of Ollama and LM Studio
_NAME_CHARS = 200
log = structlog.get_logger()


class Listing(NamedTuple):
    """A model's entry in the price list."""

    provider: "Provider"
    model: "ModelInfo"


class Catalogue:
    """Knows nothing until `load` has run, which takes most of a second."""

    def __init__(self, data_dir: Path) -> None:
        self._refreshed = data_dir / REFRESHED_FILE
        self._snapshot: DataSnapshot | None = None
        self._find = lru_cache(maxsize=1024)(self._look_up)
        self._stand_in = lru_cache(maxsize=1024)(self._look_up_relative)
        self._read_file_time_ns: int | None = None
        self.source = "genai-prices"

    @property
    def loaded(self) -> bool:
        return self._snapshot is not None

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
        from genai_prices.data_snapshot import get_snapshot

        self._read_file_time_ns, self.source = self._file_time_ns(), "genai-prices"
        try:
            snapshot = _parse(self._refreshed.read_bytes())
            self.source = str(self._refreshed)
        except FileNotFoundError:
            snapshot = get_snapshot()
        except (OSError, ValueError):
            log.warning("refreshed prices are unreadable; using the built-in ones", file=str(self._refreshed))
            snapshot = get_snapshot()
        self._snapshot = snapshot

    def replace(self, payload: bytes) -> int:
        """Keep a newer price list for later starts. Returns its number of models. Raises ValueError."""
        models = sum(len(provider.models) for provider in _parse(payload).providers)
        if not models:
            raise ValueError("it lists no models")
        write_privately(self._refreshed, payload)
        return models

    def find(self, model: str, base_url: str, price_as: str | None = None) -> Listing | None:
        """The entry for what this server serves under this name, or else for the user's `price_as`."""
        if (
            not self.loaded
            or not (price_as or model)
            or (not price_as and self.is_self_hosted(model, base_url))
        ):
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
        return bool(_OWN_SERVER.match(base_url) or names_weights(model) or resized) and not self._host(
            base_url
        )

    def _host(self, base_url: str) -> "Provider | None":
        assert self._snapshot
        return next((one for one in self._snapshot.providers if re.match(one.api_pattern, base_url)), None)

    def _look_up_relative(self, model: str, base_url: str) -> Listing | None:
        assert self._snapshot
        if differs_in_size(model, "") and not self._host(base_url):
            return None  # open weights, on a server that may charge nothing
        bare, providers = model.lower().rpartition("/")[2], self._snapshot.providers
        makers = [one for one in providers if one.model_match and one.model_match.is_match(bare)]
        sellers = [*filter(None, [self._host(base_url)]), *makers]
        openai = [one for one in providers if one.id == "openai"]  # no rule claims its embeddings
        for same_line, candidates in ((True, sellers + openai), (False, makers or sellers)):
            for provider in candidates:
                listed = {found.id: found for found in provider.models if not found.id.endswith(":free")}
                if nearest := nearest_relative(model, listed, same_line=same_line):
                    return Listing(provider, listed[nearest])
        return None

    def _look_up(self, model: str, base_url: str) -> Listing | None:
        from genai_prices.data_snapshot import DataSnapshot

        assert self._snapshot
        # A snapshot remembers every name that it is asked for, and clients can make up any number.
        snapshot = DataSnapshot(self._snapshot.providers, False)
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


def _parse(payload: bytes) -> "DataSnapshot":
    """Read a price list, or raise ValueError.

    genai-prices has no public way to do so. A release without this one still brings its built-in list.
    """
    listing: Any = jsonio.loads(payload)
    try:
        from genai_prices.data_snapshot import DataSnapshot
        from genai_prices.types import _providers_from_raw
        from genai_prices.units import UnitRegistry

        if isinstance(listing, list):
            return DataSnapshot(_providers_from_raw(listing), True)
        return DataSnapshot(_providers_from_raw(listing["providers"], UnitRegistry(listing["units"])), True)
    except (ImportError, LookupError, TypeError, AttributeError) as fault:
        raise ValueError("it is not a genai-prices list") from fault
