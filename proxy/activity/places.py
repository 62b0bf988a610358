"""Where the work is, and which file a path means there."""

import re
from collections.abc import Sequence
from dataclasses import replace

from proxy.activity.actions import Action
from proxy.activity.files import is_absolute, joined

_NEW_BRANCH = re.compile(
    r"\bgit\b[^\n;&|]{0,300}?\b(?:checkout|switch|worktree add)\b[^\n;&|]{0,300}? -[bBcC] (\S+)"
)
_STATED_BRANCH = re.compile(
    r"(?:^On branch |^Switched to (?:a new )?branch '|\bworktree (?:at \S+ on branch |\(new branch '))"
    r"([\w./-]*\w)",
    re.MULTILINE,
)
_ENTERED_WORKTREE = re.compile(r"\bworktree at (/\S*[^\s.,])")
_READ_CHARS = 1000
_MOST_NAMESAKES = 50


def located(actions: Sequence[Action]) -> list[Action]:
    """The actions with one spelling for each file. A path in doubt stays as it is, as a file of its own."""
    absolute: dict[str, dict[str, None]] = {}
    for path in (path for action in actions for path in _paths_of(action) if is_absolute(path)):
        absolute.setdefault(_name(path), {})[joined("", path)] = None
    result, folder, stays = [], "", False

    def spelled(path: str) -> str:
        if not path or is_absolute(path := joined("", path)):
            return path
        namesakes = absolute.get(_name(path), {})
        if folder and (stays or joined(folder, path) in namesakes):
            return joined(folder, path)
        if folder and "/" not in path:
            return path
        fits = [full for full in list(namesakes)[:_MOST_NAMESAKES] if full.endswith(f"/{path}")]
        return fits[0] if len(fits) == 1 else path

    for action in actions:
        files = action.files
        if any(spelled(path) != path for path in _paths_of(action)):
            edits = [replace(edit, path=spelled(edit.path)) for edit in files.edits]
            read, printed = list(map(spelled, files.read)), spelled(files.printed)
            action = replace(action, files=replace(files, read=read, edits=edits, printed=printed))
        result.append(action)
        if files.folder:
            folder, stays = files.folder, files.moves
    return result


def latest_folder(actions: Sequence[Action]) -> tuple[str, int]:
    """The folder that the agent last named for its work, and in which turn."""
    for action in reversed(actions):
        if action.files.folder:
            return action.files.folder, action.turn
        if action.call.is_named(frozenset({"worktree"})) and (
            found := _ENTERED_WORKTREE.search(action.outcome.output, 0, _READ_CHARS)
        ):
            return found[1], action.turn
    return "", 0


def latest_branch(actions: Sequence[Action]) -> tuple[str, int]:
    """The git branch that the agent last made or was told that it is on, and in which turn."""
    for action in reversed(actions):
        command = action.call.command[:_READ_CHARS]
        if not action.outcome.failed and ("git" in command or action.call.is_named(frozenset({"worktree"}))):
            named = _STATED_BRANCH.findall(action.outcome.output, 0, _READ_CHARS)
            if named := _NEW_BRANCH.findall(command) or named:
                return named[-1].strip("'\""), action.turn
    return "", 0


def _paths_of(action: Action) -> list[str]:
    return [*action.files.read, *(edit.path for edit in action.files.edits)]


def _name(path: str) -> str:
    return path.rpartition("/")[2]
