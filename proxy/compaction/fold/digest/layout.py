"""The digest's headings and line formats, shared by what writes it and what reads it back."""

import re

from proxy.activity.facts import StepFact

STEPS = "## Steps"
FILES_READ = "## Files read"
FILES_CHANGED = "## Files changed"
TODOS = "## To-do list"
ERRORS = "## Unresolved errors"
LAST_SUCCESS = "## Last step that succeeded"
NAMES = "## Exact names, by where they appeared"
EXCERPTS = "## Excerpts, as last seen; […] marks a gap"
ORDER = (STEPS, FILES_READ, FILES_CHANGED, TODOS, ERRORS, LAST_SUCCESS, NAMES, EXCERPTS)
OUTPUT_OF = "output of "

_ARROW = " → "
_FAILED = "FAILED: "
_STEP = re.compile(r"- turn (\d{1,9})(?: \(\d{1,9} times\))?: (\S+) ?(.*)")
_EXCERPT_TITLE = re.compile(r"^=== (.{1,600}), turn (\d{1,9})$", re.MULTILINE)


def step_line(step: StepFact, times: int = 1) -> str:
    repeats = f" ({times} times)" if times > 1 else ""
    call = f"{step.tool} {step.argument.replace(_ARROW, ' -> ')}".rstrip()
    return f"- turn {step.turn}{repeats}: {call}{_ARROW}{_FAILED if step.failed else ''}{step.outcome}"


def read_step(line: str) -> StepFact | None:
    call, _, outcome = line.partition(_ARROW)
    found = _STEP.fullmatch(call)
    if not found:
        return None
    return StepFact(
        int(found[1]), found[2], found[3], outcome.removeprefix(_FAILED), outcome.startswith(_FAILED)
    )


def excerpt_title(origin: str, turn: int) -> str:
    return f"=== {origin}, turn {turn}"


def read_excerpts(section: str) -> list[tuple[str, int, str]]:
    """The origin, turn and text of each."""
    parts = _EXCERPT_TITLE.split(section)
    return [(parts[at], int(parts[at + 1]), parts[at + 2].strip("\n")) for at in range(1, len(parts), 3)]
