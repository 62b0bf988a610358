"""The history as a list of texts, each with who wrote it and where it came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from proxy.compaction.digest.actions import Action
from proxy.compaction.digest.text import SCAN_CHARS, ends, one_line
from proxy.history.turn import Turn

_HISTORY_CHARS = 3_000_000
_ORIGIN_CHARS = 70


class Kind(Enum):
    USER = auto()
    PROSE = auto()
    ARGUMENTS = auto()
    WRITTEN = auto()
    """What the agent put into a file."""
    READ = auto()
    """A file's content, as a tool showed it."""
    OUTPUT = auto()


@dataclass(slots=True)
class Source:
    turn: int
    kind: Kind
    origin: str
    """A file's path, or a few words on the step or speaker."""
    text: str
    replaces: str = ""
    """The text that an edit took out."""
    whole: bool = False

    @property
    def by_agent(self) -> bool:
        return self.kind in (Kind.PROSE, Kind.ARGUMENTS, Kind.WRITTEN)


def sources_of(turn: Turn, actions: Sequence[Action]) -> list[Source]:
    number = turn.number
    sources = [Source(number, Kind.PROSE, "assistant", ends(turn.prose))] if turn.prose else []
    for action in actions:
        call, files = action.call, action.files
        step = one_line(f"{call.tool} {action.argument}", _ORIGIN_CHARS)
        if not action.in_prose:
            edited = any(edit.after for edit in files.edits) and not call.command
            sources.append(
                Source(number, Kind.ARGUMENTS, step, action.argument if edited else ends(call.text))
            )
        for edit in files.edits:
            path = one_line(edit.path, 500)
            sources.append(Source(number, Kind.WRITTEN, path, edit.after, edit.before, edit.whole))
        if len(files.read) == 1:
            sources.append(Source(number, Kind.READ, one_line(files.read[0], 500), action.outcome.output))
        elif action.outcome.output:
            sources.append(Source(number, Kind.OUTPUT, f"output of {step}", action.outcome.output))
    return sources + [Source(number, Kind.USER, "user", ends(m.text)) for m in turn.user_messages]


def bound(sources: Sequence[Source]) -> None:
    """Shorten the longest texts of a huge history until all of it can be read in bounded time."""
    sizes = [len(source.text) + len(source.replaces) for source in sources]
    limit_chars = SCAN_CHARS
    while limit_chars > 200 and sum(min(size, limit_chars) for size in sizes) > _HISTORY_CHARS:
        limit_chars = limit_chars * 2 // 3
    if limit_chars < SCAN_CHARS:
        for source in sources[:-50]:
            source.text, source.replaces = ends(source.text, limit_chars), ends(source.replaces, limit_chars)
