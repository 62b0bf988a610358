"""Count tokens with tiktoken, or estimate them until its vocabulary is there.

Each byte is put in a class, and the count is a weighted sum of classes and of the places where a new
token usually begins. The weights are a least-squares fit to o200k_base on code, logs, JSON and prose.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from proxy.hashing import encoded
from proxy.history.entry import Entry

Count = Callable[[str], int]

VOCABULARY = "o200k_base"
_CACHE_VARIABLE = "TIKTOKEN_CACHE_DIR"
# tiktoken names its cached copy after the SHA-1 of the URL, and fetches it again if the SHA-256 is off.
_FILE_NAME = "fb374d419588a4632f3f557e76b4b70aebbca790"
_FILE_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
# tiktoken's time grows with the square of an unbroken run, and a very long one makes it panic.
_PIECE_CHARS = 4000
_WORD_START = re.compile(r" (?=\S)")


def _class_of(byte: int) -> str:
    """A letter for the byte's class. In ASCII: lower case, upper case, digit, newline, space, punctuation."""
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
        return (
            "h"
            if 0xE4 <= byte <= 0xE9
            else {0xE0: "i", 0xE1: "a", 0xE2: "s", 0xE3: "k", 0xEF: "s"}.get(byte, "g")
        )
    return "e"


_CLASSES = "".join(map(_class_of, range(256))).encode()
_WEIGHTS = {
    b"l": 0.07,
    b"U": 0.25,
    b"d": 0.4,
    b"p": 0.13,
    b"n": 0.96,
    b" l": 0.74,
    b" U": 0.55,
    b" d": 2.21,
    b" p": 1.19,
    b"nl": 0.65,
    b"n ": 0.08,
    b"pl": 0.98,
    b"lp": 0.21,
    b"lU": 0.53,
    b"ld": 0.93,
    b"dl": 0.6,
    b"dp": 0.34,
    b"pd": 1.0,
    b"a": 0.42,
    b"c": 0.33,
    b"i": 0.42,  # Indic and Thai
    b"s": 0.4,  # symbols and full-width punctuation
    b"k": 0.73,  # kana
    b"g": 0.85,  # Hangul
    b"e": 1.8,  # emoji
    b" ": 0.008,  # even a run of spaces is not free
}
# Everyday Chinese takes half the tokens that literary Chinese does, because its words are in the vocabulary.
# These are the 500 characters that o200k_base most often has in words of two.
_COMMON_PAIR = re.compile(
    "["
    "一万三上下不与专世业东个中丰为主举久么之乐九买了争事二于五亚些交产京人亿什今介他代以件价任份企众优会"
    "传位住体何作你使例保信修值假做停偷元先免党入全公六共关其具内册冠准几出分划列创利别到制前力办加务动助"
    "势包化北区医十午华单南博去县参友双发取口另可台号司合同名后吗告员和品哪售商四回因国图在地场址型城基堂"
    "增士处备复外多夜大天奇奖女好如妇妻姐委娱婷子字存学安完官定宝实客家容富对导小少尼展属山州工市布师常幕"
    "平年幸广庆应度建开式强当录彩影律得微心必快态怎思性总息情想意感戏成我战户所手打技投护报拍招持指据排接"
    "推提播收改放政教数整文料新方施旗无日时明易星是時更最月有服期本机权来极林果查标样格案棋模次欢欧款正此"
    "比民水求江河治法注洲活流测海消深清港游源满漫澳点热然爱片版牌物特狠率玩环现球理生用申电男画登百的皇益"
    "监目直相看真知码确碰示社神票福科秘程空立站竞第等算管米类精系级线组经结统续综编网置美老者联肖股育胆能"
    "自至航色获营蕉行表装西要观规视解计认讯记论设证评试话询说请读调财责购费资赌赛赢起超足路车软载输过运近"
    "返这进送选通速造道那部都里重量金钱银销长間门间阳际限院除集電霸青面韩音页预领频题首香马验骗高鱼黄黑龙"
    "]{2}"
)
_HAN_TOKENS, _LEAST_HAN_TOKENS, _PAIR_SAVES_TOKENS = 1.4, 0.55, 2.5


def estimate_tokens(text: str) -> int:
    classes = encoded(text).translate(_CLASSES)
    tokens = sum(weight * classes.count(shape) for shape, weight in _WEIGHTS.items())
    if han := classes.count(b"h"):
        pairs = len(_COMMON_PAIR.findall(text))
        tokens += max(_LEAST_HAN_TOKENS * han, _HAN_TOKENS * han - _PAIR_SAVES_TOKENS * pairs)
    return round(tokens + 0.5) if text else 0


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
