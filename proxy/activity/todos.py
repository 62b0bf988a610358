"""The agent's latest to-do list, from the tools and check lists that agents keep one with."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

from proxy.activity.actions import Action
from proxy.activity.invocations import Invocation
from proxy.jsonio import as_list, as_object
from proxy.text.lines import head_and_tail, one_line, strings_in

_ITEM_CHARS = 200
_MOST_ITEMS = 100
_LIST_KEYS = ("todos", "plan", "tasks", "todolist", "tasklist", "taskprogress")
_TEXT_KEYS = ("content", "step", "subject", "title", "description", "text", "task")
_CHECK_BOX = re.compile(r"^[ \t]{0,8}(?:[-*] |\d{1,3}\. )?\[([ xX~>-])\] (.+)", re.MULTILINE)
_NUMBER = re.compile(r"\d{1,9}")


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
