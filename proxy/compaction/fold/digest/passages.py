"""Single sentences and lines that bear on what the user asked for, from texts that are not kept whole."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from proxy.compaction.fold.digest import tuning
from proxy.compaction.fold.digest.excerpts import Text
from proxy.compaction.fold.digest.relevance import relevance
from proxy.text.lines import one_line, rough_tokens, short_paths

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^\sa-z])|(?<=[。！？])|(?<=\}),\s*(?=\{)")
_CODE = re.compile(
    r"[{}(;,\[]\s*$|[^\s=]\s*:?=\s|^(?:return|if|for|import|from|def|class|assert)\b|\w\(\w*[.,)\"']"
)
_HEADING = re.compile(r"#{1,6} +\S.{0,120}")
_UNDERLINE = re.compile(r"={4,}|-{4,}")
_LEAST_CHARS, _MOST_CHARS, _NEXT_CHARS = 8, 400, 160
_MOST_SENTENCES = 12_000
_HEADING_WEIGHT = 3
"""A fair match about the right subject is to beat a good one about another."""


@dataclass(frozen=True, slots=True)
class _Sentence:
    text: Text
    line: str
    words: str
    turn: int
    heading: str
    """Of its section. That often names the subject, which the sentences then leave out."""


class Passages:
    """Ranks the prose and data of one history. Code is left to the excerpts, where it is whole."""

    def __init__(self, texts: Sequence[Text], requests: Sequence[str]) -> None:
        found = [one for text in texts if not text.fragments[0].is_code for one in _sentences(text)]
        # In a huge history, the first turns have what was gathered early, and the last what is going on.
        found.sort(key=lambda one: one.turn)
        del found[_MOST_SENTENCES // 2 : -_MOST_SENTENCES // 2]
        self._sentences = list({(one.heading, one.words): one for one in found}.values())
        self._scores = _scores(self._sentences, requests)
        worthy = [at for at, score in enumerate(self._scores) if score >= tuning.LEAST_RELEVANCE]
        self._ranked = sorted(worthy, key=lambda at: (-self._scores[at], -at))

    def text(self, folded: int, visible: set[str], budget_tokens: float) -> str:
        """The best that fit, by source. If room is left, each has its next sentence, which often goes on."""
        chosen: dict[tuple[Text, str], dict[int, str]] = {}
        best = [at for at in self._ranked if self._sentences[at].turn < folded][: int(budget_tokens)]
        following = [at + 1 for at in best if at + 1 < len(self._sentences)]
        for at in [*best, *following]:
            one = self._sentences[at]
            taken = chosen.get((one.text, one.heading), {})
            goes_on = at - 1 in taken and len(one.words) <= _NEXT_CHARS
            if (
                at in taken
                or one.line in visible
                or not (goes_on or self._scores[at] >= tuning.LEAST_RELEVANCE)
            ):
                continue
            cost = rough_tokens(one.words) + (1 if taken else rough_tokens(_source(one)) + 2)
            if cost <= budget_tokens:
                budget_tokens -= cost
                chosen.setdefault((one.text, one.heading), {})[at] = one.words
        lines = []
        for taken in sorted(chosen.values(), key=min):
            first = self._sentences[min(taken)]
            words = "".join(f"{' ' if at - 1 in taken else ' … '}{taken[at]}" for at in sorted(taken))
            lines.append(f"- {_source(first)}: {words.removeprefix(' … ')}")
        return "\n".join(lines)


def _sentences(text: Text) -> Iterator[_Sentence]:
    lines, heading = [line.strip() for line in text.lines], ""
    for line, below, fragment in zip(lines, [*lines[1:], ""], text.fragments, strict=False):
        if _HEADING.fullmatch(line) or (line and len(below) == len(line) and _UNDERLINE.fullmatch(below)):
            heading = line.lstrip("# ")
        elif len(line) >= _LEAST_CHARS and not fragment.by_agent:
            is_prose = len(line) > _MOST_CHARS or not _CODE.search(line)
            for words in filter(None, _SENTENCE_END.split(line) if is_prose else ()):
                yield _Sentence(text, line, one_line(words, _MOST_CHARS), fragment.turn, heading)


def _scores(sentences: Sequence[_Sentence], requests: Sequence[str]) -> list[float]:
    """Each sentence's relevance, raised by its heading's. A relevant heading brings its first sentence."""
    headings = list(dict.fromkeys(one.heading for one in sentences))
    of_heading = dict(zip(headings, relevance(headings, requests), strict=True))
    scores, before = [], ""
    for one, own in zip(sentences, relevance([one.words for one in sentences], requests), strict=True):
        bonus = _HEADING_WEIGHT * of_heading[one.heading]
        scores.append(max(own * (1 + bonus), min(bonus, tuning.LEAST_RELEVANCE) * (one.heading != before)))
        before = one.heading
    return scores


def _source(one: _Sentence) -> str:
    section = f', under "{one.heading}"' if one.heading else ""
    return f"{short_paths(one.text.origin)}, turn {one.turn}{section}"
