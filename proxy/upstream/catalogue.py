"""Models' prices and windows, from genai-prices."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from proxy import jsonio
from proxy.textfile import write_privately

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, Provider

REFRESHED_FILE = "prices.json"
log = structlog.get_logger()


class Catalogue:
    """Knows nothing until `load` has run, which takes most of a second."""

    def __init__(self, data_dir: Path) -> None:
        self._refreshed = data_dir / REFRESHED_FILE
        self._snapshot: DataSnapshot | None = None
        self._find = lru_cache(maxsize=1024)(self._look_up)
        self.source = "genai-prices"

    @property
    def loaded(self) -> bool:
        return self._snapshot is not None

    def load(self) -> None:
        if self.loaded:
            return
        from genai_prices.data_snapshot import get_snapshot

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

    def find(self, model: str, base_url: str) -> "tuple[Provider, ModelInfo] | None":
        return self._find(model, base_url) if self.loaded and model else None

    def _look_up(self, model: str, base_url: str) -> "tuple[Provider, ModelInfo] | None":
        from genai_prices.data_snapshot import DataSnapshot

        assert self._snapshot
        # A snapshot remembers every name that it is asked for, and clients can make up any number.
        snapshot = DataSnapshot(self._snapshot.providers, False)
        maker, _, bare = model.rpartition("/")
        # By the upstream, by the name alone, and last under OpenAI, whose embeddings no rule claims.
        tries = (
            (model, None, base_url),
            (model, None, None),
            (bare, maker or None, None),
            (bare, None, None),
        )
        for name, provider, url in (*tries, (bare, "openai", None)):
            try:
                return snapshot.find_provider_model(name, None, provider, url)
            except LookupError:
                continue
        return None


def _parse(payload: bytes) -> "DataSnapshot":
    """genai-prices has no public way to read a list from a file, so its version is held in pyproject.toml."""
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import _providers_from_raw
    from genai_prices.units import UnitRegistry

    listing: Any = jsonio.loads(payload)
    try:
        if isinstance(listing, list):
            return DataSnapshot(_providers_from_raw(listing), True)
        return DataSnapshot(_providers_from_raw(listing["providers"], UnitRegistry(listing["units"])), True)
    except (LookupError, TypeError, AttributeError) as fault:
        raise ValueError("it is not a genai-prices list") from fault
