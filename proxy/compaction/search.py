"""Search folded turns and documents for the passages that best answer a question."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from proxy import jsonio
from proxy.compaction.terms import Term, terms_of
from proxy.history.history import History
from proxy.history.sources import Source
from proxy.history.turn import Turn
from proxy.text import GAP, head_and_tail, one_line, strings_in

_QUESTION_CHARS = 1500
_MOST_TERMS = 48
_TEXT_CHARS = 2_000_000
_MOST_CHARS = 24_000_000
"""Of a longer history, the earliest turns can be unfolded by their number only."""
_TURNS_TOGETHER = 200
_MOST_HITS = 500
"""Of a common word, only the latest passages are scored. It says too little to be worth a longer search."""
_CANDIDATES = 200
_SENTENCE_END = re.compile(r"[.?!]\s|[\n。？！]")
_HEADING = re.compile(r"(?m)^#{1,6} +\S.{0,120}$(?=\n\n|\Z)")
"""A comment in a script has no blank line after it."""
_CODE_FILE = re.compile(
    r"\.(?:[cm]?[jt]sx?|pyi?|go|rs|c|cc|[ch]pp|h|cs|java|kt|scala|swift|rb|php|lua|exs?|dart|vue|svelte|s?css|sh)$"
)
_BREAKS = ("\n\n", "\n", "。", ". ", "，", " ")
# BM25's two constants. Repeating a word counts for little: a fact is usually said once.
_SATURATION = 0.4
_LENGTH_EFFECT = 0.5
_ABSENT_WEIGHT = 0.3
"""A word that is nowhere in the history is more often a paraphrase than a sign of another subject."""
_TOOL_WEIGHT = 0.85
_CODE_WEIGHT = 0.45
"""A stretch of code as it once was may be stale, and the agent can read the file."""
_QUESTION_WEIGHT = 0.8
_NEAR_BEST = 0.6
"""A passage far behind the best one would only distract from it."""
_NEIGHBOUR_SHARE = 0.5
"""In dialogue an answer seldom repeats the words of its question, so a passage gains from those beside it."""


@dataclass(frozen=True, slots=True)
class Passage:
    """A piece of a turn or a document."""

    source: str
    """Such as "turn 12, user", or a document's name."""
    text: str
    score: float = 1.0
    """What a match in it is worth. In a result, about the share of the question that it covers."""
    place: tuple[int, int] = (0, 0)
    """In a result, its corpus and its position there."""


class Corpus:
    """Passages in one string, so that a word is found in all of them by one scan. It never changes."""

    def __init__(self, passages: Iterable[Passage]) -> None:
        self.passages = list(passages)
        folded = [passage.text.casefold() for passage in self.passages]
        self._starts = list(accumulate((len(text) + 1 for text in folded), initial=0))
        self._text = "\n".join(folded)
        self.chars = len(self._text)

    def hits(self, term: Term, most: int) -> tuple[dict[int, int], int]:
        """How often the term is in each of the last passages that have it, and where the search ended."""
        found: dict[int, int] = {}
        pattern, end = term.pattern(), self.chars
        while len(found) < most and (at := self._text.rfind(term.stem, 0, end)) >= 0:
            index = bisect_right(self._starts, at) - 1
            end = self._starts[index]
            if times := len(pattern.findall(self._text, end, self._starts[index + 1])):
                found[index] = times
        return found, min(found) if len(found) == most else 0


Corpora = dict[tuple[int, int, int], Corpus]
"""The passages of stretches of turns: by the first turn, the turn after the last, and a passage's tokens."""


def folded_corpora(history: History, end: int, passage_tokens: int, known: Corpora) -> list[Corpus]:
    """The passages of the turns before `end`, in order. `known` keeps them for the next search."""
    stop, chars, wanted = history.turns_before(end) + 1, 0, Corpora()
    for first in reversed(range(1, stop, _TURNS_TOGETHER)):
        key = (first, min(stop, first + _TURNS_TOGETHER), passage_tokens)
        corpus = known.get(key) or Corpus(passages_of(history.turns(*key[:2]), passage_tokens))
        if wanted and (chars := chars + corpus.chars) > _MOST_CHARS:
            break
        wanted[key] = corpus
    known.clear()
    known.update(wanted)
    return list(reversed(wanted.values()))


def find_passages(
    question: str,
    corpora: Sequence[Corpus],
    *,
    visible: str,
    limit: int,
    min_score: float,
    widely: bool = False,
) -> list[Passage]:
    """The best first, by BM25. Of equally good ones the later wins, since it may correct the earlier.

    `widely` is for dialogue: it also takes weaker matches, and the neighbours of good ones.
    """
    queries = _queries(question)
    if not queries or limit <= 0:
        return []
    matches = _Matches(corpora, queries[0])
    scores: dict[_Place, float] = {}
    for query in queries:
        for (corpus, at), score in matches.scores(query).items():
            scores[corpus, at] = max(
                scores.get((corpus, at), 0.0), score * corpora[corpus].passages[at].score
            )
    if widely:
        scores = _with_neighbours(scores, corpora)
    found: list[Passage] = []
    for score, (corpus, at) in sorted(((s, place) for place, s in scores.items()), reverse=True)[
        :_CANDIDATES
    ]:
        is_far_behind = found and not widely and score < found[0].score * _NEAR_BEST
        if len(found) == limit or score < min_score or is_far_behind:
            break
        passage = corpora[corpus].passages[at]
        lines = [passage.text] if widely else matches.matching_lines(passage.text)
        if not all(line in visible or any(line in other.text for other in found) for line in lines):
            found.append(replace(passage, score=round(min(1, score), 3), place=(corpus, at)))
    return found


