"""Where the work stands: the folder and branch, the to-do list, the changed files and the open failures."""

import posixpath
from collections.abc import Sequence

from proxy.activity import Action, Facts, TodoState, latest_branch, latest_folder
from proxy.text.lines import one_line, short_paths


def state_sections(actions: Sequence[Action], facts: Facts) -> list[str]:
    """The sections, the most needed first. Each is whole: a list that has been cut would mislead."""
    places = {"Folder": latest_folder(actions), "Branch": latest_branch(actions)}
    where = [f"{what}: {one_line(name, 500)} (turn {turn})" for what, (name, turn) in places.items() if name]
    todos = {
        f"- [{todo.state.value}] {f'#{todo.id} ' if todo.id else ''}{todo.text}": todo.state
        for todo in facts.todos
    }
    open_todos = [line for line, state in todos.items() if state is not TodoState.DONE]
    last_changes = {
        one_line(edit.path, 500): action.turn for action in actions for edit in action.files.edits
    }
    folder = _common_folder(list(last_changes))
    changed = [f"- {path.removeprefix(folder)} (turn {turn})" for path, turn in sorted(last_changes.items())]
    errors = [f"- turn {s.turn}: {s.tool} {short_paths(s.argument)} → {s.outcome}" for s in facts.errors]
    sections = {
        "## Where the work was last done": where,
        "## Open to-dos": open_todos,
        f"## Files changed, in {folder}" if folder else "## Files changed": changed,
        "## Failures that no later step made good": errors,
        "## Finished to-dos": [line for line in todos if open_todos and line not in open_todos],
    }
    return ["\n".join([heading, *lines]) for heading, lines in sections.items() if lines]


def _common_folder(paths: Sequence[str]) -> str:
    """The folder that holds all the paths, if there are several."""
    folder = posixpath.dirname(posixpath.commonprefix(list(paths)))
    return f"{folder}/" if len(paths) > 1 and folder.strip("/") else ""
