"""What stands out in a run: the loops that it went round, and the skills that it loaded."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from proxy import jsonio
from proxy.hashing import encoded, short_hash
from proxy.history.actions import Action
from proxy.text import one_line

_LEAST_TIMES = 3
_LONGEST_CYCLE = 6
# Durations, clock times, addresses and line numbers differ between two tries that went the same way.
_INCIDENTAL = re.compile(
    r"\b\d{1,9}(?:\.\d{1,9})? ?(?:ms|s|secs?|seconds)\b|\b\d\d:\d\d:\d\d\S{0,16}|0x\w{6,16}"
    r"|(?:(?<=[a-z]):|\bline )\d{1,7}\b"
)

Use = Literal["read", "ran", "changed"]
_SKILL_TOOLS = frozenset({"skill", "skills"})
_LISTING = frozenset({"list", "search", "find"})
_CHANGING = frozenset({"create", "write", "edit", "update", "patch", "delete", "save", "add", "remove"})
_NAME_KEYS = ("skill", "skillname", "name", "skillid", "command")
_OF_MANIFEST = re.compile(r"(?:^|([^/]{1,200})/)SKILL\.md$", re.IGNORECASE)
# A skill is a folder or a Markdown file. `src/skills/models.py` is a program's own code.
_IN_FOLDER = re.compile(r"(?:^|/)\.?skills/(?:\.\w{1,40}/)?([^/*]{1,200}?)(?:/.|\.md$)", re.IGNORECASE)
_RUN = re.compile(r"(?:^|[;&|] ?)(?:(?:python[\d.]*|uv run|bash|sh|node|bun) )?([\w./~$-]{1,300})")
_NAME_CHARS = 200


@dataclass(frozen=True, slots=True)
class Loop:
    """Steps that were repeated to no effect."""

    kind: Literal["cycle", "same_failure"]
    """The same steps with the same results in a row, or one step that kept failing alike between others."""
    steps: Sequence[int]
    """The positions of its first round."""
    last_step: int
    times: int


def find_loops(actions: Sequence[Action]) -> list[Loop]:
    """The loops among the actions, in order of their first steps."""
    calls = [short_hash(jsonio.dumps([a.call.tool, a.call.arguments], sort_keys=True)) for a in actions]
    results = [short_hash(encoded(_INCIDENTAL.sub("", a.outcome.output))) for a in actions]
    cycles = _cycles([call + result for call, result in zip(calls, results, strict=True)])
    cycling = {at for loop in cycles for at in range(loop.steps[0], loop.last_step + 1)}
    failures = [
        Loop("same_failure", streak[:1], streak[-1], len(streak))
        for streak in _failure_streaks(actions, calls, results)
        if len(streak) >= _LEAST_TIMES and not cycling.issuperset(streak)
    ]
    return sorted(cycles + failures, key=lambda loop: loop.steps[0])


def _cycles(marks: Sequence[bytes]) -> list[Loop]:
    loops, start = [], 0
    while start < len(marks):
        rounds = {length: _rounds(marks, start, length) for length in range(1, _LONGEST_CYCLE + 1)}
        repeated = [length for length, times in rounds.items() if times >= _LEAST_TIMES]
        if not repeated:
            start += 1
            continue
        length = max(repeated, key=lambda length: length * rounds[length])
        end = start + length * rounds[length]
        loops.append(Loop("cycle", range(start, start + length), end - 1, rounds[length]))
        start = end
    return loops


def _rounds(marks: Sequence[bytes], start: int, length: int) -> int:
    end = start + length
    while end < len(marks) and marks[end] == marks[end - length]:
        end += 1
    return (end - start) // length


def _failure_streaks(
    actions: Sequence[Action], calls: Sequence[bytes], results: Sequence[bytes]
) -> list[list[int]]:
    """The positions of each run of like failures of one call. A success or another error ends a run."""
    streaks: list[list[int]] = []
    running: dict[bytes, tuple[bytes, list[int]]] = {}
    for at, (action, call, error) in enumerate(zip(actions, calls, results, strict=True)):
        if not action.outcome.failed:
            running.pop(call, None)
        elif call in running and running[call][0] == error:
            running[call][1].append(at)
        else:
            streaks.append([at])
            running[call] = error, streaks[-1]
    return streaks


@dataclass(frozen=True, slots=True)
class SkillUse:
    """One use of a skill in one turn."""

    skill: str
    use: Use
    turn: int
    path: str
    """Empty where a tool was given the skill's name."""


def find_skills(actions: Sequence[Action]) -> list[SkillUse]:
    return list(dict.fromkeys(use for action in actions for use in _uses(action)))


def _uses(action: Action) -> Iterator[SkillUse]:
    call, files = action.call, action.files
    if call.is_named(_SKILL_TOOLS):
        name = one_line(call.first(*_NAME_KEYS), _NAME_CHARS)
        changes = call.is_named(_CHANGING) or call.first("action").partition("_")[0] in _CHANGING
        if name and not action.outcome.failed and not call.is_named(_LISTING):
            yield SkillUse(name, "changed" if changes else "read", action.turn, "")
        return
    paths: dict[Use, list[str]] = {
        "read": files.read,
        "changed": [edit.path for edit in files.edits],
        "ran": _RUN.findall(call.command.partition("\n")[0][:2000]),
    }
    for use, touched in paths.items():
        for path in touched:
            plain = path.replace("\\", "/")
            if found := _OF_MANIFEST.search(plain) or _IN_FOLDER.search(plain):
                yield SkillUse(one_line(found[1] or "SKILL.md", _NAME_CHARS), use, action.turn, path)
