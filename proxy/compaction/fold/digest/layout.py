"""The digest's headings and line formats."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from proxy.activity import StepFact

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

ARROW = " → "

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Section(Generic[Item]):
    """What stands under one heading: the items, and the lines that show them."""

    items: list[Item]
    lines: list[str]


def step_line(step: StepFact, times: int = 1) -> str:
    repeats = f" ({times} times)" if times > 1 else ""
    call = f"{step.tool} {step.argument}".rstrip()
    return f"- turn {step.turn}{repeats}: {call}{ARROW}{'FAILED: ' if step.failed else ''}{step.outcome}"


def excerpt_title(origin: str, turn: int) -> str:
    return f"=== {origin}, turn {turn}"
