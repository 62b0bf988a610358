"""What a reader of logs is, and what it yields."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from proxy.history.message import Message, Role
from proxy.jsonio import JsonObject
from proxy.simulator import Api, Tool
from proxy.upstream.prices import Price
from proxy.wire.reply import Usage

ThreadKey = tuple[str, str, str]
"""An agent, a session, and one of its sub-agents or none."""


@dataclass(slots=True, eq=False, repr=False)
class MessageChain:
    """A message and all that came before it. Histories share their beginnings, so a rewind costs nothing.

    Messages are as the model was sent them: a whole reply is one, and its results follow it. Those of an
    agent's log hold text only, with a mark such as `[image]` for anything else. What the log lacks, such
    as the system text, is left out: a replay restores its size from the recorded usage.
    """

    message: Message
    before: "MessageChain | None" = None

    def messages(self) -> list[Message]:
        found: list[Message] = []
        at: MessageChain | None = self
        while at:
            found.append(at.message)
            at = at.before
        return found[::-1]


@dataclass(eq=False)
class SavedConversation:
    """A finished conversation without its usage. Each assistant message is the reply to one call."""

    name: str
    messages: list[Message]
    tools: Sequence[Tool] = ()
    model: str = ""
    api: Api = "chat"
    seconds: dict[int, float] = field(default_factory=dict)
    """When a message was written, by its position, where the file says so."""

    @property
    def replies(self) -> list[int]:
        """The position of each reply. A greeting that opens the dialogue answered no call."""
        return [at for at, message in enumerate(self.messages) if message.role is Role.ASSISTANT and at]


@dataclass(slots=True, kw_only=True, eq=False)
class LoggedCall:
    """One paid request, also if it was rewound later. Its reader sets the fields up to `saved`."""

    id: str
    """The same in every copy of the call, in any file, and unlike that of any other call of this agent.

    Of several copies, the one with the most tokens counts. Of equal ones it is the earliest, then one
    that is no sub-agent's, then that in the oldest file.
    """
    at_seconds: float
    """Unix time."""
    model: str
    """As the provider names it. Empty if the log does not say."""
    usage: Usage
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
    history: MessageChain | None = None
    """Ends with the reply; the rest is the prompt. After the agent's own compaction it starts anew."""
    saved: SavedConversation | None = None
    """The conversation that it is from, if no agent logged it. The simulator then gives it its usage."""

    file: "LogFile" = field(init=False, repr=False)
    """Where an agent logged it."""
    counted: bool = True
    """False before the period. Such a call is played, as what led up to later ones, and is in no figure."""
    price: Price | None = None
    cost_nanos: int = 0

    @property
    def thread(self) -> ThreadKey:
        return self.file.reader.agent, self.session, self.subagent

    def cost_of(self, usage: Usage) -> int:
        """What that usage costs at this call's price, in nanodollars."""
        return self.price.cost(usage).total_nanos if self.price else 0


@dataclass(frozen=True, slots=True)
class Flaw:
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


@dataclass(frozen=True, kw_only=True)
class LogReader:
    """Where one agent keeps its logs, and how to read them. Nothing here writes, or looks at `os.environ`."""

    agent: str
    """The `name` of its `Agent`. Empty for saved conversations."""
    title: str
    """Its name for people."""
    command: str
    """The program's name."""
    own_setup: str = ""
    """Where its base URL is set, if `pleat run` cannot do that."""
    folders: Callable[[Path, Mapping[str, str]], Iterable[Path]]
    """Where to look, given the home folder and the environment. They need not exist, and may be logs."""
    patterns: tuple[str, ...]
    """Globs for the names of its logs, at any depth in those folders. A log may be compressed as well."""
    recognises: Callable[[Path, list[JsonObject]], bool]
    """Whether a file is its log, given the first records. No two agents' readers may take the same file."""
    read: Callable[[Path, Wanted], Iterator[LoggedCall | Flaw]]
    """A log's calls, in order within each session, as it goes. It may open the log's other files.

    A call is complete when it is yielded. If the reader raises, what it has yielded still counts, and
    the log is reported as read in part.
    """
    main_file: Callable[[Path], Path] = lambda path: path
    """The file that stands for a log of several, given any of them."""
    changed_seconds: Callable[[Path], float] = lambda path: path.stat().st_mtime
    """When a log was last written to. One that is older than the period is not opened."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """Headers by which Pleat recognises the agent, so that a replay applies its rules."""
    api: Api = "chat"
    """The format that it speaks. Claude and Gemini models are replayed in their own."""


@dataclass(frozen=True, eq=False, slots=True)
class LogFile:
    """One log, with its reader."""

    reader: LogReader
    path: Path
    size_bytes: int = 0
    changed_seconds: float = 0
    named: bool = False
    """The user named it, or the folder that it lies directly in."""

    def read(self, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
        """What the reader yields. Whatever stops it is a flaw of this file, and no other file suffers."""
        try:
            yield from self.reader.read(self.path, wanted)
        except OSError as fault:
            yield unreadable(fault)
        except Exception as fault:
            yield Flaw(f"a record that stopped the reader ({type(fault).__name__})")


def unreadable(fault: OSError) -> Flaw:
    return Flaw(f"cannot be read ({fault.strerror})")


def total_tokens(usage: Usage) -> int:
    return usage.input_tokens + usage.output_tokens
