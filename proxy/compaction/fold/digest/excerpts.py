"""The lines still in use: stretches of files and messages, ranked by how likely each is needed again."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from proxy.compaction.fold.digest import layout
from proxy.compaction.fold.digest.contents import DISTINCT_CHARS, FileContent
from proxy.compaction.fold.digest.fragments import Fragment, Kind, without_line_numbers
from proxy.compaction.fold.digest.words import plain_words
from proxy.store.records import Excerpt
from proxy.text.lines import GAP, rough_tokens

_MOST_FRAGMENTS = 3000
_MOST_LINES = 60_000
_PARAGRAPH_CHARS = 120
_STRETCH_CHARS = 320
_LINE_CHARS = 1200
_REPEATED_CHARS = 80
"""Up to this much is repeated rather than break an excerpt with a gap."""
_KIND_WEIGHTS = {Kind.USER: 4.0, Kind.OUTPUT: 0.6}
_WHOLE_FILE_WEIGHT = 2.5
"""Plans and scripts that the agent wrote in one piece are what it most often copies from."""
_TOPIC_FRAGMENTS = 8
_TOPIC_CHARS = 3000


@dataclass(slots=True, eq=False)
class _Text:
    """A file as it is now, or one message."""

    origin: str
    lines: list[str]
    fragments: list[Fragment]
    weight: float


@dataclass(slots=True)
class _Stretch:
    text: _Text
    first: int
    end: int
    distinct: list[str]
    score: float


class Excerpts:
    def __init__(self, fragments: Sequence[Fragment], attention: Mapping[str, float]) -> None:
        """`attention` says how much the agent and the user have lately mentioned each name."""
        fragments = _latest(fragments)
        self._typed: Counter[str] = Counter()
        for fragment in fragments:
            if fragment.by_agent:
                self._typed.update(set(map(str.strip, fragment.text.split("\n"))))
        self._topic = _topic(fragments)
        files = _files(fragments, attention)
        current = {line.strip() for text in files for line in text.lines}
        removed = {line.strip() for fragment in fragments for line in fragment.replaces.split("\n")}
        self._superseded = {line for line in removed - current if len(line) >= DISTINCT_CHARS}
        stretches = [
            s for text in [*files, *_messages(fragments, self._typed)] for s in self._stretches(text)
        ]
        self._ranked = sorted(stretches, key=lambda stretch: -stretch.score)

    def section(self, folded: int, visible: set[str], budget_tokens: float) -> layout.Section[Excerpt]:
        """The best stretches that fit, in order and under their titles."""
        shown = visible | self._superseded
        chosen: dict[_Text, set[int]] = {}
        for stretch in self._ranked:
            if budget_tokens < 15:
                break
            if shown.issuperset(stretch.distinct):
                continue
            text = stretch.text
            wanted = self._wanted(stretch, folded, shown)
            cost = rough_tokens("\n".join([_clipped(text.lines[at]) for at in wanted])) + 2
            cost += 0 if text in chosen else rough_tokens(text.origin) + 6
            if wanted and cost <= budget_tokens:
                budget_tokens -= cost
                chosen.setdefault(text, set()).update(wanted)
                shown.update(text.lines[at].strip() for at in wanted)
        excerpts = [_excerpt(text, sorted(positions)) for text, positions in chosen.items()]
        excerpts.sort(key=lambda pair: pair[0].turn)
        return layout.Section(
            [item for item, _ in excerpts], [line for _, lines in excerpts for line in lines]
        )

    def _stretches(self, text: _Text) -> list[_Stretch]:
        bare = [line.strip() for line in text.lines]
        stretches = []
        for first, end in _bounds(bare):
            if distinct := [line for line in bare[first:end] if len(line) >= DISTINCT_CHARS]:
                fragment = min(text.fragments[first:end], key=lambda fragment: fragment.age_tokens)
                stretches.append(
                    _Stretch(text, first, end, distinct, text.weight * self._score(distinct, fragment))
                )
        # What stands beside a region in use is likely to be touched next, and makes it readable.
        own = [stretch.score for stretch in stretches]
        for at, stretch in enumerate(stretches):
            stretch.score += (max(own[max(0, at - 1) : at + 2]) - own[at]) / 2
        return stretches

    def _score(self, distinct: list[str], fragment: Fragment) -> float:
        """Recent lines that the agent typed or is talking about come first. Long ones are seldom repeated."""
        times_typed = sum([self._typed.get(line, 0) for line in distinct]) / len(distinct)
        line_chars = max(40, sum(map(len, distinct)) / len(distinct))
        score = math.sqrt((1 + times_typed) / (4000 + fragment.age_tokens) / line_chars)
        topical = len(self._topic.intersection(plain_words(" ".join(distinct))))
        return score * math.pow(1 + topical, 0.25) * (_WHOLE_FILE_WEIGHT if fragment.whole else 1)

    def _wanted(self, stretch: _Stretch, folded: int, shown: set[str]) -> list[int]:
        """Its positions, without what is superseded and without longer runs that the model sees elsewhere."""
        lines, fragments = stretch.text.lines, stretch.text.fragments

        def is_new(at: int) -> bool | None:
            line = lines[at].strip()
            if fragments[at].turn >= folded or line in self._superseded:
                return None
            return len(line) >= DISTINCT_CHARS and line not in shown

        wanted: list[int] = []
        any_new = False
        for new, group in groupby(range(stretch.first, stretch.end), is_new):
            run = list(group)
            if new or (new is False and sum(len(lines[at].strip()) for at in run) <= _REPEATED_CHARS):
                wanted += run
                any_new = any_new or new
        return wanted if any_new else []


def bare_lines(text: str) -> set[str]:
    """The lines of a text as excerpts compare them: without indentation, numbers or a diff's marks."""
    found: set[str] = set()
    lines = text.split("\n")
    for at in range(0, len(lines), 1000):
        part = lines[at : at + 1000]
        found.update(map(str.strip, part), [line[1:].strip() for line in part if line[:1] == "+"])
        found.update(map(str.strip, without_line_numbers("\n".join(part)).split("\n")))
    return found


