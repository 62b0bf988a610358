"""Whether an agent has a shell, in which a request to unfold reaches no person and means nothing else."""

import re
from collections.abc import Sequence

from proxy.history.turn import Turn
from proxy.wire.request import Request
from proxy.wire.tools import tool_definitions

_SHELL = re.compile(r"bash|shell|terminal|^exec$|(?:exec|execute|run)_?(?:command|cmd)", re.IGNORECASE)


def has_shell(request: Request, turns: Sequence[Turn] = ()) -> bool:
    """Whether a tool on offer or in use is a shell, or the model's replies are themselves run as commands."""
    names = {name for entry in request.history.entries for name in entry.called}
    names.update(tool.name for tool in tool_definitions(request.field(request.wire.tools_field)))
    in_prose = any(step.call is None for turn in turns for step in turn.all_steps)
    return in_prose or any(map(_SHELL.search, names))
