"""Single sentences and lines that bear on what the user asked for, from texts that are not kept whole."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.compaction.fold.digest import tuning
from proxy.compaction.fold.digest.excerpts import Text
from proxy.compaction.fold.digest.relevance import relevance
from proxy.text.lines import one_line, rough_tokens, short_paths

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^\sa-z])|(?<=[。！？])|(?<=\}),\s*(?=\{)")
_CODE = re.compile(
    r"[{}(;,\[]\s*$|[^\s=]\s*:?=\s|^(?:return|if|for|import|from|def|class|assert)\b|\w\(\w*[.,)\"']"
)
_LEAST_CHARS, _MOST_CHARS, _NEXT_CHARS = 8, 400, 160
_MOST_SENTENCES = 12_000


@dataclass(frozen=True, slots=True)
class _Sentence:
    text: Text
    line: str
    words: str
    turn: int


class Passages:
    """Ranks the prose and data of one history. Code is left to the excerpts, where it is whole."""

    def __init__(self, texts: Sequence[Text], requests: Sequence[str]) -> None:
        found = [
            _Sentence(text, line, one_line(words, _MOST_CHARS), fragment.turn)
            for text in texts
            if not text.fragments[0].is_code
            for line, fragment in zip(map(str.strip, text.lines), text.fragments, strict=True)
            if len(line) >= _LEAST_CHARS and not fragment.by_agent
            if len(line) > _MOST_CHARS or not _CODE.search(line)
            for words in _SENTENCE_END.split(line)
            if words
        ]
        # In a huge history, the first turns have what was gathered early, and the last what is going on.
        found.sort(key=lambda one: one.turn)
        del found[_MOST_SENTENCES // 2 : -_MOST_SENTENCES // 2]
        self._sentences = list({one.words: one for one in found}.values())
        self._scores = relevance([one.words for one in self._sentences], requests)
        worthy = [at for at, score in enumerate(self._scores) if score >= tuning.LEAST_RELEVANCE]
        self._ranked = sorted(worthy, key=lambda at: (-self._scores[at], -at))

    def text(self, folded: int, visible: set[str], budget_tokens: float) -> str:
        """The best that fit, by source. If room is left, each has its next sentence, which often goes on."""
        chosen: dict[Text, dict[int, str]] = {}
        best = [at for at in self._ranked if self._sentences[at].turn < folded][: int(budget_tokens)]
        following = [at + 1 for at in best if at + 1 < len(self._sentences)]
        for at in [*best, *following]:
            one = self._sentences[at]
            taken = chosen.get(one.text, {})
            goes_on = at - 1 in taken and len(one.words) <= _NEXT_CHARS
            if (
                at in taken
                or one.line in visible
                or not (goes_on or self._scores[at] >= tuning.LEAST_RELEVANCE)
            ):
                continue
            cost = rough_tokens(one.words) + (1 if taken else rough_tokens(short_paths(one.text.origin)) + 6)
            if cost <= budget_tokens:
                budget_tokens -= cost
                chosen.setdefault(one.text, {})[at] = one.words
        lines = []
        for taken in sorted(chosen.values(), key=min):
            first = self._sentences[min(taken)]
            words = "".join(f"{' ' if at - 1 in taken else ' … '}{taken[at]}" for at in sorted(taken))
            lines.append(
                f"- {short_paths(first.text.origin)}, turn {first.turn}: {words.removeprefix(' … ')}"
            )
        return "\n".join(lines)
