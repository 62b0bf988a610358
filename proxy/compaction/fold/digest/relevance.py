"""How much each of a set of texts bears on what the user has asked for."""

import math
from collections.abc import Sequence

from proxy.text.lines import head_and_tail
from proxy.text.terms import terms_of

_REQUEST_CHARS = 3000
_MOST_TERMS = 60
_COMMON_SHARE = 0.34
"""A word in more of the texts than this tells none of them apart."""


def relevance(texts: Sequence[str], requests: Sequence[str]) -> list[float]:
    """For each text, its words of the requests, where one that no other text has counts about 1."""
    terms = [
        t for request in requests for t in terms_of(head_and_tail(request, _REQUEST_CHARS))[:_MOST_TERMS]
    ]
    folded, scores = [text.casefold() for text in texts], [0.0] * len(texts)
    for term in dict.fromkeys(terms):
        stem, pattern = term.stem, term.pattern()
        hits = [at for at, text in enumerate(folded) if stem in text and pattern.search(text)]
        if hits and len(hits) <= max(2, _COMMON_SHARE * len(texts)):
            weight = term.weight * (math.log(1 + len(texts) / len(hits)) / math.log(1 + len(texts))) ** 2
            for at in hits:
                scores[at] += weight
    return scores
