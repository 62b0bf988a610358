"""Working files and outputs: whole definitions, ranked by how likely the agent is to need each again."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from proxy.compaction.fold.digest import tuning
from proxy.compaction.fold.digest.contents import DISTINCT_CHARS, known_files
from proxy.compaction.fold.digest.definitions import definitions, is_signature
from proxy.compaction.fold.digest.fragments import Fragment, Kind, without_line_numbers
from proxy.compaction.fold.digest.relevance import relevance
from proxy.compaction.fold.digest.words import NameFinder
from proxy.store.records import Excerpt
from proxy.text.lines import GAP, head_and_tail, one_line, rough_tokens, short_paths

_MOST_FRAGMENTS = 3000
_MOST_LINES = 60_000
_LINE_CHARS = 2000
_SIGNATURE_CHARS = 120
_TOPIC_FRAGMENTS = 6
_REQUEST_CHARS = 1000
"""What a longer message has between its start and its end is pasted, and its names are no request."""


@dataclass(slots=True, eq=False)
class Text:
    """A file as it is now, or one output or command."""

    origin: str
    lines: list[str]
    fragments: list[Fragment]
    """For each line, what showed or wrote it last."""
    is_file: bool


@dataclass(slots=True, eq=False)
class Definition:
    """A definition, section or paragraph. It is kept whole or not at all."""

    text: Text
    first: int
    end: int
    distinct: list[str]
    turn: int
    """The earliest turn that one of its lines was last seen in."""
    tokens: float
    score: float = 0
    """How many later edits can be expected to need it, for each thousand of its tokens."""

    @property
    def lines(self) -> list[str]:
        return self.text.lines[self.first : self.end]


class Excerpts:
    """Ranks the definitions of one history, and shows the best for any cut and budget."""

    def __init__(self, fragments: Sequence[Fragment], requests: Sequence[str]) -> None:
        fragments = _latest(fragments)
        files = [Text(p, known.lines, known.fragments, True) for p, known in known_files(fragments).items()]
        current = {line.strip() for text in files for line in text.lines}
        removed = {line.strip() for fragment in fragments for line in fragment.replaces.split("\n")}
        superseded = {line for line in removed - current if len(line) >= DISTINCT_CHARS}
        self.texts = [*files, *_outputs(fragments, superseded)]
        found = [one for text in self.texts for one in definitions_of(text)]
        for one, features in zip(found, _features(found, fragments, requests), strict=True):
            one.score = math.exp(sum(tuning.WEIGHTS[name] * value for name, value in features.items()))
        named = _just_named(found, fragments)
        self._ranked = sorted(found, key=lambda one: (-named.get(one, 0), -one.score))

    def unseen(self, folded: int, visible: set[str]) -> Iterator[Definition]:
        """The folded definitions that add to the visible lines and to those before them, the best first."""
        shown = set(visible)
        for one in self._ranked:
            if one.turn < folded and _adds(one, shown if not one.text.is_file else visible):
                shown.update(one.distinct)
                yield one

    def choose(self, folded: int, visible: set[str], budget_tokens: float) -> list[Definition]:
        """The best that fit. A file that would lack little is completed, and a mere scrap left out."""
        unseen, chosen = list(self.unseen(folded, visible)), dict[Text, list[Definition]]()
        missing: dict[Text, set[Definition]] = {}
        for one in unseen:
            missing.setdefault(one.text, set()).add(one)
        left = {text: sum(one.tokens for one in ones) for text, ones in missing.items()}
        for one in unseen:
            text = one.text
            if one not in missing[text]:
                continue
            title = 0 if text in chosen else rough_tokens(text.origin) + 12
            completes = text.is_file and left[text] <= min(tuning.SMALL_REST_TOKENS, budget_tokens - title)
            taken = list(missing[text]) if completes else [one]
            if (cost := sum(each.tokens for each in taken)) + title <= budget_tokens:
                budget_tokens, left[text] = budget_tokens - cost - title, left[text] - cost
                missing[text].difference_update(taken)
                chosen.setdefault(text, []).extend(taken)
        return [
            one
            for text, ones in chosen.items()
            if not missing[text] or sum(one.tokens for one in ones) >= tuning.LEAST_EXCERPT_TOKENS
            for one in ones
        ]

    def signatures(self, folded: int, visible: set[str], budget_tokens: float) -> str:
        """The first lines of the best definitions that are not shown, by file."""
        by_file: dict[Text, dict[int, str]] = {}
        for one in self.unseen(folded, visible):
            if budget_tokens < 20:
                break
            for at, line in enumerate(one.lines if one.text.is_file else (), one.first):
                if is_signature(line) and line.strip() not in visible:
                    budget_tokens -= 0 if one.text in by_file else rough_tokens(one.text.origin)
                    signature = one_line(line.rstrip(" {:"), _SIGNATURE_CHARS)
                    by_file.setdefault(one.text, {})[at] = signature
                    budget_tokens -= rough_tokens(signature) + 1
        return "\n".join(
            "\n".join([f"{short_paths(text.origin)}:", *(f" {found[at]}" for at in sorted(found))])
            for text, found in by_file.items()
        )


def definitions_of(text: Text) -> Iterator[Definition]:
    for first, end in definitions(text.lines):
        lines = text.lines[first:end]
        if distinct := [line for line in map(str.strip, lines) if len(line) >= DISTINCT_CHARS] or (
            [line for line in map(str.strip, lines) if line] if text.is_file else []
        ):
            turn = min(fragment.turn for fragment in text.fragments[first:end])
            yield Definition(
                text, first, end, distinct, turn, rough_tokens("\n".join(map(_clipped, lines))) + 2
            )


def excerpts_of(chosen: Sequence[Definition]) -> list[Excerpt]:
    """The definitions under their files and outputs, in order, with a mark wherever lines are missing."""
    by_text: dict[Text, list[Definition]] = {}
    for one in chosen:
        by_text.setdefault(one.text, []).append(one)
    excerpts = []
    for text, ones in by_text.items():
        lines, end = list[str](), 0
        for one in sorted(ones, key=lambda one: one.first):
            lines += [GAP] * any(map(str.strip, text.lines[end : one.first])) + [*map(_clipped, one.lines)]
            end = one.end
        lines += [GAP] * any(map(str.strip, text.lines[end:]))
        turn = max(fragment.turn for one in ones for fragment in text.fragments[one.first : one.end])
        step = "" if text.is_file else text.fragments[0].origin
        excerpts.append(Excerpt(text.origin, turn, "\n".join(lines).strip("\n"), step))
    return sorted(excerpts, key=lambda excerpt: (excerpt.turn, excerpt.origin))


def excerpt_text(excerpt: Excerpt) -> str:
    when = "turn" if excerpt.output_of else "as of turn"
    return f"=== {excerpt.origin}, {when} {excerpt.turn}\n{excerpt.text}"


def bare_lines(text: str) -> set[str]:
    """The lines of a text as excerpts compare them: without indentation, numbers or a diff's marks."""
    found: set[str] = set()
    lines = text.split("\n")
    for at in range(0, len(lines), 1000):
        part = lines[at : at + 1000]
        found.update(map(str.strip, part), [line[1:].strip() for line in part if line[:1] == "+"])
        found.update(map(str.strip, without_line_numbers("\n".join(part)).split("\n")))
    return found


