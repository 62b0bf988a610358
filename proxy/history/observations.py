"""Tell tool output that an agent sends as a user message from the user's own words."""

import re
from collections.abc import Sequence

_BUILT_IN = re.compile(
    r"""\s*(?:
        <(?:returncode|exception|output|stdout|observation|function_results?
            |tool[_-]?(?:result|response|output)s?)[\s>]
      | \[[a-z_]+(?:\ [^\n]{0,400})?\]\ Result:
      | (?:observation|tool\ (?:output|result|response)|code\ output|command\ output)(?:\ \d+)?:
      | execution\ result\ of\ | exit\ ?code:\ -?\d | call\ id:\ \S+\s+observation:
      | \{\s*"(?:returncode|exit_code|stdout)"\s*:
      | the\ last\ command\ <command> | please\ always\ provide\ exactly\ one\ action
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# Cline and its forks deliver what the user typed inside the result of the tool that asked for it.
_USER_REPLY = re.compile(
    r"\s*\[(?:ask_followup_question|attempt_completion|plan_mode_respond)\b[^\n]*\] Result:"
)
_LOOKED_AT_CHARS = 2000


class ObservationRules:
    """Recognises tool output by how it starts: by built-in patterns, and by those in the settings."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]

    def is_observation(self, text: str) -> bool:
        start = text[:_LOOKED_AT_CHARS]
        if any(pattern.search(start) for pattern in self._patterns):
            return True
        return bool(_BUILT_IN.match(start)) and not _USER_REPLY.match(start)
