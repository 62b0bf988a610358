"""Read the newest turn for what should be unfolded, and for signs that the model has forgotten something."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from proxy import jsonio
from proxy.compaction.view import View
from proxy.compaction.wording import MARKER
from proxy.history.actions import Action
from proxy.history.history import History
from proxy.history.sources import Source
from proxy.history.turn import Turn
from proxy.text import head_and_tail

Cause = Literal["request", "unchanged", "failed edit", "instruction", "recall"]

_MOST_REQUESTS = 6
_READ_CHARS = 20_000
_REQUEST = re.compile(
    re.escape(MARKER) + r"[\s:=(]{1,3}(?:turns? )?"
    r"(?:(?P<numbers>\d{1,7}(?:(?: ?[-–,] ?| to | and )\d{1,7}){0,8})"
    r"|\\?(?:[\"“](?P<words>[^\"”\n]{2,300}?)\\?[\"”]|['`](?P<bare>[^\n]{2,300}?)\\?['`](?!\w)))"
)
_RANGE = re.compile(r"(\d+)(?:(?: ?[-–] ?| to )(\d+))?")
_NAME = re.compile(r"(?<![\w@\[\]-])[\w@\[\]-][\w.@\[\]-]{0,200}\w")


@dataclass(frozen=True, slots=True)
class Trigger:
    """One thing to unfold, and why. It names turns, a file, an instruction or words."""

    cause: Cause
    turns: range | None = None
    path: str = ""
    origin: str = ""
    words: str = ""
    """What to search for. In a file, what to show first if not all of it fits."""

    @property
    def is_sure(self) -> bool:
        """Whether the model is certain to need it, so that it is worth making room for."""
        return self.cause != "instruction"


class Forgetting(Struct, frozen=True):
    """The signs, in one call's newest turn, that the model missed something that was folded."""

    files_reread: int = 0
    edits_failed: int = 0
    unfoldings: int = 0


def read_signs(view: View, previous: View) -> tuple[list[Trigger], Forgetting]:
    """The triggers for what `view` has folded, and the signs that the model missed what `previous` had."""
    history, layout = view.request.history, view.layout
    (turn,) = history.turns(len(history.turn_starts))
    actions = turn.actions
    triggers = triggers_in(turn, actions, layout.folded_files, list(layout.folded_instructions))

    def folded(paths: list[str]) -> set[str]:
        return set(filter(None, (folded_path(path, previous.layout.folded_files) for path in paths)))

    read = folded([path for action in actions for path in action.files.read])
    failed = folded(
        [edit.path for action in actions if action.outcome.failed for edit in action.attempted.edits]
    )
    # Once a file has been read again, the compaction is not to blame for what follows.
    first_after = history.turns_before(previous.made_at) + 1
    reread = [path for path in read if _first_turn_naming(history, path, first_after) == turn.number]
    return [trigger for trigger in triggers if view.checkpoint or trigger.cause == "recall"], Forgetting(
        len(reread), len(failed)
    )


def triggers_in(
    turn: Turn, actions: Sequence[Action], folded_files: Sequence[str], folded_instructions: Sequence[str]
) -> list[Trigger]:
    """What this turn asks for, the surest first. A tool's output never asks for anything."""
    written = [turn.prose, *(action.call.text for action in actions if not action.in_prose)]
    typed = [said.text for said in turn.user_words]
    found = [request for text in (*written, *typed) if MARKER in text for request in _requests(text)]
    del found[_MOST_REQUESTS:]
    for step, action in zip(turn.steps, actions, strict=True):
        files = action.attempted
        if step.says == "unchanged":
            found += [
                Trigger("unchanged", path=path)
                for item in files.read
                if (path := folded_path(item, folded_files))
            ]
        for edit in files.edits if action.outcome.failed else ():
            if not edit.whole and (path := folded_path(edit.path, folded_files)):
                found.append(Trigger("failed edit", path=path, words=edit.before))
    said = [turn.prose, *typed, *(action.argument[:300] for action in actions if not action.files.edits)]
    names = {
        name
        for text in said
        if folded_instructions
        for name in _NAME.findall(head_and_tail(text, _READ_CHARS))
    }
    given_again = {segment.origin for segment in turn.segments if segment.source is Source.INSTRUCTION}
    found += [
        Trigger("instruction", origin=origin)
        for origin in folded_instructions
        if _short_name(origin) in names and origin not in given_again
    ]
    if typed and MARKER not in turn.user_text:
        words = head_and_tail(turn.user_text, _READ_CHARS)
        named = set(_NAME.findall(words))
        paths = [path for path in folded_files if path.rpartition("/")[2] in named][:_MOST_REQUESTS]
        found += [Trigger("recall", path=path, words=words) for path in paths]
        found.append(Trigger("recall", words=turn.user_text))
    return sorted(dict.fromkeys(found), key=lambda trigger: not trigger.is_sure)


def folded_path(path: str, folded_files: Sequence[str]) -> str:
    """The folded file that a path stands for, if any. One of the two may be relative."""
    path = path.removeprefix("./")
    alike = [
        file
        for file in folded_files
        if file == path or file.endswith(f"/{path}") or path.endswith(f"/{file}")
    ]
    return path if path in alike else alike[0] if len(alike) == 1 else ""


def _first_turn_naming(history: History, path: str, first: int) -> int | None:
    """The first turn from `first` on whose reply holds a file's name. Its bytes are searched undecoded."""
    name = path.rpartition("/")[2]
    spellings = {
        jsonio.dumps_spaced(name, ascii_only=plain)[1:-1].encode(errors="replace") for plain in (True, False)
    }
    for at in range(history.turn_end(first - 1), len(history)):
        span = history.index.spans[at]
        if not history.entries[at].is_tool_output and any(
            history.body.find(spelling, *span) >= 0 for spelling in spellings
        ):
            return history.turns_before(at + 1)
    return None


def _requests(text: str) -> Iterator[Trigger]:
    for request in _REQUEST.finditer(text):
        if words := (request["words"] or request["bare"] or "").strip():
            yield Trigger("request", words=words)
        for first, last in _RANGE.findall(request["numbers"] or ""):
            low, high = sorted((int(first), int(last or first)))
            yield Trigger("request", turns=range(low, high + 1))


def _short_name(origin: str) -> str:
    """What an instruction is called: "pdf" for "the skill in /skills/pdf" or "/skills/pdf/SKILL.md"."""
    return re.split(r"[/\\ ]", origin.removesuffix("/SKILL.md").rstrip("/"))[-1]
