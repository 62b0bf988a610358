"""Cut a text into its definitions, sections or paragraphs, in any language, by its indentation."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from proxy.text.lines import GAP

Span = tuple[int, int]

_LEAST_CHARS = 240
"""Shorter neighbours, such as imports and constants, go together."""
_WHOLE_CHARS = 3000
"""A longer class or block is cut between its members."""
_MOST_LEVELS = 3
_CONTINUES = re.compile(r"\s*(?:[)\]}]|(?:else|elif|except|finally|catch|end)\b|</)")
_ENDS = re.compile(r"\s*+(?:[)\]}][)\]};,]*|end|</\w+>)?\s*$")


def definitions(lines: Sequence[str]) -> list[Span]:
    """Spans that cover the lines, gaps apart."""
    gaps = [-1, *(at for at, line in enumerate(lines) if line == GAP), len(lines)]
    return [span for before, after in pairwise(gaps) for span in _cut(lines, before + 1, after, _MOST_LEVELS)]


def _cut(lines: Sequence[str], first: int, end: int, levels: int, depth: int = -1) -> Iterator[Span]:
    """Cut before each line of the least indentation beyond `depth` that follows a blank or a closing line."""
    starts = {
        at: indentation
        for at in range(first + 1, end)
        if (bare := lines[at].lstrip())
        and (indentation := len(lines[at]) - len(bare)) > depth
        and (not levels or (_ENDS.match(lines[at - 1]) and not _CONTINUES.match(bare)))
    }
    depth = min(starts.values(), default=depth)
    cuts = [at for at, indentation in starts.items() if indentation == depth or not levels]
    start, chars = first, 0
    for before, at in pairwise([first, *cuts, end]):
        chars += sum(map(len, lines[before:at]))
        if at > start and (at == end or chars >= (_LEAST_CHARS if levels else _WHOLE_CHARS // 2)):
            if chars > _WHOLE_CHARS and levels:
                yield from _cut(lines, start, at, levels - 1, depth if levels > 1 else -1)
            else:
                yield start, at
            start, chars = at, 0
