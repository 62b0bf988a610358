"""One line of the check's report."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "note", "problem"]


@dataclass(frozen=True, slots=True)
class CheckResult:
    """What one check found."""

    subject: str
    level: Level
    text: str
