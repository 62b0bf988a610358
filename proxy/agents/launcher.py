"""What `pleat run` must know of an agent for which setting a variable is not enough."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Command:
    """An agent's command line, and where it runs."""

    arguments: Sequence[str]
    """The words after the program's name."""
    environment: Mapping[str, str]
    folder: Path
    on_terminal: bool = False

    @property
    def home(self) -> Path:
        return Path(self.environment.get("HOME") or Path.home())


@dataclass(frozen=True)
class Changes:
    """What sends an agent's calls through Pleat, beside the base URL variables."""

    arguments: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LaunchConfig:
    """One command's base URL, and how to replace it."""

    changes: Callable[[str, Path], Changes]
    """From Pleat's URL, and a private folder for files that lasts as long as the run."""
    earlier_url: str = ""
    """The base URL in the agent's own settings. It beats the variables."""
    url_source: str = ""
    """Where that URL is set, in words for the user."""
    objection: str = ""
    """Why that URL must not become the upstream."""
    own_variables: Mapping[str, str] = field(default_factory=dict)
    """The variables that the agent takes from its own settings."""


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """How one agent is put behind Pleat."""

    programs: tuple[str, ...]
    """The last part of its command's path, or of its package's name."""
    upstream_setting: str
    """Pleat's setting for the upstream that its calls go to."""
    hook_up: Callable[[Command], LaunchConfig | None]
    """Reads the agent's settings. None if the variables are all that can be set. Raises UserError."""
    hint: str
    """What to tell the user when no call came through."""
