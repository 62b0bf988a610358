"""The description of one agent."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from proxy.agents.launcher import Launcher
from proxy.agents.sessions import Sessions
from proxy.history.sources import Rule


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
