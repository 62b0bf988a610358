"""Read the newest turn for what should be unfolded, and for signs that the model has forgotten something."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from proxy.activity import Action
from proxy.compaction.fold.wording import MARKER
from proxy.history.sources import Source
from proxy.history.turn import Turn
from proxy.text.lines import head_and_tail

Cause = Literal["request", "unchanged", "failed edit", "file", "instruction", "recall"]

_MOST_REQUESTS = 6
_MOST_MENTIONS = 3
"""A reply that names more files than this is a list of them, and turns to none."""
_READ_CHARS = 20_000
_REQUEST = re.compile(
    re.escape(MARKER) + r"[\s:=(]{1,3}(?:turns? )?"
    r"(?:(?P<numbers>\d{1,7}(?:(?: ?[-–,] ?| to | and )\d{1,7}){0,8})"
    r"|\\?(?:[\"“](?P<words>[^\"”\n]{2,300}?)\\?[\"”]|['`](?P<bare>[^\n]{2,300}?)\\?['`](?!\w)))"
)
_RANGE = re.compile(r"(\d+)(?:(?: ?[-–] ?| to )(\d+))?")
_NAME = re.compile(r"[\w@\[\]-][\w.@\[\]-]*\w")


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
        return self.cause not in ("file", "instruction")


def triggers_in(
    turn: Turn, actions: Sequence[Action], folded_files: Sequence[str], folded_instructions: Sequence[str]
) -> list[Trigger]:
    """What this turn asks for, the surest first. A tool's output never asks for anything."""
    written = [turn.prose, *(action.call.text for action in actions if not action.in_prose)]
    typed = [said.text for said in turn.user_words]
    found = [request for text in (*written, *typed) if MARKER in text for request in _requests(text)]
    del found[_MOST_REQUESTS:]
    handled: set[str] = set()
    for step, action in zip(turn.steps, actions, strict=True):
        files = action.attempted
        for path in filter(None, (folded_path(p, folded_files) for p in files.read)):
            handled.add(path)
            found += [Trigger("unchanged", path=path)] * (step.says == "unchanged")
        for edit in files.edits:
            if (path := folded_path(edit.path, folded_files)) and path not in handled:
                handled.add(path)
                cause: Cause = "failed edit" if action.outcome.failed else "file"
                found += [Trigger(cause, path=path, words=edit.before)] * (not edit.whole)
    said = "\n".join(head_and_tail(text, _READ_CHARS) for text in (turn.prose, *typed))
    aimed = "\n".join(action.argument[:300] for action in actions if not action.files.edits)
    for text in said, aimed:
        names = set(_NAME.findall(text))
        named = [path for path in folded_files if path.rpartition("/")[2] in names and path not in handled]
        if len(named) <= _MOST_MENTIONS:
            handled.update(named)
            found += [Trigger("file", path=path, words=f"{said}\n{aimed}") for path in named]
    names = set(_NAME.findall(f"{said}\n{aimed}"))
    given_again = {one.origin for one in turn.segments if one.source is Source.INSTRUCTION}
    found += [
        Trigger("instruction", origin=origin)
        for origin in folded_instructions
        if _short_name(origin) in names and origin not in given_again
    ]
    if typed and MARKER not in turn.user_text:
        found.append(Trigger("recall", words=turn.user_text))
    return sorted(dict.fromkeys(found), key=lambda trigger: not trigger.is_sure)


def folded_path(path: str, folded_files: Sequence[str]) -> str:
    """The folded file that a path stands for, if any. One of the two may be relative."""
    ending = "/" + path.removeprefix("./").lstrip("/")
    alike = [one for one in folded_files if f"/{one}".endswith(ending) or ending.endswith(f"/{one}")]
    return path if path in alike else alike[0] if len(alike) == 1 else ""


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
