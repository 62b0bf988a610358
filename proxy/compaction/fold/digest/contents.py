"""What is known of a file now, pieced together from every view of it and every edit to it."""

from collections import Counter
from collections.abc import Iterable

from proxy.compaction.fold.digest.fragments import Fragment
from proxy.text.lines import GAP

DISTINCT_CHARS = 16
"""A shorter line, such as a closing bracket, says nothing about where it stands."""
_MOST_LINES = 6000
_MOST_PIECES = 40


class FileContent:
    """Lines in the file's order as far as that is known. A gap stands wherever two may not be neighbours."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.fragments: list[Fragment] = []
        """For each line, what showed or wrote it last."""

    def learn(self, fragment: Fragment) -> None:
        if fragment.whole:
            self.lines, self.fragments = [], []
        if fragment.replaces:
            if not self._replace_exactly(fragment):
                self._place(fragment.replaces.split("\n"), fragment.text, fragment)
        else:
            for piece in fragment.text.split(f"\n{GAP}\n", _MOST_PIECES):
                if (piece := piece.strip("\n")) and not self._confirm(piece, fragment):
                    self._place(piece.split("\n"), piece, fragment)
        if len(self.lines) > _MOST_LINES:
            del self.lines[:-_MOST_LINES], self.fragments[:-_MOST_LINES]

    def _confirm(self, piece: str, fragment: Fragment) -> bool:
        """Most views show again what is known already."""
        text = "\n".join(["", *self.lines, ""])
        if (at := text.find(f"\n{piece}\n")) < 0:
            return False
        first, length = text.count("\n", 0, at), piece.count("\n") + 1
        self.fragments[first : first + length] = [fragment] * length
        return True

    def _replace_exactly(self, fragment: Fragment) -> bool:
        text, old = "\n".join(self.lines), fragment.replaces
        if text.count(old) != 1:
            return False
        at = text.index(old)
        first = text.count("\n", 0, at)
        end = first + old.count("\n") + 1
        region = "\n".join(self.lines[first:end]).replace(old, fragment.text, 1)
        self._splice(first, end, region.split("\n"), fragment)
        return True

    def _place(self, old: list[str], text: str, fragment: Fragment) -> None:
        """Put `text` where the lines `old` stand, or at the end if they are not known."""
        new = text.split("\n")
        anchors = self._anchors(old)
        span = self._span_of(old, anchors)
        if span is None:
            removed = set(old) - set(new) if fragment.replaces else set()
            self._forget(removed | {old[at] for at in anchors})
            self._splice(len(self.lines), len(self.lines), [GAP] * bool(self.lines) + new, fragment)
            return
        first, end, joins_before, joins_after = span
        self._splice(first, end, [GAP] * (not joins_before) + new + [GAP] * (not joins_after), fragment)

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

    def _splice(self, first: int, end: int, lines: list[str], fragment: Fragment) -> None:
        self.lines[first:end] = lines
        self.fragments[first:end] = [fragment] * len(lines)


def known_files(fragments: Iterable[Fragment]) -> dict[str, FileContent]:
    """Every file that these fragments show or change, by its path."""
    contents: dict[str, FileContent] = {}
    for fragment in fragments:
        if fragment.is_file:
            contents.setdefault(fragment.origin, FileContent()).learn(fragment)
    return {path: content for path, content in contents.items() if content.lines}