def _with_neighbours(scores: dict["_Place", float], corpora: Sequence[Corpus]) -> dict["_Place", float]:
    places = {(corpus, near) for corpus, at in scores for near in (at - 1, at, at + 1)}
    return {
        (corpus, at): scores.get((corpus, at), 0)
        + _NEIGHBOUR_SHARE * max(scores.get((corpus, at - 1), 0), scores.get((corpus, at + 1), 0))
        for corpus, at in places
        if 0 <= at < len(corpora[corpus].passages)
    }


def find_phrase(phrase: str, corpora: Sequence[Corpus], *, visible: str, limit: int) -> list[Passage]:
    """The latest passages that hold these very words, and that are not in view."""
    term, found = Term(phrase.casefold().strip()), list[Passage]()
    for corpus in reversed(corpora):
        passages = (corpus.passages[at] for at in corpus.hits(term, _CANDIDATES)[0])
        found += [replace(passage, score=1.0) for passage in passages if passage.text not in visible]
    return found[:limit]


def passages_of(turns: Iterable[Turn], passage_tokens: int) -> Iterator[Passage]:
    for turn in turns:
        for source, text, weight in _texts(turn):
            pieces = split_passages(head_and_tail(text, _TEXT_CHARS), passage_tokens)
            for piece in pieces if weight == _CODE_WEIGHT else with_headings(pieces):
                yield Passage(source, piece, weight * (_QUESTION_WEIGHT if _only_asks(piece) else 1))


def with_headings(pieces: Iterable[str]) -> Iterator[str]:
    """Each piece under its section's heading, which often names the subject that the piece leaves out."""
    heading = ""
    for piece in pieces:
        yield f"{heading}\n{GAP}\n{piece}" if heading and not _HEADING.match(piece) else piece
        heading = [heading, *_HEADING.findall(piece)][-1]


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


def _only_asks(text: str) -> bool:
    """An earlier question is worded like this one, but holds no answer."""
    return text.endswith(("?", "？")) and not _SENTENCE_END.search(text[:-1])


def _texts(turn: Turn) -> Iterator[tuple[str, str, float]]:
    yield f"turn {turn.number}, assistant", turn.prose, 1.0
    for step, action in zip(turn.steps, turn.actions, strict=True):
        paths = [*action.files.read, *(edit.path for edit in action.files.edits)]
        weight = _CODE_WEIGHT if any(map(_CODE_FILE.search, paths)) else _TOOL_WEIGHT
        tool = one_line(step.call.name, 60) if step.call else "a command"
        if step.call and action.files.edits and not action.call.command:
            # Not what an edit took out, which would pass for the file's text.
            for edit in action.files.edits:
                yield f"turn {turn.number}, written to {one_line(edit.path, 200)}", edit.after, weight
        elif step.call:
            yield f"turn {turn.number}, call of {tool}", _argument_text(step.call.arguments), weight
        if step.result and not step.result.cleared and step.source is not Source.USER:
            yield f"turn {turn.number}, output of {tool}", step.output, weight
    for added in turn.segments:
        if added.source is not Source.USER and not added.tool:
            yield f"turn {turn.number}, {added.origin or 'added by the client'}", added.text, _TOOL_WEIGHT
    yield f"turn {turn.number}, user", turn.user_text, 1.0


def _argument_text(arguments: str) -> str:
    if "\\" not in arguments or len(arguments) > _TEXT_CHARS:
        return arguments
    try:
        return "\n".join(strings_in(jsonio.loads(arguments)))
    except ValueError:
        return arguments


_Place = tuple[int, int]
"""A corpus, and a passage in it."""


class _Matches:
    """Where the terms of one question occur. Scanning for a few stems beats indexing every word."""

    def __init__(self, corpora: Sequence[Corpus], terms: Sequence[Term]) -> None:
        self._count = sum(len(corpus.passages) for corpus in corpora)
        mean_chars = sum(corpus.chars for corpus in corpora) / max(1, self._count)
        self._patterns = [term.pattern() for term in terms]
        self._hits: dict[Term, dict[_Place, float]] = {}
        self._frequency: dict[Term, float] = {}
        for term in terms:
            hits = self._hits[term] = {}
            searched = 0
            for number, corpus in reversed(list(enumerate(corpora))):
                if len(hits) == _MOST_HITS:
                    break
                found, first = corpus.hits(term, _MOST_HITS - len(hits))
                searched += len(corpus.passages) - first
                for at, times in found.items():
                    length = 1 - _LENGTH_EFFECT + _LENGTH_EFFECT * len(corpus.passages[at].text) / mean_chars
                    hits[number, at] = times / (times + _SATURATION * length)
            self._frequency[term] = max(1, len(hits) * self._count / max(1, searched))

    def scores(self, query: Sequence[Term]) -> dict[_Place, float]:
        totals: dict[_Place, float] = {}
        possible = 0.0
        for term in query:
            hits = self._hits[term]
            weight = term.weight * self._rarity(self._frequency[term])
            possible += weight if hits else 0 if term.doubtful else weight * _ABSENT_WEIGHT
            for at, strength in hits.items():
                totals[at] = totals.get(at, 0.0) + weight * strength
        # Covering all of a question that has only common words proves little.
        possible = max(possible, 1.3 * self._rarity(1))
        return {at: total / possible for at, total in totals.items()}

    def matching_lines(self, text: str) -> list[str]:
        lines = [line.strip() for line in text.split("\n")]
        return [line for line in lines if any(p.search(line.casefold()) for p in self._patterns)]

    def _rarity(self, passages: float) -> float:
        return math.log(1 + (max(self._count, 20) - passages + 0.5) / (passages + 0.5))
