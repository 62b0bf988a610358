"""The history as a list of texts, each with who wrote it and where it came from."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from proxy.activity import Action, path_spellings
from proxy.history.sources import Source
from proxy.history.turn import Turn
from proxy.text.lines import GAP, SCAN_CHARS, head_and_tail, one_line, rough_tokens, short_paths

_HISTORY_CHARS = 2_000_000
_SHORTEST_CHARS = 300
_WHOLE_FRAGMENTS = 30
_ORIGIN_CHARS = 60
_FRAME_LINES = 6  # that a tool may put around a numbered file
_LINE_NUMBER = re.compile(r"\n {0,8}L?(\d{1,7})(?:[\t→]|: ?| ?\| ?|-(?!\d))")
_CODE_FILE = re.compile(
    r"\.(?:[cm]?[jt]sx?|pyi?|go|rs|c|cc|[ch]pp|h|cs|java|kt|scala|swift|rb|php|lua|exs?|dart|vue|svelte|s?css|sh)$"
)


class Kind(Enum):
    """Who wrote a fragment, and as what."""

    USER = auto()
    PROSE = auto()
    ARGUMENTS = auto()
    TARGET = auto()
    """The path that a call read or edited."""
    WRITTEN = auto()
    """What the agent put into a file."""
    READ = auto()
    """A file's content, as a tool showed it."""
    OUTPUT = auto()
    LISTED = auto()
    """Good for its names only, such as the receipt for an edit."""
    EARLIER_NAMES = auto()
    """Names from an earlier digest, the most important first."""


@dataclass(slots=True, eq=False)
class Fragment:
    """One text of the history: a message, a call's arguments, an output or what an edit wrote."""

    turn: int
    kind: Kind
    origin: str
    """A file's path, or a few words on the step or speaker."""
    text: str
    replaces: str = ""
    """The text that an edit took out."""
    whole: bool = False
    age_tokens: float = 0
    """How much history has come after its turn."""

    @property
    def by_agent(self) -> bool:
        return self.kind in (Kind.PROSE, Kind.ARGUMENTS, Kind.TARGET, Kind.WRITTEN)

    @property
    def is_file(self) -> bool:
        return self.kind in (Kind.WRITTEN, Kind.READ)

    @property
    def is_code(self) -> bool:
        return self.is_file and is_code_file(self.origin)


def is_code_file(path: str) -> bool:
    return _CODE_FILE.search(path) is not None


def fragments_of(turn: Turn, actions: Sequence[Action]) -> Iterator[Fragment]:
    if turn.prose:
        yield Fragment(turn.number, Kind.PROSE, "assistant", head_and_tail(turn.prose))
    for action in actions:
        yield from _action_fragments(action)
    if turn.user_text:
        yield Fragment(turn.number, Kind.USER, "user", head_and_tail(turn.user_text))


def _action_fragments(action: Action) -> Iterator[Fragment]:
    turn, call, files, output = action.turn, action.call, action.files, action.outcome.output
    step = one_line(f"{call.tool} {short_paths(action.argument[:300])}", _ORIGIN_CHARS)
    typed = any(edit.after or edit.before for edit in files.edits)
    if action.is_bookkeeping and not action.in_prose:
        yield Fragment(turn, Kind.LISTED, call.tool, head_and_tail(f"{call.text}\n{output}"))
        return
    if not action.in_prose:
        only_edits = typed and (not call.command or "*** Begin Patch" in call.command)
        about_file = only_edits or (files.printed and not call.command) or action.source is not Source.OUTPUT
        text = action.argument if only_edits else call.text
        yield Fragment(turn, Kind.TARGET if about_file else Kind.ARGUMENTS, step, head_and_tail(text))
    for edit in files.edits:
        yield Fragment(turn, Kind.WRITTEN, one_line(edit.path, 500), edit.after, edit.before, edit.whole)
    if action.source is not Source.OUTPUT and not (files.printed and action.source is Source.INSTRUCTION):
        yield Fragment(turn, Kind.LISTED, step, output)
    elif files.printed:
        yield Fragment(turn, Kind.READ, one_line(files.printed, 500), output)
    elif typed and not call.command and _LINE_NUMBER.search(output, 0, 1000):
        # After a line of its own, the tool shows the edited region.
        yield Fragment(turn, Kind.READ, one_line(files.edits[0].path, 500), output.partition("\n")[2])
    elif output:
        yield Fragment(turn, Kind.LISTED if typed and not call.command else Kind.OUTPUT, step, output)


def without_line_numbers(text: str) -> str:
    return _LINE_NUMBER.sub("\n", f"\n{text}")[1:]


def _listing(fragment: Fragment) -> str:
    """A fragment's text without line numbers, and with a gap where they jump.

    Numbers go stale with the next edit, and would cost a fifth of an excerpt.
    """
    before, *parts = _LINE_NUMBER.split(f"\n{fragment.text}")
    numbers, lines = parts[::2], parts[1::2]
    length = fragment.text.count("\n")
    framed = length - len(numbers) <= _FRAME_LINES and (not before or before.endswith(">"))
    short_file = fragment.kind is Kind.READ and numbers[:1] == ["1"] and framed
    if not short_file and (len(numbers) < 2 or len(numbers) * 2 <= length):
        return fragment.text
    if int(numbers[-1]) - int(numbers[0]) + 1 != len(numbers):
        for at in range(1, len(numbers)):
            if int(numbers[at]) != int(numbers[at - 1]) + 1:
                lines[at - 1] = lines[at - 1].removesuffix("\n--") + f"\n{GAP}"
    if fragment.kind is Kind.READ:
        # What stands around the numbered lines is the tool's own note, not part of the file.
        before, lines[-1] = "", lines[-1].partition("\n")[0]
    return "\n".join([before, *lines])[1:]


def prepared(fragments: Sequence[Fragment]) -> list[Fragment]:
    """The fragments with their ages set, one spelling for each file, and their total length bounded."""
    _bound(fragments)
    spellings = path_spellings([fragment.origin for fragment in fragments if fragment.is_file])
    age_tokens = later_tokens = 0.0
    turn = -1
    for fragment in reversed(fragments):
        if fragment.turn != turn:  # Parallel calls are equally fresh.
            turn, age_tokens = fragment.turn, later_tokens
        fragment.age_tokens = age_tokens
        later_tokens += rough_tokens(fragment.text) + rough_tokens(fragment.replaces)
        if fragment.is_file:
            fragment.origin = spellings[fragment.origin]
        if fragment.kind in (Kind.READ, Kind.OUTPUT):
            fragment.text = _listing(fragment)
    return list(fragments)


def _bound(fragments: Sequence[Fragment]) -> None:
    sizes = [len(fragment.text) + len(fragment.replaces) for fragment in fragments]
    limit_chars = SCAN_CHARS
    while limit_chars > _SHORTEST_CHARS and sum(min(size, limit_chars) for size in sizes) > _HISTORY_CHARS:
        limit_chars = limit_chars * 2 // 3
    if limit_chars < SCAN_CHARS:
        for fragment in fragments[:-_WHOLE_FRAGMENTS]:
            fragment.text, fragment.replaces = (
                head_and_tail(fragment.text, limit_chars),
                head_and_tail(fragment.replaces, limit_chars),
            )
