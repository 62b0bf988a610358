"""Where the work stands: its steps, its folder and files, its to-do list and its errors."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from proxy.history.actions import Action
from proxy.history.file_use import is_absolute, joined
from proxy.history.invocations import Invocation
from proxy.history.outcomes import NO_RESULT
from proxy.history.sources import Source
from proxy.history.turn import Turn
from proxy.jsonio import as_list, as_object
from proxy.text import head_and_tail, one_line, strings_in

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

_ITEM_CHARS = 200
_MOST_ITEMS = 100
_LIST_KEYS = ("todos", "plan", "tasks", "todolist", "tasklist", "taskprogress")
_TEXT_KEYS = ("content", "step", "subject", "title", "description", "text", "task")
_CHECK_BOX = re.compile(r"^[ \t]{0,8}(?:[-*] |\d{1,3}\. )?\[([ xX~>-])\] (.+)", re.MULTILINE)
_NUMBER = re.compile(r"\d{1,9}")

_ARGUMENT_CHARS = 160
_MOST_ERRORS = 5
_RECENT_STEPS = 40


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


class TodoState(Enum):
    """How far an item has come. The value is the mark in its check box."""

    PENDING = " "
    IN_PROGRESS = ">"
    DONE = "x"


@dataclass(frozen=True, slots=True)
class Todo:
    text: str
    state: TodoState
    id: str = ""
    """What the agent calls it when it updates it, if it has to."""


_STATES = {
    **dict.fromkeys(("completed", "complete", "done", "x"), TodoState.DONE),
    **dict.fromkeys(("in_progress", "in-progress", "active", ">", "-", "~"), TodoState.IN_PROGRESS),
}
_DROPPED = ("cancelled", "canceled", "deleted")


def latest_todos(actions: Iterable[Action]) -> list[Todo]:
    """The to-do list as these actions left it."""
    items: dict[str, Todo] = {}
    for action in actions:
        call = action.call
        if action.outcome.failed:
            continue
        if (listed := _whole_list(call)) is not None:
            items = {item.id or str(number): item for number, item in enumerate(listed, 1)}
        elif call.is_named(frozenset({"task", "todo"})):
            _apply_change(items, call, action.outcome.output)
    return list(items.values())[-_MOST_ITEMS:]


def check_list(text: str) -> list[Todo]:
    """The items of the Markdown check lists in a text."""
    return [
        Todo(one_line(item, _ITEM_CHARS), _state(mark))
        for mark, item in _CHECK_BOX.findall(head_and_tail(text))
    ]


def _state(status: str) -> TodoState:
    return _STATES.get(status.lower(), TodoState.PENDING)


def _id(call: Invocation) -> str:
    return one_line(
        "".join(strings_in(call.arguments.get("taskid", call.arguments.get("id")), 1)), _ITEM_CHARS
    )


def _whole_list(call: Invocation) -> list[Todo] | None:
    for key in _LIST_KEYS:
        value = call.arguments.get(key)
        if isinstance(value, str) and (boxes := check_list(value)):
            return boxes
        entries = [Invocation("", as_object(entry)) for entry in as_list(value)[:_MOST_ITEMS]]
        if (value == [] and key == "todos") or any(entry.first("status") for entry in entries):
            return [
                Todo(
                    one_line(entry.first(*_TEXT_KEYS), _ITEM_CHARS), _state(entry.first("status")), _id(entry)
                )
                for entry in entries
                if entry.first(*_TEXT_KEYS) and entry.first("status") not in _DROPPED
            ]
    return None


def _apply_change(items: dict[str, Todo], call: Invocation, output: str) -> None:
    """Apply a call that adds or updates a single item, as some agents make them."""
    if call.is_named(frozenset({"create", "add"})) and (text := call.first(*_TEXT_KEYS)):
        number = _NUMBER.search(output[:100])
        key = number[0] if number else str(len(items) + 1)
        items[key] = Todo(one_line(text, _ITEM_CHARS), _state(""), key)
        return
    key = _id(call)
    if key in items and (status := call.first("status")):
        if status in _DROPPED:
            del items[key]
        else:
            items[key] = replace(items[key], state=_state(status))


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


def facts_of(turns: Iterable[Turn]) -> Facts:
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
