"""What is known of each file now, pieced together from every view of it and every edit to it.

Lines stand in the file's order as far as that is known, with a gap wherever two may not be neighbours. Where
a view contradicts what was known, the view wins, and whatever it puts in doubt is dropped.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from proxy.history.actions import Action
from proxy.history.file_use import Edit
from proxy.history.outcomes import CLEARED
from proxy.history.sources import Source
from proxy.text import GAP

DISTINCT_CHARS = 16
"""A shorter line, such as a closing bracket, says nothing about where it stands."""
_MOST_LINES, _MOST_PIECES = 6000, 40
"""Of one file, and of one view. They bound the time that an edit takes."""
_FRAME_LINES = 6  # that a tool may put around a numbered file
_LINE_NUMBER = re.compile(r"\n {0,8}L?(\d{1,7})(?:[\t→]|: ?| ?\| ?|-(?!\d))")
_MOVES_THE_TREE = re.compile(
    r"\bgit (?:checkout|switch|restore|reset|revert|pull|merge|rebase|stash|cherry-pick|apply|am)\b"
    r"(?! -[bc] \S+ *(?:$|[;&|]))"
)


class Sighting(NamedTuple):
    """What last showed or wrote a line."""

    turn: int
    part: str = ""
    """The words by which a view asked for its part of the file."""
    is_edit: bool = False


class KnownFile:
    """One file's lines, as far as they are known."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.sightings: list[Sighting] = []
        self.last_turn = 0
        """When it was last read or changed."""
        self.doubted_turn = 0
        """When a command may have changed it unseen, if one has since it was last read."""

    def view(self, text: str, turn: int, part: str) -> None:
        """Take in what a tool showed of it: all of it, unless the call asked for a part."""
        seen = Sighting(turn, part)
        pieces = [piece.strip("\n") for piece in text.split(f"\n{GAP}\n", _MOST_PIECES)]
        new = [piece for piece in pieces if piece and not (part and self._confirm(piece, seen))]
        if not part or (new and self.doubted_turn):
            self._clear()
            new = list(filter(None, pieces))
        for piece in new:
            self._place(piece.split("\n"), piece, seen)
        # What the same request showed before, and does not show now, has changed or moved.
        self.lines = [
            GAP if earlier.part == part and earlier.turn < turn and not earlier.is_edit else line
            for line, earlier in zip(self.lines, self.sightings, strict=True)
        ]
        self.last_turn = turn

    def edit(self, edit: Edit, turn: int) -> None:
        seen, self.last_turn = Sighting(turn, is_edit=True), turn
        if edit.whole:
            self._clear()
        if edit.before:
            if not self._replace_exactly(edit, seen):
                self._place(edit.before.split("\n"), edit.after, seen)
        elif edit.after:
            self._place(edit.after.split("\n"), edit.after.strip("\n"), seen)
        elif not edit.whole:
            self.doubted_turn = turn

    def _clear(self) -> None:
        self.lines, self.sightings, self.doubted_turn = [], [], 0

    def _confirm(self, piece: str, seen: Sighting) -> bool:
        """Note a view that only shows again what is known, as most do."""
        text = "\n".join(["", *self.lines, ""])
        if (at := text.find(f"\n{piece}\n")) < 0:
            return False
        first, length = text.count("\n", 0, at), piece.count("\n") + 1
        self.sightings[first : first + length] = [seen] * length
        return True

    def _replace_exactly(self, edit: Edit, seen: Sighting) -> bool:
        text, old = "\n".join(self.lines), edit.before
        if not (times := text.count(old)) or (times > 1 and not edit.everywhere):
            return False
        first, end = (
            text.count("\n", 0, text.index(old)),
            text.count("\n", 0, text.rindex(old) + len(old)) + 1,
        )
        self._splice(first, end, "\n".join(self.lines[first:end]).replace(old, edit.after).split("\n"), seen)
        return True

    def _place(self, old: list[str], text: str, seen: Sighting) -> None:
        """Put `text` where the lines `old` stand, or at the end if they are not known."""
        new, anchors = text.split("\n"), self._anchors(old)
        if span := self._span_of(old, anchors):
            first, end, joins_before, joins_after = span
            before, after = ([] if joins else [GAP] for joins in (joins_before, joins_after))
            self._splice(first, end, [*before, *new, *after], seen)
            return
        outdated = {old[at] for at in anchors} | (set(old) - set(new))
        outdated = {line for line in outdated if len(line.strip()) >= DISTINCT_CHARS}
        self.lines = [GAP if line in outdated else line for line in self.lines]
        self._splice(len(self.lines), len(self.lines), [GAP, *new] if self.lines else new, seen)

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

    def _splice(self, first: int, end: int, lines: list[str], seen: Sighting) -> None:
        self.lines[first:end], self.sightings[first:end] = lines, [seen] * len(lines)
        del self.lines[:-_MOST_LINES], self.sightings[:-_MOST_LINES]


def known_files(actions: Iterable[Action]) -> dict[str, KnownFile]:
    """Every file of which these actions leave some text known. They must be `located`."""
    files: defaultdict[str, KnownFile] = defaultdict(KnownFile)
    for action in actions:
        use, outcome = action.files, action.outcome
        if _MOVES_THE_TREE.search(action.call.command, 0, 2000) and outcome.ran:
            for known in files.values():
                known.doubted_turn = action.turn
        for edit in use.edits:
            files[edit.path].edit(edit, action.turn)
        if action.source is Source.NOTE or outcome.gist == CLEARED:
            if use.printed in files:
                files[use.printed].last_turn = action.turn
        elif use.printed:
            files[use.printed].view(listing(outcome.output, is_file=True), action.turn, use.part)
        elif use.edits and not action.call.command and _LINE_NUMBER.search(outcome.output, 0, 1000):
            # After a line of its own, the tool shows the edited region.
            region = listing(outcome.output.partition("\n")[2], is_file=True)
            files[use.edits[0].path].view(region, action.turn, f"the edit of turn {action.turn}")
    return {path: known for path, known in files.items() if known.lines}


def listing(text: str, *, is_file: bool) -> str:
    """An output without its line numbers, and with a gap where they jump.

    Numbers go stale with the next edit, and would cost a fifth of the text.
    """
    before, *parts = _LINE_NUMBER.split(f"\n{text}")
    numbers, lines, length = list(map(int, parts[::2])), parts[1::2], text.count("\n")
    is_framed = length - len(numbers) <= _FRAME_LINES and (not before or before.endswith(">"))
    is_short_file = is_file and numbers[:1] == [1] and is_framed
    if not is_short_file and (len(numbers) < 2 or len(numbers) * 2 <= length):
        return text
    for at in range(1, len(numbers)):
        if numbers[at] != numbers[at - 1] + 1:
            lines[at - 1] = lines[at - 1].removesuffix("\n--") + f"\n{GAP}"
    if is_file:  # what stands around the numbered lines is the tool's own note
        before, lines[-1] = "", lines[-1].partition("\n")[0]
    return "\n".join([before, *lines])[1:]


def lines_in(texts: Iterable[str]) -> set[str]:
    """The lines that these texts show, without numbers and indentation."""
    return {line.strip() for text in texts for line in _LINE_NUMBER.sub("\n", f"\n{text}").split("\n")}
