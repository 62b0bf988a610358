"""Recall's search: the passages of folded turns and of documents that best answer a question."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from proxy import jsonio
from proxy.compaction.recall.terms import Term, terms_of
from proxy.history.turn import Turn
from proxy.text.lines import head_and_tail, one_line, strings_in

_QUESTION_CHARS = 1500
_MOST_TERMS = 48
_SEARCHED_CHARS = 4_000_000
_TEXT_CHARS = 400_000
_MOST_PASSAGES = 20_000
_CANDIDATES = 200
_SENTENCE_END = re.compile(r"[.?!]\s|[\n。？！]")
_BREAKS = ("\n\n", "\n", "。", ". ", "，", " ")
# BM25's two constants. Repeating a word counts for little: a fact is usually said once.
_SATURATION = 0.4
_LENGTH_EFFECT = 0.5
_ABSENT_WEIGHT = 0.3
"""A word that is nowhere in the history is more often a paraphrase than a sign of another subject."""
_TOOL_WEIGHT = 0.85
_QUESTION_WEIGHT = 0.8
_NEAR_BEST = 0.6
"""A passage far behind the best one would only distract from it."""


@dataclass(frozen=True, slots=True)
class Passage:
    source: str
    """Such as "turn 12, user", or a document's name."""
    text: str
    score: float = 0.0
    """From 0 to 1: about the share of the question that it covers, with rare words counting most."""


def find_passages(
    question: str,
    turns: Sequence[Turn],
    *,
    visible: str,
    documents: Sequence[Passage],
    limit: int,
    min_score: float,
    passage_tokens: int,
) -> list[Passage]:
    """The best first. Of equally good ones the later wins, since it may correct the earlier."""
    queries = _queries(question)
    if not queries or limit <= 0:
        return []
    pieces = [(d.source, d.text, 1.0) for d in documents] + _history_pieces(turns, passage_tokens)
    index = _Index([text for _, text, _ in pieces], queries[0])
    scores: dict[int, float] = {}
    for query in queries:
        for at, score in index.scores(query).items():
            scores[at] = max(scores.get(at, 0.0), score * pieces[at][2])
    found: list[Passage] = []
    for at in sorted(scores, key=lambda at: (-scores[at], -at))[:_CANDIDATES]:
        if len(found) == limit or scores[at] < max(min_score, found[0].score * _NEAR_BEST if found else 0):
            break
        passage = Passage(*pieces[at][:2])
        lines = index.matching_lines(passage.text)
        if not all(line in visible or any(line in other.text for other in found) for line in lines):
            found.append(replace(passage, score=round(scores[at], 3)))
    return found


def split_passages(text: str, passage_tokens: int) -> Iterator[str]:
    """Consecutive pieces of about that length, cut at the strongest break near the end of each."""
    at = 0
    while at < len(text):
        sample = text[at : at + passage_tokens * 2]
        bytes_per_char = 1 if sample.isascii() else len(sample.encode("utf-8", "replace")) / len(sample)
        end = at + max(8, int(passage_tokens * 3.7 / bytes_per_char))
        if end < len(text):
            for mark in _BREAKS:
                if (cut := text.rfind(mark, (at + end) // 2, end)) >= 0:
                    end = cut + len(mark)
                    break
        if piece := text[at:end].strip("\n").rstrip():
            yield piece
        at = end


def _queries(question: str) -> list[list[Term]]:
    """The whole message, then each sentence: one of several may be what refers back."""
    question = head_and_tail(question, _QUESTION_CHARS)
    terms = terms_of(question)
    if len(terms) > _MOST_TERMS:
        terms = terms[: _MOST_TERMS // 2] + terms[-_MOST_TERMS // 2 :]
    sentences = [[t for t in terms_of(part) if t in terms] for part in _SENTENCE_END.split(question)]
    return [terms, *[part for part in sentences if 1 < len(part) < len(terms)][-8:]] if terms else []


def _history_pieces(turns: Sequence[Turn], passage_tokens: int) -> list[tuple[str, str, float]]:
    """Source, text and weight. In a huge history, dialogue is searched before tools, and new before old."""
    texts = [text for turn in turns for text in _texts(turn)]
    kept: list[list[str]] = [[] for _ in texts]
    chars = passages = 0
    for at in sorted(range(len(texts)), key=lambda at: (-texts[at][2], -at)):
        if chars > _SEARCHED_CHARS or passages > _MOST_PASSAGES:
            break
        text = head_and_tail(texts[at][1], _TEXT_CHARS)
        kept[at] = list(split_passages(text, passage_tokens))
        chars, passages = chars + len(text), passages + len(kept[at])
    return [
        (source, piece, weight * (_QUESTION_WEIGHT if _only_asks(piece) else 1))
        for (source, _, weight), pieces in zip(texts, kept, strict=True)
        for piece in pieces
    ]


def _only_asks(text: str) -> bool:
    """An earlier question is worded like this one, but holds no answer."""
    return text.endswith(("?", "？")) and not _SENTENCE_END.search(text[:-1])


def _texts(turn: Turn) -> Iterator[tuple[str, str, float]]:
    yield f"turn {turn.number}, assistant", turn.prose, 1.0
    for step in turn.steps:
        tool = one_line(step.call.name, 60) if step.call else "a command"
        if step.call:
            yield f"turn {turn.number}, call of {tool}", _argument_text(step.call.arguments), _TOOL_WEIGHT
        if step.result and not step.result.cleared:
            yield f"turn {turn.number}, output of {tool}", step.result.text, _TOOL_WEIGHT
    yield f"turn {turn.number}, user", turn.user_text, 1.0


def _argument_text(arguments: str) -> str:
    if "\\" not in arguments or len(arguments) > _TEXT_CHARS:
        return arguments
    try:
        return "\n".join(strings_in(jsonio.loads(arguments)))
    except ValueError:
        return arguments


class _Index:
    """BM25 for one question. Searching the text for a few stems is far quicker than indexing every word."""

    def __init__(self, texts: Sequence[str], terms: Sequence[Term]) -> None:
        folded = [text.casefold() for text in texts]
        mean_chars = sum(map(len, folded)) / max(1, len(folded))
        self._count = len(folded)
        self._patterns = {term: term.pattern() for term in terms}
        self._hits: dict[Term, dict[int, float]] = {}
        for term, pattern in self._patterns.items():
            hits = self._hits[term] = {}
            stem = term.stem
            for at in [at for at, text in enumerate(folded) if stem in text]:
                if times := len(pattern.findall(folded[at])):
                    length = 1 - _LENGTH_EFFECT + _LENGTH_EFFECT * len(folded[at]) / mean_chars
                    hits[at] = times / (times + _SATURATION * length)

    def scores(self, query: Sequence[Term]) -> dict[int, float]:
        totals: dict[int, float] = {}
        possible = 0.0
        for term in query:
            hits = self._hits[term]
            weight = term.weight * self._rarity(max(1, len(hits)))
            possible += weight if hits else weight * _ABSENT_WEIGHT
            for at, strength in hits.items():
                totals[at] = totals.get(at, 0.0) + weight * strength
        # Covering all of a question that has only common words proves little.
        possible = max(possible, 1.3 * self._rarity(1))
        return {at: total / possible for at, total in totals.items()}

    def matching_lines(self, text: str) -> list[str]:
        lines = [line.strip() for line in text.split("\n")]
        return [line for line in lines if any(p.search(line.casefold()) for p in self._patterns.values())]

    def _rarity(self, passages: int) -> float:
        return math.log(1 + (max(self._count, 20) - passages + 0.5) / (passages + 0.5))
