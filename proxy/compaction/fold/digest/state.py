"""Where the work stands: the files changed, the to-do list and the errors not yet made good."""

from collections.abc import Sequence
from itertools import takewhile

from proxy.activity import Facts, TodoState
from proxy.text.lines import rough_tokens, short_paths

_LONG_FOLDER_CHARS = 24


def state_text(facts: Facts, outline: str, budget_tokens: float) -> str:
    """Each section may take half of what the more urgent ones have left, and the last all of it."""
    read = [] if all(path in outline for path in facts.files_read) else facts.files_read
    folder = _shared_folder(read)
    open_first = sorted(facts.todos, key=lambda todo: todo.state is TodoState.DONE)
    errors = [f"- turn {s.turn}: {s.tool} {short_paths(s.argument)} → {s.outcome}" for s in facts.errors]
    wanted = {
        "## Files changed": ([f"- {path}" for path in facts.files_changed], None),
        "## To-do list": (
            [f"- [{todo.state.value}] {todo.text}" for todo in facts.todos],
            [facts.todos.index(todo) for todo in open_first],
        ),
        "## Failures that no later step made good": (errors, None),
        f"## Files read{f', in {folder}' * bool(folder)}": (
            [f"- {path[len(folder) :] or '.'}" for path in read],
            None,
        ),
    }
    sections = []
    for left, (heading, (lines, order)) in zip((2, 2, 2, 1), wanted.items(), strict=True):
        if shown := _fitting(
            lines, order or range(len(lines))[::-1], budget_tokens / left - rough_tokens(heading)
        ):
            sections.append("\n".join([heading, *shown]))
            budget_tokens -= rough_tokens(sections[-1])
    return "\n\n".join(sections)


def _shared_folder(paths: Sequence[str]) -> str:
    """The folder that holds them all, where saying it once leaves room for more of them."""
    levels = zip(*(path.split("/") for path in paths), strict=False)
    folder = "".join(f"{names[0]}/" for names in takewhile(lambda names: len(set(names)) == 1, levels))
    return folder if len(paths) > 2 and len(folder) >= _LONG_FOLDER_CHARS else ""


def _fitting(lines: list[str], order: Sequence[int], budget_tokens: float) -> list[str]:
    """As many lines as fit, taken in `order` and listed as they were, with a note of any loss."""
    taken = []
    for at in order:
        if (budget_tokens := budget_tokens - rough_tokens(lines[at]) - 1) < 0:
            break
        taken.append(at)
    missing = len(lines) - len(taken)
    return [lines[at] for at in sorted(taken)] + [f"({missing} more)"] * bool(taken and missing)
