"""What is known of an agent: its marks, how its sessions are laid out, and how it is launched."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from proxy.history.sources import Rule
from proxy.jsonio import JsonObject


@dataclass(frozen=True, slots=True)
class Helper:
    """A kind of call beside an agent's main thread. Any one of the regular expressions tells it."""

    thread: str
    """Its label: `side` or `subagent`, and what it is for. A bare `subagent` is named for its task."""
    system: str = ""
    """Matches at the start of a line of its system text."""
    last_message: str = ""
    """Matches at the start of a line of its last message."""
    header: tuple[str, str] = ("", "")
    """A header's name, and what is found in its value."""
    quote: str = ""
    """Finds, as the group `text`, a request of the user's that it repeats. That tells sessions apart."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Sessions:
    """What is known of one agent's sessions. Texts are regular expressions, unless they name a header."""

    id_header: str = ""
    parent_header: str = ""
    """Where a sub-agent has an id of its own, this has the id of the one that started it."""
    subagent_header: str = ""
    """Where a sub-agent shares the session's id, this has its own."""
    subagent_name: tuple[str, str] = ("", "")
    """A header's name, and how to find a better name than the id in it, as the group `name`."""
    helpers: tuple[Helper, ...] = ()

    folder: str = ""
    """Finds the working folder, as the group `folder`, in the system text or the opening."""
    request: str = ""
    """Narrows the user's message to what was typed, as the group `text`, where it has a template."""
    own_summary: str = ""
    """Is found in the message that it puts in place of a history that it has summarized."""
    stock_replies: tuple[str, ...] = ()
    """The exact replies that it writes in the model's name."""
    examples_end: str = ""
    """The exact message that follows its made-up examples."""

    def narrowed(self, message: str) -> str:
        """A user's message without the agent's template."""
        found = self.request and re.match(self.request, message, re.DOTALL)
        return (found["text"] if found else message).strip()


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

    def own_folder(self, variable: str, below_home: str) -> Path:
        return Path(self.environment.get(variable) or self.home / below_home)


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


Keys = tuple[str, ...]
"""The way to a value in nested tables."""


class UrlSetting(NamedTuple):
    """A base URL in an agent's settings."""

    keys: Keys
    version: str = "/v1"
    """The part of the path that the agent expects in it."""
    variable: str = ""
    """The variable that the agent goes by without it."""


@dataclass(frozen=True, kw_only=True)
class SettingsFile:
    """What `pleat connect` changes in an agent's own settings."""

    program: str
    path: Callable[[Command], Path]
    urls: Callable[[JsonObject], Sequence[UrlSetting]]
    """From the settings as they are. Raises UserError."""
    defaults: Mapping[Keys, str] = field(default_factory=dict)
    """Are set too, unless the user has."""
    allows_comments: bool = False
    """Where it is JSON."""
    parting_advice: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class Agent:
    """An agent's marks and conventions, as data."""

    name: str
    headers: Mapping[str, str] = field(default_factory=dict)
    """It is recognised by any one of these headers, whose value the regular expression matches."""
    system_text: str = ""
    """Or by this regular expression, found near the start of its system text."""
    launcher: Launcher | None = None
    """Set where `pleat run` has more to do than set the usual variables."""
    settings_file: SettingsFile | None = None
    sessions: Sessions = field(default_factory=Sessions)

    wrappers: tuple[str, ...] = ()
    """Tags that it puts around text of its own."""
    end_markers: tuple[tuple[str, str, str], ...] = ()
    """Wrappers that are not tags, at the end of a text: a name for each, its first line and its last."""
    sections: tuple[str, ...] = ()
    """Where it joins several texts in one system message: regular expressions for how each begins."""
    rules: tuple[Rule, ...] = ()
    """These are tried for an unrecognised client too, which may be a fork or sit behind a gateway."""
    rules_if_recognised: tuple[Rule, ...] = ()
    """Rules that would misread another client. They are tried last."""
