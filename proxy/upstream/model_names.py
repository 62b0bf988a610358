"""What a model's name says: its family and version, and whether it names weights that one runs oneself."""

import re
from collections.abc import Iterable
from typing import NamedTuple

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
