"""The files and outputs that a checkpoint can quote, in blocks that are shown whole or not at all."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

from proxy.compaction.files import DISTINCT_CHARS, KnownFile, Sighting, listing
from proxy.compaction.outline import IN_LINE_CHARS, call_words
from proxy.compaction.packer import Packer
from proxy.history.actions import Action
from proxy.history.sources import Source
from proxy.text import GAP, one_line

_TITLE_CHARS = 200

Span = tuple[int, int]

_LEAST_CHARS = 240
"""Shorter neighbours, such as imports and constants, go together."""
_WHOLE_CHARS = 3000
"""A longer class or block is cut between its members."""
_MOST_LEVELS = 3
_CONTINUES = re.compile(r"\s*(?:[)\]}]|(?:else|elif|except|finally|catch|end)\b|</)")
_ENDS = re.compile(r"\s*+(?:[)\]}][)\]};,]*|end|</\w+>)?\s*$")


@dataclass(eq=False)
class Excerpt:
    """A file as it is now, or one output."""

    title: str
    lines: Sequence[str]
    turn: int
    """When it was last seen."""
    path: str = ""
    sightings: Sequence[Sighting] = ()
    is_gathered: bool = False
    """It is shown whole or not at all."""

    @cached_property
    def blocks(self) -> list["Block"]:
        spans = [(0, len(self.lines))] if self.is_gathered else definitions(self.lines)
        return [Block(self, first, end) for first, end in spans]


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """A definition, a section or a stretch of an excerpt."""

    excerpt: Excerpt
    first: int
    end: int

    @property
    def lines(self) -> Sequence[str]:
        return self.excerpt.lines[self.first : self.end]

    @property
    def turn(self) -> int:
        """When any of it was last seen or changed."""
        sightings = self.excerpt.sightings[self.first : self.end]
        return max((seen.turn for seen in sightings), default=self.excerpt.turn)

    @property
    def is_written(self) -> bool:
        """Whether the agent has written any of it."""
        return any(seen.is_edit for seen in self.excerpt.sightings[self.first : self.end])

    def adds_to(self, visible: set[str]) -> bool:
        bare = [line for line in map(str.strip, self.lines) if line]
        telling = [line for line in bare if len(line) >= DISTINCT_CHARS]
        return not visible.issuperset(telling if telling and not self.excerpt.is_gathered else bare)


def file_excerpt(path: str, known: KnownFile) -> Excerpt:
    title = f"{one_line(path, 500)}, as of turn {known.last_turn}"
    if known.doubted_turn:
        title = f"{one_line(path, 500)}, as it was before the command of turn {known.doubted_turn}"
    return Excerpt(title, known.lines, known.last_turn, path, known.sightings)


def output_excerpt(action: Action) -> Excerpt | None:
    """A step's output, unless its line in the outline or a file's excerpt says it all."""
    output, files = action.outcome.output, action.files
    is_receipt = action.is_bookkeeping or (files.edits and not action.call.command)
    if action.source is not Source.OUTPUT or files.printed or is_receipt or len(output) <= IN_LINE_CHARS:
        return None
    title = f"The output of turn {action.turn}: {one_line(call_words(action), _TITLE_CHARS)}"
    text = output if action.gathers else listing(output, is_file=False)
    return Excerpt(title, text.split("\n"), action.turn, is_gathered=action.gathers)


def blocks_of(excerpts: Iterable[Excerpt]) -> list[Block]:
    """The blocks of each excerpt in turn, the last seen first."""
    return [block for excerpt in excerpts for block in sorted(excerpt.blocks, key=lambda block: -block.turn)]


def offer_blocks(packer: Packer, blocks: Iterable[Block], visible: set[str], up_to_tokens: float) -> None:
    """Offer each block that shows something new. An excerpt's title is paid for with its first block."""
    for block in blocks:
        if packer.used_tokens >= up_to_tokens:
            return
        if block not in packer and block.adds_to(visible):
            excerpt = block.excerpt
            title_tokens = 0 if excerpt in packer else len(excerpt.title)  # at most
            if packer.offer(block, "\n".join(block.lines), up_to_tokens - title_tokens // 3, extra_tokens=1):
                packer.offer(excerpt, f"=== {excerpt.title}", float("inf"), extra_tokens=3)
                if not excerpt.path:  # runs of one command mostly repeat each other
                    visible.update(map(str.strip, block.lines))


def excerpts_text(excerpts: Iterable[Excerpt], packer: Packer) -> str:
    """What the packer holds of these excerpts, the last seen last."""
    held = sorted((excerpt for excerpt in excerpts if excerpt in packer), key=lambda excerpt: excerpt.turn)
    return "\n\n".join("\n".join([packer.text(excerpt), *_held_lines(excerpt, packer)]) for excerpt in held)


def _held_lines(excerpt: Excerpt, packer: Packer) -> Iterator[str]:
    held = {at for block in excerpt.blocks if block in packer for at in range(block.first, block.end)}
    for is_held, run in groupby(range(len(excerpt.lines)), held.__contains__):
        lines = [excerpt.lines[at] for at in run]
        if is_held:
            yield from lines
        elif any(map(str.strip, lines)):
            yield GAP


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
