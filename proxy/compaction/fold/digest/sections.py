"""The facts as lines of a digest, each section within its budget."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from proxy.activity.facts import Facts, StepFact
from proxy.activity.todos import TodoState
from proxy.compaction.fold.digest import layout
from proxy.text.lines import one_line, rough_tokens, short_paths

_LISTED_STEPS = 2000
_ARGUMENT_CHARS = 100
_OUTCOME_CHARS = 100


def state_sections(facts: Facts, budget_tokens: float) -> dict[str, list[str]]:
    """Where the work stands. Each section may take a third of what the more urgent ones have left."""
    todos = [f"- [{todo.state.value}] {todo.text}" for todo in facts.todos]
    # Under pressure, done items go first, and then those furthest ahead.
    todo_order = sorted(range(len(todos)), key=lambda at: facts.todos[at].state is TodoState.DONE)
    wanted = {
        layout.FILES_CHANGED: [f"- {path}" for path in facts.files_changed[-_LISTED_STEPS:]],
        layout.TODOS: todos,
        layout.ERRORS: [layout.step_line(step) for step in facts.errors],
        layout.LAST_SUCCESS: [layout.step_line(facts.last_success)] if facts.last_success else [],
        layout.FILES_READ: [f"- {path}" for path in facts.files_read[-_LISTED_STEPS:]],
    }
    sections = {}
    for heading, lines in wanted.items():
        order = todo_order if heading == layout.TODOS else range(len(lines))[::-1]
        sections[heading] = _fitting(lines, order, budget_tokens / 3)
        budget_tokens -= section_tokens(sections[heading])
    return sections


def merged_steps(steps: Sequence[StepFact]) -> list[str]:
    """A repeated step stands once, at its last turn and with its last outcome."""
    times: Counter[tuple[str, str, bool]] = Counter()
    latest: dict[tuple[str, str, bool], StepFact] = {}
    for step in steps:
        key = (step.tool, step.argument, step.failed)
        times[key] += 1
        latest.pop(key, None)
        latest[key] = step
    return [layout.step_line(_brief(step), times[key]) for key, step in list(latest.items())[-_LISTED_STEPS:]]


def latest_lines(lines: list[str], budget_tokens: float) -> list[str]:
    return _fitting(lines, range(len(lines))[::-1], budget_tokens)


def section_tokens(lines: Sequence[str]) -> float:
    return rough_tokens("\n".join(lines)) + 6 if lines else 0


def _brief(step: StepFact) -> StepFact:
    argument = one_line(short_paths(step.argument), _ARGUMENT_CHARS)
    return replace(step, argument=argument, outcome=one_line(short_paths(step.outcome), _OUTCOME_CHARS))


def _fitting(lines: list[str], order: Sequence[int], budget_tokens: float) -> list[str]:
    """As many as fit, taken in `order` and listed as they were. It says when some are missing."""
    if section_tokens(lines) <= budget_tokens:
        return lines
    budget_tokens -= 12
    taken = []
    for at in order:
        budget_tokens -= rough_tokens(lines[at]) + 0.25
        if budget_tokens < 0:
            break
        taken.append(at)
    return ["(others not listed)", *[lines[at] for at in sorted(taken)]] if taken else []
