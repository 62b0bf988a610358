"""The list of models' prices and windows, and how a model's name is looked up in it."""

import os
import re
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import structlog
from pydantic import ConfigDict, TypeAdapter

from proxy import jsonio
from proxy.textfile import write_privately

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# Around the name: a folder, a cloud's region and maker; its revision, a date, a variant.
_BEFORE = re.compile(r"^(.*/)?([a-z-]+\.)*(?=[a-z])")
_AFTER = re.compile(r"(-v\d+)?[:@\[].*$|-\d{4}-\d\d-\d\d|-\d\d-\d{4}|-\d{4,}")
_FILLERS = frozenset({"latest", "preview", "exp", "beta", "v"})
_OTHER_WORK = frozenset(
    {
        "audio",
        "embed",
        "embedding",
        "image",
        "live",
        "ocr",
        "realtime",
        "search",
        "transcribe",
        "tts",
        "voice",
    }
)
_SIZE = re.compile(r"(?<![a-z\d.])(?:\d+x|[ae])?\d+(?:\.\d+)?b(?![a-z\d])")
# One of Ollama's tags, a file, or a quantization.
_WEIGHTS = re.compile(r":(latest|(\d+x|e)?[\d.]+[bm])\b|gguf|[-_:.](i?q\d(_\w+)?|mlx|awq|gptq)(?![a-z\d])")

REFRESHED_FILE = "prices.json"
_BUILT_IN = "genai-prices"
_OWN_SERVER = re.compile(r"https?://[^/]+:(11434|1234)(/|$)")  # the ports of Ollama and LM Studio
_NAME_CHARS = 200
log = structlog.get_logger()


class ModelName(NamedTuple):
    """`claude-opus-4-1-20250805` has the words claude and opus, and the version 4, 1."""

    words: tuple[str, ...]
    version: tuple[int, ...]

    @classmethod
    def of(cls, name: str) -> "ModelName":
        bare = _AFTER.sub("", _BEFORE.sub("", name.lower()))
        words = [word for word in re.findall("[a-z]+", bare) if word not in _FILLERS]
        return cls(tuple(words), tuple(map(int, re.findall(r"\d{1,9}", _SIZE.sub("", bare)))))


def nearest_relative(name: str, listed: Iterable[str], *, same_line: bool) -> str | None:
    """The listed model that is most like this one. With `same_line`, only the version may differ."""
    wanted = ModelName.of(name)
    words = set(wanted.words)

    def is_related(other: ModelName) -> bool:
        if not words or other.words[:1] != wanted.words[:1]:
            return False
        different = words ^ set(other.words)
        return not different or bool(wanted.version and not same_line and not different & _OTHER_WORK)

    def likeness(other: ModelName) -> tuple[object, ...]:
        # The latest that is no newer, or failing that the earliest.
        earlier = not wanted.version or other.version <= wanted.version
        version = other.version if earlier else tuple(-number for number in other.version)
        return words == set(other.words), len(words & set(other.words)), earlier, version, -len(other.words)

    relatives = {found: parsed for found in listed if is_related(parsed := ModelName.of(found))}
    return max(relatives, key=lambda found: likeness(relatives[found]), default=None)


def names_weights(name: str) -> bool:
    """Whether it is written as only servers of one's own write names, such as `deepseek-r1:8b`."""
    return bool(_WEIGHTS.search(name.lower()))


def is_bedrock_id(name: str) -> bool:
    """Whether it names Claude as Bedrock does. Such a name also says whether a region's price applies."""
    return "anthropic.claude" in name


def differs_in_size(name: str, listed: str) -> bool:
    """Whether the name gives a number of parameters that the listed model's does not."""
    return not set(_SIZE.findall(name.lower())) <= set(_SIZE.findall(listed.lower()))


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
        self._is_own = lru_cache(maxsize=1024)(self._looks_own)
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
            self._is_own.cache_clear()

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
        return self.loaded and bool(model) and self._is_own(model, base_url)

    def _looks_own(self, model: str, base_url: str) -> bool:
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
