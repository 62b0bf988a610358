"""Count tokens with tiktoken, or estimate them until its vocabulary is there."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from proxy.history.entry import Entry
from proxy.history.estimate import estimate_tokens

Count = Callable[[str], int]

VOCABULARY = "o200k_base"
_CACHE_VARIABLE = "TIKTOKEN_CACHE_DIR"
# tiktoken names its cached copy after the SHA-1 of the URL, and fetches it again if the SHA-256 is off.
_FILE_NAME = "fb374d419588a4632f3f557e76b4b70aebbca790"
_FILE_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
# tiktoken's time grows with the square of an unbroken run, and a very long one makes it panic.
_PIECE_CHARS = 4000
_WORD_START = re.compile(r" (?=\S)")


class VocabularyMissing(Exception):
    """The vocabulary could not be loaded. The text says why."""


class Tokenizer:
    """Counts tokens: by estimate at first, and exactly once `load` has succeeded."""

    def __init__(self) -> None:
        self._encode: Callable[[str], list[int]] | None = None

    @property
    def name(self) -> str:
        return VOCABULARY if self._encode else "estimate"

    def load(self, data_dir: Path, *, download: bool) -> None:
        """Load the vocabulary. Blocks for half a second, or for a download. Raises VocabularyMissing."""
        folder = Path(os.environ.get(_CACHE_VARIABLE) or data_dir / "tiktoken")
        if not download and not _holds_vocabulary(folder):
            raise VocabularyMissing(f"{folder} has no copy of it, and download_vocabulary is off")
        borrowed = not os.environ.get(_CACHE_VARIABLE)
        os.environ[_CACHE_VARIABLE] = str(folder)
        try:
            self._encode = _encoder()
        except (OSError, ValueError) as fault:
            raise VocabularyMissing(
                f"it could not be fetched into {folder}: {type(fault).__name__}"
            ) from None
        finally:
            if borrowed:
                os.environ.pop(_CACHE_VARIABLE, None)

    def count(self, text: str) -> int:
        """The text's tokens. Takes time in proportion to the text, and lets other threads run meanwhile."""
        encode = self._encode
        if encode is None:
            step = 16 * _PIECE_CHARS
            return sum(estimate_tokens(text[at : at + step]) for at in range(0, len(text), step))
        tokens = start = 0
        while start < len(text):
            word = _WORD_START.search(text, start + _PIECE_CHARS, start + _PIECE_CHARS + 200)
            end = word.start() if word else start + _PIECE_CHARS
            tokens += len(encode(text[start:end]))
            start = end
        return tokens

    def settle(self, entries: Iterable[Entry]) -> None:
        """Replace rough sizes with counted ones."""
        for entry in entries:
            if (text := entry.uncounted) is not None:
                entry.tokens = entry.overhead_tokens + self.count(text)
                entry.uncounted = None


@cache
def _encoder() -> Callable[[str], list[int]]:
    from tiktoken import Encoding
    from tiktoken_ext.openai_public import o200k_base

    definition = o200k_base()
    encoding = Encoding(**definition)
    definition["mergeable_ranks"].clear()  # the encoder has its own copy, and this one takes 21 MB
    return encoding.encode_ordinary


def _holds_vocabulary(folder: Path) -> bool:
    try:
        return hashlib.sha256((folder / _FILE_NAME).read_bytes()).hexdigest() == _FILE_SHA256
    except OSError:
        return False
