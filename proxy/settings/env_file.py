"""A file of environment variables: `NAME=value` on each line, taken literally but for quotes around it."""

import re
from collections.abc import Mapping
from pathlib import Path

from proxy.errors import UserError
from proxy.textfile import read_text

_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?(?P<name>\w+)\s*=\s*(['"]?)(?P<value>[^\0]*?)\2\s*""")


def read_env_file(path: Path) -> dict[str, str]:
    """Raises UserError, which never quotes a line: it may hold a key."""
    variables = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if found := _ASSIGNMENT.fullmatch(line):
            variables[found["name"]] = found["value"]
        elif line.strip() and not line.lstrip().startswith("#"):
            raise UserError(f"{path}, line {number}: write NAME=value, or start a comment with #.")
    return variables


def with_variables(text: str, variables: Mapping[str, str]) -> str:
    """A file's text with these values in place of the old ones. Its other lines stay."""
    kept = [
        line
        for line in (text.rstrip("\n").split("\n") if text else [])
        if not ((found := _ASSIGNMENT.fullmatch(line)) and found["name"] in variables)
    ]
    # Only JSON has line breaks, and there they are as good as spaces.
    added = [f"{name}='{' '.join(value.splitlines())}'" for name, value in variables.items()]
    return "\n".join([*kept, *added, ""])
