"""The searchable text of each history's folded turns. It grows by what is newly folded."""

from dataclasses import dataclass

from proxy.bounded import BoundedCache
from proxy.compaction import (
    Corpus,
    Prefix,
    begins_with,
    end_of,
    has_results,
    passages_of,
    prefix_of,
    result_hashes,
)
from proxy.history.history import History

_CACHE_BYTES = 2**27
_BYTES_PER_CHAR = 4  # the text twice, and its passages' objects
_MOST_CHARS = 24_000_000
"""Of a longer history, the earliest turns can be unfolded by their number only."""
_TURNS_TOGETHER = 500


@dataclass(frozen=True, slots=True)
class _Searchable:
    prefix: Prefix
    result_hashes: bytes
    corpora: list[Corpus]


class Corpora:
    """Remembers the passages of the histories that were searched lately."""

    def __init__(self) -> None:
        self._known: BoundedCache[tuple[str, int], _Searchable] = BoundedCache(_CACHE_BYTES)

    def of(self, history: History, end: int, passage_tokens: int) -> list[Corpus]:
        """The passages of the turns before `end`. Slow at first sight, so use a thread."""
        if end <= history.opening_end:
            return []
        prefix = prefix_of(history, end)
        corpora, first = list[Corpus](), 1
        if known := self._known.get((prefix.root, passage_tokens)):
            known_end = end_of(history, known.prefix)
            same = known_end <= end and begins_with(history, known.prefix)
            if same and has_results(history, known_end, known.result_hashes):
                if known_end == end:
                    return known.corpora
                corpora, first = list(known.corpora), history.turns_before(known_end) + 1
        stop = history.turns_before(end) + 1
        for start in range(first, stop, _TURNS_TOGETHER):
            turns = history.turns(start, min(stop, start + _TURNS_TOGETHER))
            corpora.append(Corpus(passages_of(turns, passage_tokens)))
        while (chars := sum(corpus.chars for corpus in corpora)) > _MOST_CHARS and len(corpora) > 1:
            del corpora[0]
        searchable = _Searchable(prefix, result_hashes(history, end), corpora)
        self._known.put((prefix.root, passage_tokens), searchable, _BYTES_PER_CHAR * chars + 1000)
        return corpora
