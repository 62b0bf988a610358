"""What an agent did: its steps, files, outcomes, to-do list, loops and skills."""

from proxy.activity.actions import SHELL_TOOL, Action
from proxy.activity.facts import Facts, StepFact, facts_of, facts_of_actions
from proxy.activity.files import Edit, file_use
from proxy.activity.invocations import structured_call
from proxy.activity.loops import Loop, find_loops
from proxy.activity.outcomes import CLEARED
from proxy.activity.places import latest_branch, latest_folder, located
from proxy.activity.skills import find_skills
from proxy.activity.todos import Todo, TodoState

__all__ = [
    "CLEARED",
    "SHELL_TOOL",
    "Action",
    "Edit",
    "Facts",
    "Loop",
    "StepFact",
    "Todo",
    "TodoState",
    "facts_of",
    "facts_of_actions",
    "file_use",
    "find_loops",
    "find_skills",
    "latest_branch",
    "latest_folder",
    "located",
    "structured_call",
]
