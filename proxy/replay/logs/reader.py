"""What a reader of an agent's own logs is, and what it yields.

An agent's reader is the `READER` of `log.py` in that agent's package.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from proxy.history.message import Message
from proxy.jsonio import JsonObject


@dataclass(frozen=True, slots=True)
class RecordedUsage:
    """The tokens of one call. The first three are disjoint and add up to the input."""

    uncached_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    long_cache_write_tokens: int = 0
    """The part of the writes that is kept for an hour."""
    output_tokens: int = 0
    """With the reasoning."""
    reasoning_tokens: int = 0
    web_searches: int = 0

    @property
    def input_tokens(self) -> int:
        return self.uncached_tokens + self.cache_read_tokens + self.cache_write_tokens

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(slots=True, eq=False, repr=False)
class History:
    """A message and all that came before it. Histories share their beginnings, so a rewind costs nothing.

    Messages are as the model was sent them: a whole reply is one, and its results follow it. They hold
    text only, with a mark such as `[image]` for anything else. What the log lacks, such as the system
    text, is left out: a replay restores its size from the recorded usage.
    """

    message: Message
    before: "History | None" = None

    def messages(self) -> list[Message]:
        found: list[Message] = []
        at: History | None = self
        while at:
            found.append(at.message)
            at = at.before
        return found[::-1]


@dataclass(slots=True, kw_only=True)
class RecordedCall:
    """One paid request, also if it was rewound later."""

    id: str
    """The same in every copy of the call, in any file, and unlike that of any other call of this agent.

    Of several copies, the one with the most tokens counts. Of equal ones it is the earliest, then one
    that is no sub-agent's, then that in the oldest file.
    """
    at_seconds: float
    """Unix time."""
    model: str
    """As the provider names it. Empty if the log does not say."""
    usage: RecordedUsage
    session: str
    """The id of the user's session. A sub-agent has its parent's, where the log says which that is."""
    subagent: str = ""
    """The sub-agent's own id. Empty in the main thread."""
    forked_from: str = ""
    """The session whose history this thread began with. Not needed where the log repeats its calls."""
    service_tier: str = ""
    """Such as `fast` or `flex`, which change the price."""
    output_is_short: bool = False
    """The log never got the final count of the output."""
    project: str = ""
    """The working folder, or the best name that the log has for it."""
    aside: bool = False
    """The log has its usage but no history for it, as with a title or a summary. It costs the same anyway."""
    history: History | None = None
    """Ends with the reply; the rest is the prompt. After the agent's own compaction it starts anew."""


@dataclass(frozen=True, slots=True)
class Unread:
    """A part of a log that may have held a call or a message, and was not understood.

    Records that are known to hold neither are passed over in silence.
    """

    problem: str
    """In a few words that are the same for each of its kind, such as `a reply without usage`."""
    where: str = ""
    """Such as `line 12`."""


@dataclass(frozen=True, slots=True)
class Wanted:
    """What a reader may leave out to save time and memory. To yield more does no harm."""

    since_seconds: float = 0
    """Earlier calls are not needed, except as the history of later ones."""
    histories_of: Container[str] | None = None
    """The sessions whose calls need their `history`. None stands for all."""

    def history(self, session: str) -> bool:
        return self.histories_of is None or session in self.histories_of


Found = RecordedCall | Unread


@dataclass(frozen=True, kw_only=True)
class LogReader:
    """Where one agent keeps its logs, and how to read them. Nothing here writes, or looks at `os.environ`."""

    agent: str
    """The `name` of its `Agent`."""
    title: str
    """Its name for people."""
    command: str
    """The program's name."""
    own_setup: str = ""
    """Where its base URL is set, if `pleat run` cannot do that."""
    folders: Callable[[Path, Mapping[str, str]], Iterable[Path]]
    """Where to look, given the home folder and the environment. They need not exist, and may be logs."""
    patterns: tuple[str, ...]
    """Globs for the names of its logs, at any depth in those folders or in one that the user names."""
    recognises: Callable[[Path, list[JsonObject]], bool]
    """Whether a file with such a name, or any that the user names, is its log.

    It is given the file's `first_records`. Two readers must never take the same file.
    """
    read: Callable[[Path, Wanted], Iterator[Found]]
    """A log's calls, in order within each session, as it goes. It may open the log's other files.

    A call is complete when it is yielded. If the reader raises, what it has yielded still counts, and
    the log is reported as read in part.
    """
    changed_seconds: Callable[[Path], float] = lambda path: path.stat().st_mtime
    """When a log was last written to. One that is older than the period is not opened."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """Headers by which Pleat recognises the agent, so that a replay applies its rules."""
    uses_responses: bool = False
    """It speaks Responses rather than Chat. Claude and Gemini models are replayed in their own formats."""
