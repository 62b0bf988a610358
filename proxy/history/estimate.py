"""Token counts without a vocabulary.

Each byte is put in a class, and the count is a weighted sum of classes and of the places where a new
token usually begins. The weights are a least-squares fit to o200k_base on code, logs, JSON and prose.
"""

from proxy.history.entry import encoded


def _class_of(byte: int) -> str:
    """In ASCII: lower case, upper case, digit, newline, space or punctuation."""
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
    **{b"l": 0.07, b"U": 0.25, b"d": 0.4, b"p": 0.13, b"n": 0.96},
    **{b" l": 0.74, b" U": 0.55, b" d": 2.21, b" p": 1.19, b"nl": 0.65, b"n ": 0.08},
    **{b"pl": 0.98, b"lp": 0.21, b"lU": 0.53, b"ld": 0.93, b"dl": 0.6, b"dp": 0.34, b"pd": 1.0},
    b"a": 0.42,
    b"c": 0.33,
    b"i": 0.42,  # Indic and Thai
    b"s": 0.4,  # symbols and full-width punctuation
    b"k": 0.73,  # kana
    b"h": 0.85,  # Han and Hangul
    b"e": 1.8,  # emoji
    b" ": 0.008,  # even a run of spaces is not free
}


def estimate_tokens(text: str) -> int:
    classes = encoded(text).translate(_CLASSES)
    return round(sum(weight * classes.count(shape) for shape, weight in _WEIGHTS.items()) + 0.5 * bool(text))
