"""A turn's steps, read for what they did."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from proxy.history.file_use import FileUse, file_use
from proxy.history.invocations import Invocation, call_in_prose, structured_call
from proxy.history.outcomes import StepOutcome, outcome_of
from proxy.history.sources import Source, Step

SHELL_TOOL = re.compile(r"bash|shell|terminal|^exec$|(?:exec|execute|run)_?(?:command|cmd)", re.IGNORECASE)
_WORKSPACE_TOOL = re.compile(
    r"(?i)ls|find|wait|write_stdin|(?:rip)?grep\w*|rg|glob\w*|list_?(?:dir|files|code)\w*|(?:apply_?)?patch"
    r"|(?:file|codebase)_?search|search_?(?:files?|code)\w*|read_?(?:many_?)?files?|edit|multi_?edit|write"
    r"|(?:task|todo)_?(?:list|get|read|output)"
)
_FETCHES = re.compile(r"(?:^|[;&|(] ?)(?:curl|wget|psql|mysql|sqlite3|mongosh) ")


@dataclass
class Action:
    """One step, with what it called, how that went and which files it touched."""

    turn: int
    call: Invocation
    outcome: StepOutcome
    files: FileUse
    in_prose: bool
    """The call is part of the turn's prose."""
    source: Source = Source.OUTPUT
    """Whose text its result is."""

    @property
    def attempted(self) -> FileUse:
        """What it did to files, or would have done had it not failed."""
        return file_use(self.call) if self.outcome.failed else self.files

    @cached_property
    def is_bookkeeping(self) -> bool:
        """Whether it does nothing but keep the to-do list."""
        call = self.call
        listed = any(isinstance(call.arguments.get(key), list) for key in ("todos", "plan"))
        return listed or call.tool.lower().replace("_", "") in ("taskcreate", "taskupdate", "updatetodolist")

    @cached_property
    def gathers(self) -> bool:
        """Whether its result is gathered material, such as a page, a query's rows or a sub-agent's report.

        All other output is of the workspace, where the agent can look again. An unknown tool gathers.
        """
        call, files = self.call, self.files
        if self.source is not Source.OUTPUT:
            return self.source is Source.AGENT
        if call.command and (self.in_prose or SHELL_TOOL.search(call.tool)):
            return _FETCHES.search(call.command, 0, 2000) is not None
        is_known = SHELL_TOOL.search(call.tool) or _WORKSPACE_TOOL.fullmatch(call.tool)
        return not (is_known or files.read or files.edits or self.is_bookkeeping or self.outcome.failed)

    @property
    def argument(self) -> str:
        """What it was about: the files that it edited, else its command, query or path."""
        if self.is_bookkeeping:
            return ""
        edited = dict.fromkeys(edit.path for edit in self.files.edits)
        command = self.call.command
        if edited and (not command or "*** Begin Patch" in command):
            return ", ".join(edited)
        return self.call.main_argument


def read_actions(turn: int, steps: Sequence[Step], prose: str) -> list[Action]:
    """An action for each step of a turn. A step without a call has it in the reply's `prose`."""
    actions: list[Action] = []
    spoken: Invocation | None = None
    for step in steps:
        if step.call:
            call = structured_call(step.call)
        else:
            call = spoken = spoken or call_in_prose(prose)
        repeated = step.call is None and bool(actions) and actions[-1].call is call
        files = FileUse() if repeated else file_use(call)
        result = step.result and replace(step.result, text=step.output)
        outcome = outcome_of(result, ran_command=bool(call.command), read_file=bool(files.read))
        if outcome.failed and not (outcome.ran and call.command and any(edit.whole for edit in files.edits)):
            # A command that writes a script and then runs it has written it, however the run ends.
            files = FileUse()
        elif files.edits and not call.command and step.result:
            outcome.gist = "done"
        action = Action(turn, call, outcome, files, step.call is None, step.source)
        if action.is_bookkeeping and step.result and not outcome.failed:
            outcome.gist = "done"
        actions.append(action)
    return actions