def _latest(fragments: Sequence[Fragment]) -> Sequence[Fragment]:
    lines = 0
    for taken, fragment in enumerate(reversed(fragments)):
        lines += fragment.text.count("\n")
        if taken == _MOST_FRAGMENTS or (taken and lines > _MOST_LINES):
            return fragments[-taken:]
    return fragments


def _topic(fragments: Sequence[Fragment]) -> set[bytes]:
    """The words of the user's latest message and of the agent's latest remarks."""
    asked = [fragment.text for fragment in fragments if fragment.kind is Kind.USER][-1:]
    said = [fragment.text for fragment in fragments if fragment.kind is Kind.PROSE][-_TOPIC_FRAGMENTS:]
    return {word for text in asked + said for word in plain_words(text[-_TOPIC_CHARS:]) if len(word) > 3}


def _files(fragments: Sequence[Fragment], attention: Mapping[str, float]) -> list[_Text]:
    contents: dict[str, FileContent] = {}
    for fragment in fragments:
        if fragment.is_file:
            contents.setdefault(fragment.origin, FileContent()).learn(fragment)
    texts = []
    for path, content in contents.items():
        mentions = attention.get(path.rpartition("/")[2], 0)
        texts.append(_Text(path, content.lines, content.fragments, math.sqrt(1 + 5 * mentions)))
    return texts


def _messages(fragments: Sequence[Fragment], typed: Counter[str]) -> Iterator[_Text]:
    for fragment in fragments:
        if fragment.is_file or fragment.kind in (Kind.LISTED, Kind.EARLIER_NAMES, Kind.TARGET):
            continue
        lines, origin = fragment.text.split("\n"), fragment.origin
        if fragment.kind is Kind.ARGUMENTS:
            # The list of steps has the gist of a brief call. One that is made again and again is worth more.
            if len(fragment.text) < _STRETCH_CHARS and typed[lines[0].strip()] < 2:
                continue
            origin = f"call of {origin.partition(' ')[0]}"
        elif fragment.kind is Kind.OUTPUT:
            origin = layout.OUTPUT_OF + origin
        yield _Text(origin, lines, [fragment] * len(lines), _KIND_WEIGHTS.get(fragment.kind, 1.0))


def _bounds(bare: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Stretches of a few lines, which end at a blank line where there is one."""
    first = chars = 0
    for at, line in enumerate(bare):
        if (
            (chars > _STRETCH_CHARS and len(line) > 3)
            or (not line and chars > _PARAGRAPH_CHARS)
            or line == GAP
        ):
            yield first, at
            first, chars = at, 0
        chars += len(line)
    yield first, len(bare)


def _clipped(line: str) -> str:
    return line if len(line) <= _LINE_CHARS else f"{line[:_LINE_CHARS]}{GAP}"


def _excerpt(text: _Text, positions: list[int]) -> tuple[Excerpt, list[str]]:
    """The excerpt of these positions, at the turn that last showed any of it, and its lines with a title."""
    lines: list[str] = []
    for previous, at in zip([-1, *positions], positions, strict=False):
        for line in [GAP] * (at != previous + 1) + [_clipped(text.lines[at])]:
            if (lines and lines[-1] != GAP) or (line.strip() and (line != GAP or not lines)):
                lines.append(line)
    if lines[-1] != GAP and any(line.strip() for line in text.lines[positions[-1] + 1 :]):
        lines.append(GAP)
    turn = max(text.fragments[at].turn for at in positions)
    last = text.fragments[positions[-1]]
    item = Excerpt(
        text.origin, turn, "\n".join(lines).strip("\n"), last.origin if last.kind is Kind.OUTPUT else ""
    )
    return item, [layout.excerpt_title(text.origin, turn), *lines]
