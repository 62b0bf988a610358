"""The plain facts of a history: its steps, files, to-do list and errors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from proxy.activity.actions import Action
from proxy.activity.outcomes import NO_RESULT
from proxy.activity.places import located
from proxy.activity.todos import Todo, latest_todos
from proxy.history.sources import Source

if TYPE_CHECKING:
    from proxy.history.turn import Turn
from proxy.text.lines import one_line

_ARGUMENT_CHARS = 160
_MOST_ERRORS = 5
_RECENT_STEPS = 40


@dataclass(frozen=True, slots=True)
class StepFact:
    """One step in a few words."""

    turn: int
    tool: str
    argument: str
    """The command, path or query, on one line."""
    outcome: str
    failed: bool


@dataclass(frozen=True, slots=True)
class Facts:
    """Where the work stands. Every list is in order of time, the latest last.

    Checkpoints store it, so a new field here, in `StepFact` or in `Todo` needs a default.
    """

    steps: list[StepFact] = field(default_factory=list)
    files_read: list[str] = field(default_factory=list)
    """Without those that were also changed."""
    files_changed: list[str] = field(default_factory=list)
    todos: list[Todo] = field(default_factory=list)
    errors: list[StepFact] = field(default_factory=list)
    """Recent failures that no later step of the same kind made good."""
    last_success: StepFact | None = None


def facts_of(turns: Iterable["Turn"]) -> Facts:
    return facts_of_actions([action for turn in turns for action in turn.actions])


def facts_of_actions(actions: Sequence[Action], *, are_located: bool = False) -> Facts:
    steps = [
        StepFact(a.turn, a.call.tool, one_line(a.argument, _ARGUMENT_CHARS), a.outcome.gist, a.outcome.failed)
        for a in actions
    ]
    work = [step for step, action in zip(steps, actions, strict=True) if not action.is_bookkeeping]
    tried = [step for step, action in zip(steps, actions, strict=True) if action.source is not Source.USER]
    succeeded = [step for step in work if not step.failed and step.outcome != NO_RESULT]
    placed = actions if are_located else located(actions)
    changed = _by_last_use([edit.path for action in placed for edit in action.files.edits])
    read = _by_last_use([path for action in placed for path in action.files.read])
    return Facts(
        steps=steps,
        files_read=[path for path in read if path not in changed],
        files_changed=list(changed),
        todos=latest_todos(actions),
        errors=_unresolved(tried[-_RECENT_STEPS:]),
        last_success=next(reversed(succeeded), None),
    )


def _by_last_use(paths: list[str]) -> dict[str, None]:
    """The distinct paths, the most recently used last."""
    latest_first = dict.fromkeys(one_line(path, 500) for path in reversed(paths))
    return dict.fromkeys(reversed(latest_first))


def _unresolved(steps: Sequence[StepFact]) -> list[StepFact]:
    """The latest failures that no later step of the same kind made good."""
    failures: dict[tuple[str, ...], StepFact] = {}
    for step in steps:
        # A retry seldom repeats every option, so its first other words stand for it.
        attempt = (step.tool, *[word for word in step.argument.split() if word[0] != "-"][:3])
        failures.pop(attempt, None)
        if step.failed:
            failures[attempt] = step
    return list(failures.values())[-_MOST_ERRORS:]
