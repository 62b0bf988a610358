"""Token counts without a vocabulary.

Each byte is put in a class, and the count is a weighted sum of classes and of the places where a new
token usually begins. The weights are a least-squares fit to o200k_base on code, logs, JSON and prose.
"""

from proxy.history.entry import encoded


def _class_of(byte: int) -> str:
    if byte < 0x80:
        char = chr(byte)
        if char.isalnum():
            return "l" if char.islower() else "U" if char.isupper() else "d"
        return "n" if char in "\r\n" else " " if char in " \t" else "p"
    if byte < 0xC0:
        return "."  # continues a character
    if byte < 0xE0:
        return "a" if byte < 0xD0 else "c"  # accented Latin and Greek; Cyrillic, Hebrew and Arabic
    if byte < 0xF0:
        return {0xE0: "i", 0xE1: "a", 0xE2: "s", 0xE3: "k", 0xEF: "s"}.get(byte, "h")
    return "e"


_CLASSES = "".join(map(_class_of, range(256))).encode()
_WEIGHTS = {
    b"l": 0.05,
    b"U": 0.2,
    b"d": 0.4,
    b"p": 0.4,
    b" l": 0.75,
    b" U": 0.75,
    b" d": 1.2,
    b" p": 0.5,
    b"pl": 0.5,
    b"lU": 0.9,
    b"ld": 1.0,
    b"dl": 1.0,
    b"Ud": 1.0,
    b"dp": 1.0,
    b"pd": 1.0,
    b"n": 0.8,
    b" ": 0.01,
    b"a": 0.8,
    b"c": 0.3,
    b"i": 0.4,  # Indic and Thai
    b"s": 1.0,  # symbols and full-width punctuation
    b"k": 0.7,  # kana
    b"h": 0.75,  # Han and Hangul
    b"e": 1.8,  # emoji
}


def estimate_tokens(text: str) -> int:
    classes = encoded(text).translate(_CLASSES)
    return round(sum(weight * classes.count(shape) for shape, weight in _WEIGHTS.items()) + 0.5 * bool(text))
