"""The words of a question that are worth searching for, in any script."""

import re
from dataclasses import dataclass

import regex

_HAN = "\u3400-\u9fff\uf900-\ufaff"
_UNSPACED = f"{_HAN}\u30a1-\u30fa\u30fc\uac00-\ud7af\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
"""With katakana, Hangul, Thai, Lao, Burmese and Khmer."""
# Hiragana is left out: it mostly spells grammar.
_RUN = regex.compile(rf"([{_UNSPACED}]+)|([^\W{_UNSPACED}\u3040-\u309f]+)")
"""To `regex`, unlike `re`, a vowel sign or another combining mark is part of its word."""
_IS_HAN = re.compile(f"[{_HAN}]")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ations?|ings?|ie[sd]|ed|es|ly|(?<!s)s|e|y)$")
_STEM_CHARS = 6
_FILLER_PHRASES = re.compile(
    "什么|什麼|怎么|怎麼|多少|哪里|哪个|我们|我們|你们|之前|刚才|记得|告诉|一下|继续|繼續|可以|谢谢|謝謝|请问"
    "|了解|大丈夫|계속"
)
_FILLER_CHARACTERS = frozenset("的了吗嗎呢吧啊是在我你他她它这這那和请請好嗯有谁哪何私続願教覚")
"""These mostly stand alone, but also begin and end words such as 私钥 and 教室."""
_FILLER_WORDS = """
    a about above after again ago ahead all already also am an and any anything are aren as at back be
    because been before being but by can carry continue cool could did didn do does doesn doing don done
    earlier else even ever exactly fine for from get give go going good got great had has have he hello her
    here hi him his how i if in into is isn it its just keep know let lgtm like ll look looks many may me
    mention mentioned might more much must my need next nice no not now of off ok okay on once one only or
    other our out over perfect please proceed re really recall remember remind right said same say see shall
    she should so some something sounds still such sure tell than thank thanks that the their them then
    there these they thing think this those to told too try up us ve very want was wasn we well were what
    when where whether which while who whom whose why will with would yeah yep yes yet you your
    aber bitte danke das dem den der die ein eine gut ich ist ja mach mit nein nicht und von war weiter wie
    wir zu au avec ce continuez dans de des du est et je la le les merci mon nous oui pas pour que quel
    quelle qui un une con continúa cuál el en era es gracias las los mi para por qué sigue sí una vale
    был была да дальше для и из как какой мой мы на не нет по пожалуйста продолжай спасибо хорошо что это
    और का कि की के को कौन क्या कब कहाँ था थी थे ने पर मेरा मेरी मेरे में मैं मैंने यह से है हैं ठीक धन्यवाद
"""
_FILLER = frozenset(_FILLER_WORDS.split())
# Orders to an agent are made of these. They help to rank, but are no reason to recall anything.
_ROUTINE_WORDS = "add build chang check commit fix mak push run test updat use work"
_ROUTINE = frozenset(_ROUTINE_WORDS.split())


@dataclass(frozen=True, slots=True)
class Term:
    """A word, or a part of one, to search for."""

    stem: str
    weight: float = 1.0
    whole_word: bool = False
    """A short stem would otherwise be found inside unrelated words."""
    doubtful: bool = False
    """It may be no word at all, so its absence from a text means nothing."""

    def pattern(self) -> re.Pattern[str]:
        # The stem comes first and the look-behind after it, so that the engine can skip to the literal.
        stem = re.escape(self.stem)
        if not self.whole_word:
            return re.compile(stem)
        ending = r"(?:e|y|s|es|ie[sd]|.?ed|.?ing)?(?![a-z0-9])" if len(self.stem) < 4 else ""
        return re.compile(rf"{stem}(?<![a-z0-9]{stem}){ending}")


def terms_of(text: str) -> list[Term]:
    terms: list[Term] = []
    for unspaced, word in _RUN.findall(_FILLER_PHRASES.sub(" ", text)):
        if unspaced:
            terms += _unspaced_terms(unspaced)
        elif 1 < len(word) <= 200 and word.casefold() not in _FILLER:
            stem = _stem(word)
            terms.append(Term(stem, 0.25 if stem in _ROUTINE else 1.0, whole_word=len(stem) < _STEM_CHARS))
    return list(dict.fromkeys(terms))


def _stem(word: str) -> str:
    """Identifiers stay whole. Cutting other words short suits most languages that inflect at the end."""
    folded = word.casefold()
    if "_" in word or any(map(str.isdigit, word)) or (word[1:] != word[1:].lower() and not word.isupper()):
        return folded
    if not word.isascii():
        return folded[: max(4, min(_STEM_CHARS, len(folded) - 2))]
    stem = _SUFFIX.sub("", folded)
    doubled = len(stem) > 3 and stem[-1] == stem[-2] and folded.endswith(("ing", "ed"))
    return (stem[:-1] if doubled else stem)[:_STEM_CHARS]


def _unspaced_terms(run: str) -> list[Term]:
    """Without spaces the words are unknown, so each pair of characters counts as part of one."""
    if _FILLER_CHARACTERS.issuperset(run):
        return []
    if len(run) == 1:
        return [Term(run)] if _IS_HAN.match(run) else []
    terms = [Term(char, 0.2) for char in _IS_HAN.findall(run) if char not in _FILLER_CHARACTERS]
    alone = sum(char not in _FILLER_CHARACTERS for char in run) <= 2
    for pair in (run[at : at + 2] for at in range(len(run) - 1)):
        if not _FILLER_CHARACTERS.issuperset(pair):
            doubtful = not _FILLER_CHARACTERS.isdisjoint(pair)
            terms.append(Term(pair, 1.0 if alone else 0.6, doubtful=doubtful))
    return terms