def _adds(one: Definition, shown: set[str]) -> bool:
    """A file's definition is needed for one missing line. An output that mostly repeats is not."""
    new = sum(line not in shown for line in one.distinct)
    return new > (0 if one.text.is_file else len(one.distinct) // 3)


def _clipped(line: str) -> str:
    return line if len(line) <= _LINE_CHARS else f"{line[:_LINE_CHARS]}{GAP}"


def _latest(fragments: Sequence[Fragment]) -> Sequence[Fragment]:
    lines = 0
    for taken, fragment in enumerate(reversed(fragments)):
        lines += fragment.text.count("\n")
        if taken == _MOST_FRAGMENTS or (taken and lines > _MOST_LINES):
            return fragments[-taken:]
    return fragments


def _outputs(fragments: Sequence[Fragment], superseded: set[str]) -> Iterator[Text]:
    """Outputs and long commands, without the lines that an edit has since replaced."""
    for fragment in fragments:
        is_script = fragment.kind is Kind.ARGUMENTS and len(fragment.text) > tuning.SCRIPT_CHARS
        if is_script or (fragment.kind is Kind.OUTPUT and len(fragment.text) > tuning.IN_STEP_LINE_CHARS):
            lines = [GAP if line.strip() in superseded else line for line in fragment.text.split("\n")]
            origin = f"{'output' if fragment.kind is Kind.OUTPUT else 'call'} of {fragment.origin}"
            yield Text(origin, lines, [fragment] * len(lines), False)


def _just_named(found: Sequence[Definition], fragments: Sequence[Fragment]) -> dict[Definition, int]:
    """What the user has just asked for by name, which goes before any guess.

    A definition gets a point for its own name, and one for its file's if all of that can be shown.
    """
    request = next((f for f in reversed(fragments) if f.kind is Kind.USER), None)
    if request is None or request.age_tokens > tuning.RECENT_TOKENS:
        return {}
    finder, file_tokens = NameFinder(), dict[Text, float]()
    names = finder.find(head_and_tail(request.text, _REQUEST_CHARS)).keys()
    in_files = [one for one in found if one.text.is_file] if names else []
    for one in in_files:
        file_tokens[one.text] = file_tokens.get(one.text, 0) + one.tokens
    small = {text for text, tokens in file_tokens.items() if tokens <= tuning.SMALL_REST_TOKENS}
    return {
        one: (one.text in small and one.text.origin.rpartition("/")[2] in names)
        + (not names.isdisjoint(finder.find(" ".join(filter(is_signature, one.lines)))))
        for one in in_files
    }


def _features(
    found: Sequence[Definition], fragments: Sequence[Fragment], requests: Sequence[str]
) -> list[dict[str, float]]:
    """What `tuning.WEIGHTS` weighs, for each definition."""
    spoken = [f for f in fragments if f.kind in (Kind.USER, Kind.PROSE, Kind.ARGUMENTS)]
    remarks = [f.text for f in fragments if f.kind is Kind.PROSE][-_TOPIC_FRAGMENTS:]
    bodies = ["\n".join(one.distinct) for one in found]
    asked, discussed = relevance(bodies, requests), relevance(bodies, ["\n".join(remarks)])
    edits: dict[str, float] = {}
    for turn_of_file in {(f.origin, f.turn): f for f in fragments if f.kind is Kind.WRITTEN}.values():
        edits[turn_of_file.origin] = edits.get(turn_of_file.origin, 0) + _recency(turn_of_file)
    requested = max((f.turn for f in fragments if f.kind is Kind.USER), default=0)
    commands = [f.text for f in fragments if f.kind is Kind.ARGUMENTS]
    reads = Counter(f.turn for f in fragments if f.kind is Kind.READ)
    reads_in_turn = (reads.total() + 2) / (len(reads) + 2)
    of_text: dict[Text, dict[str, float]] = {}
    features = []
    for at, one in enumerate(found):
        text = one.text
        if text not in of_text:
            name = text.origin.rpartition("/")[2]
            mentions = sum(_recency(f) for f in spoken if name in f.text) if text.is_file else 0
            of_text[text] = {
                "bulk_reads": text.is_file * math.log(reads_in_turn),
                "file" if text.is_file else "output": 1.0,
                "current": text.is_file and max(f.turn for f in text.fragments) > requested,
                "script": text.is_file and any(f.whole for f in text.fragments) and _was_run(name, commands),
                "edits": math.log1p(edits.get(text.origin, 0)),
                "mentions": math.log1p(mentions),
                "size": math.log1p(sum(map(len, text.lines)) / 4000),
                "age": math.log1p(min(f.age_tokens for f in text.fragments) / tuning.RECENT_TOKENS),
            }
        own = text.fragments[one.first : one.end]
        features.append(
            of_text[text]
            | {
                "written": any(f.by_agent for f in own),
                "top": text.is_file and one.first == 0,
                "length": math.log(one.tokens / 100),
                "asked": math.log1p(asked[at]),
                "discussed": math.log1p(discussed[at]),
            }
        )
    return features


def _was_run(name: str, commands: Sequence[str]) -> bool:
    run = re.compile(
        rf"\b(?:python[\d.]*|node|tsx|bun|bash|sh|ruby|perl|run|-f) \S{{0,200}}{re.escape(name)}"
    )
    return any(name in command and run.search(command) for command in commands)


def _recency(fragment: Fragment) -> float:
    """A weight from 1 towards 0. It falls slowly at the far end, since agents do come back to old work."""
    return 1 / (1 + fragment.age_tokens / (2 * tuning.RECENT_TOKENS)) ** 2
