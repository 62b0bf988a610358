"""Find the words that a model cannot guess: identifiers, file names and ids."""

import re

from proxy.text.lines import SCAN_CHARS, head_and_tail

# Letters of alphabets are kept (UTF-8 lead bytes C3 to D4). Scripts without spaces separate names.
_KEPT_BYTES = {*b"_.-", *range(0x80, 0xC0), *range(0xC3, 0xD5), *(b for b in range(128) if chr(b).isalnum())}
_WORD_BYTES = bytes(byte if byte in _KEPT_BYTES else ord(" ") for byte in range(256))
_LOCATION_BYTES = bytes(b if b in _KEPT_BYTES or b in b"/:~@%?=&#+" else ord(" ") for b in range(256))
_LOCATION = re.compile(r"[a-z]{2,10}://\w|/?[\w.~@-]+/[\w.@-]+[/.]\w[\w./@-]*$")
_SHORTEST_CHARS, _LONGEST_CHARS = 5, 200
_COINED = re.compile(r"_\w|\w_|[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[A-Za-z]\d|\d[A-Za-z]|\d{5}|[A-Z]{2}-\d")
_EXTENSION_WORDS = """
    bat c cc cfg cjs conf cpp cs css csv dart db doc docx env erl ex exs gif go gradle gz h hpp hs htm html
    ini ipynb java jpeg jpg js json jsonl jsx kt less lock log lua m md mdx mjs mod php pdf pem pl png proto
    ps1 py pyi r rb rs rst scala scss sh sql svelte svg swift tar tex tf toml ts tsv tsx txt vue xls xlsx xml
    yaml yml zig zip com dev io net org
"""
_EXTENSIONS = frozenset(_EXTENSION_WORDS.split())
_MEASURE = re.compile(r"\d{1,4}[A-Za-z]{1,3}|0[ox]\w{1,4}|\d{4}-\d\d-\d\dT\d\d")
"""Such as `184ms`, `0o755` or the start of a timestamp."""
_ADDRESS = re.compile(r"\d{1,4}(?:\.\d{1,4}){2,3}")
_ID = re.compile(
    r"\d[A-Za-z]{1,9}-?\d|\d{5}|[A-Z]{2}-\d\d"
    r"|(?:^|[_-])(?=[A-Za-z]{0,40}\d)(?:[0-9a-f]{7}|(?=\d{0,4}[A-Z])[A-Z0-9]{6})"
    r"|[A-Z][a-z]{1,2}[A-Z]{1,4}[a-z]{1,2}[A-Z]{1,4}[a-z]{1,2}[A-Z]|[a-z]\d[a-z]{1,2}[A-Z]|[A-Z]\d[a-z]"
)
_PLAIN_WORD = re.compile(rb"[A-Za-z\x80-\xff][a-z\x80-\xff]{3,}")
_PLAIN_CHARS = 3000
_NO_VOWELS = str.maketrans("", "", "AEIOUY")


class NameFinder:
    """Remembers the words that it has judged: most recur many times in one history."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, ...]] = {}

    def find(self, text: str) -> dict[str, None]:
        """In order of appearance."""
        found: dict[str, None] = {}
        known = self._known
        # In a JSON string, the letter of an escaped line end would stick to the next word.
        text = text.replace("\\n", " ").replace("\\t", " ")
        for at in range(0, len(text), 2 * SCAN_CHARS):
            spaced = text[at : at + 2 * SCAN_CHARS].encode("utf-8", "replace").translate(_WORD_BYTES)
            for word in dict.fromkeys(spaced.decode("utf-8", "ignore").split()):
                names = known.get(word)
                if names is None:
                    names = known[word] = _names_in_word(word)
                for name in names:
                    found[name] = None
        return found


def plain_words(text: str) -> list[bytes]:
    """In lower case, with identifiers taken apart."""
    return b" ".join(_PLAIN_WORD.findall(text[:_PLAIN_CHARS].encode("utf-8", "replace"))).lower().split()


def locations(text: str, *, urls_only: bool = False) -> list[str]:
    """Paths and URLs, whole."""
    mark = "://" if urls_only else "/"
    if mark not in text:
        return []
    spaced = head_and_tail(text, 2 * SCAN_CHARS).encode("utf-8", "replace").translate(_LOCATION_BYTES)
    words = spaced.decode("utf-8", "ignore").split()
    marked = (word.rstrip(".:?") for word in dict.fromkeys(words) if mark in word)
    return [word for word in marked if len(word) <= _LONGEST_CHARS and _LOCATION.match(word)]


def is_id(name: str) -> bool:
    """Whether it looks drawn at random or counted off, rather than made of words."""
    if name.isalpha() and name.isupper():
        return name.isascii() and len(name) > 5 and len(name.translate(_NO_VOWELS)) >= 0.75 * len(name)
    return _ID.search(name) is not None


def _names_in_word(word: str) -> tuple[str, ...]:
    word = word.strip(".-")
    if not _SHORTEST_CHARS <= len(word) <= _LONGEST_CHARS or (word.isalpha() and word[1:].islower()):
        return ()
    if _MEASURE.fullmatch(word):
        return ()
    if "." not in word:
        return (word,) if _COINED.search(word) or (word.isupper() and is_id(word)) else ()
    if _ADDRESS.fullmatch(word):
        return (word,)
    stem, _, extension = word.rpartition(".")
    is_file = len(stem) > 2 and extension in _EXTENSIONS
    parts = [part for part in word.split(".") if len(part) >= _SHORTEST_CHARS and _COINED.search(part)]
    return (word,) if is_file else tuple(part for part in parts if not _MEASURE.fullmatch(part))
