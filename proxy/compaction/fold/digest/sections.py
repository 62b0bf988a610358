"""The facts as sections of a digest, each within its budget."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from proxy.activity import Facts, StepFact, TodoState
from proxy.compaction.fold.digest import layout
from proxy.compaction.fold.digest.layout import Item, Section
from proxy.text.lines import one_line, rough_tokens, short_paths

_LISTED_STEPS = 2000
_ARGUMENT_CHARS = 100
_OUTCOME_CHARS = 100


def state_sections(facts: Facts, budget_tokens: float) -> dict[str, Section[Any]]:
    """Where the work stands. Each section may take a third of what the more urgent ones have left."""
    todos = facts.todos
    # Under pressure, done items go first, and then those furthest ahead.
    todo_order = sorted(range(len(todos)), key=lambda at: todos[at].state is TodoState.DONE)
    wanted: dict[str, Section[Any]] = {
        layout.FILES_CHANGED: _paths(facts.files_changed[-_LISTED_STEPS:]),
        layout.TODOS: Section(todos, [f"- [{todo.state.value}] {todo.text}" for todo in todos]),
        layout.ERRORS: _steps([(step, 1) for step in facts.errors]),
        layout.LAST_SUCCESS: _steps([(facts.last_success, 1)] if facts.last_success else []),
        layout.FILES_READ: _paths(facts.files_read[-_LISTED_STEPS:]),
    }
    sections = {}
    for heading, whole in wanted.items():
        order = todo_order if heading == layout.TODOS else range(len(whole.items))[::-1]
        sections[heading] = _fitting(whole, order, budget_tokens / 3)
        budget_tokens -= section_tokens(sections[heading])
    return sections


def merged_steps(steps: Sequence[StepFact]) -> Section[StepFact]:
    """The section of all steps. A repeated one stands once, at its last turn and with its last outcome."""
    times: Counter[tuple[str, str, bool]] = Counter()
    latest: dict[tuple[str, str, bool], StepFact] = {}
    for step in steps:
        key = (step.tool, step.argument, step.failed)
        times[key] += 1
        latest.pop(key, None)
        latest[key] = step
    return _steps([(_shortened(step), times[key]) for key, step in list(latest.items())[-_LISTED_STEPS:]])


def latest_items(section: Section[Item], budget_tokens: float) -> Section[Item]:
    """As much of a section's end as fits."""
    return _fitting(section, range(len(section.items))[::-1], budget_tokens)


def section_tokens(section: Section[Any]) -> float:
    """A rough size, with the heading."""
    return rough_tokens("\n".join(section.lines)) + 6 if section.lines else 0


def _paths(paths: list[str]) -> Section[str]:
    return Section(paths, [f"- {path}" for path in paths])


def _steps(repeated: Sequence[tuple[StepFact, int]]) -> Section[StepFact]:
    # In a step's line, the arrow marks where the outcome begins.
    listed = [(replace(s, argument=s.argument.replace(layout.ARROW, " -> ")), times) for s, times in repeated]
    return Section([step for step, _ in listed], [layout.step_line(step, times) for step, times in listed])


def _shortened(step: StepFact) -> StepFact:
    argument = one_line(short_paths(step.argument), _ARGUMENT_CHARS)
    return replace(step, argument=argument, outcome=one_line(short_paths(step.outcome), _OUTCOME_CHARS))


def _fitting(whole: Section[Item], order: Sequence[int], budget_tokens: float) -> Section[Item]:
    """As many one-line items as fit, taken in `order` and listed as they were, with a note of any loss."""
    if section_tokens(whole) <= budget_tokens:
        return whole
    budget_tokens -= 12
    taken = []
    for at in order:
        budget_tokens -= rough_tokens(whole.lines[at]) + 0.25
        if budget_tokens < 0:
            break
        taken.append(at)
    taken.sort()
    lines = ["(others not listed)", *[whole.lines[at] for at in taken]] if taken else []
    return Section([whole.items[at] for at in taken], lines)
