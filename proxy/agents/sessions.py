"""How an agent's calls say which session they belong to, and what part they play in it."""

import re
from dataclasses import dataclass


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
