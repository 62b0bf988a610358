"""What is known of a file now, pieced together from every view of it and every edit to it."""

from collections import Counter

from proxy.compaction.fold.digest.sources import Source
from proxy.text.lines import GAP

DISTINCT_CHARS = 16
"""A shorter line, such as a closing bracket, says nothing about where it stands."""
_MOST_LINES = 6000
_MOST_PIECES = 40


class Content:
    """Lines in the file's order as far as that is known. A gap stands wherever two may not be neighbours."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.sources: list[Source] = []
        """For each line, what showed or wrote it last."""

    def learn(self, source: Source) -> None:
        if source.whole:
            self.lines, self.sources = [], []
        if source.replaces:
            if not self._replace_exactly(source):
                self._place(source.replaces.split("\n"), source.text, source)
        else:
            for piece in source.text.split(f"\n{GAP}\n", _MOST_PIECES):
                if (piece := piece.strip("\n")) and not self._confirm(piece, source):
                    self._place(piece.split("\n"), piece, source)
        if len(self.lines) > _MOST_LINES:
            del self.lines[:-_MOST_LINES], self.sources[:-_MOST_LINES]

    def _confirm(self, piece: str, source: Source) -> bool:
        """Most views show again what is known already."""
        text = "\n".join(["", *self.lines, ""])
        if (at := text.find(f"\n{piece}\n")) < 0:
            return False
        first, length = text.count("\n", 0, at), piece.count("\n") + 1
        self.sources[first : first + length] = [source] * length
        return True

    def _replace_exactly(self, source: Source) -> bool:
        text, old = "\n".join(self.lines), source.replaces
        if text.count(old) != 1:
            return False
        at = text.index(old)
        first = text.count("\n", 0, at)
        end = first + old.count("\n") + 1
        region = "\n".join(self.lines[first:end]).replace(old, source.text, 1)
        self._splice(first, end, region.split("\n"), source)
        return True

    def _place(self, old: list[str], text: str, source: Source) -> None:
        """Put `text` where the lines `old` stand, or at the end if they are not known."""
        new = text.split("\n")
        anchors = self._anchors(old)
        span = self._span_of(old, anchors)
        if span is None:
            removed = set(old) - set(new) if source.replaces else set()
            self._forget(removed | {old[at] for at in anchors})
            self._splice(len(self.lines), len(self.lines), [GAP] * bool(self.lines) + new, source)
            return
        first, end, joins_before, joins_after = span
        self._splice(first, end, [GAP] * (not joins_before) + new + [GAP] * (not joins_after), source)

    def _anchors(self, old: list[str]) -> list[int]:
        """The positions in `old` of the lines that occur exactly once both there and here."""
        here, there = Counter(self.lines), Counter(old)
        return [
            at
            for at, line in enumerate(old)
            if here.get(line) == 1 and there[line] == 1 and len(line.strip()) >= DISTINCT_CHARS
        ]

    def _span_of(self, old: list[str], anchors: list[int]) -> tuple[int, int, bool, bool] | None:
        """The known lines that `old` overlaps, and whether the overlap reaches its start and its end."""
        if len(anchors) < 2:
            return None
        top, bottom = anchors[0], anchors[-1]
        first, last = self.lines.index(old[top]), self.lines.index(old[bottom])
        if not 0 < last - first <= 2 * (bottom - top) + 20:
            return None
        while top and first and old[top - 1] == self.lines[first - 1]:
            top, first = top - 1, first - 1
        while bottom + 1 < len(old) and self.lines[last + 1 : last + 2] == [old[bottom + 1]]:
            bottom, last = bottom + 1, last + 1
        return first, last + 1, top == 0, bottom + 1 == len(old)

    def _forget(self, removed: set[str]) -> None:
        gone = {line for line in removed if len(line.strip()) >= DISTINCT_CHARS}
        if not gone.isdisjoint(self.lines):
            self.lines = [GAP if line in gone else line for line in self.lines]

    def _splice(self, first: int, end: int, lines: list[str], source: Source) -> None:
        self.lines[first:end] = lines
        self.sources[first:end] = [source] * len(lines)
