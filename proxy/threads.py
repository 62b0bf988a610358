"""Threads: each line of a history, as this process last saw it.

This is the one place that asks which earlier request a new one continues. Its invariants:

- Each request gets a `Thread` of its own, made from that of the request that it continues, or else from that
  of a sibling with the same root. So a fork shares its trunk, and never disturbs another fork.
- Warm equals cold. Losing a thread may cost time, or move the moment of a compaction. It never changes what a
  checkpoint says: a parsed turn is handed on only if each of its messages has the very same bytes.
- Threads of different callers, audiences, named conversations or sub-agents never meet.
"""

import asyncio
import sys
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import compress, count
from operator import attrgetter, is_not, ne

from msgspec import Struct

from proxy.bounded import Cache, Memory
from proxy.compaction import Checkpoint, Corpora, SummaryRecord
from proxy.history.attribution import Conventions
from proxy.history.entry import Entry
from proxy.history.history import History
from proxy.history.turn import Turn
from proxy.store.records import Anchor
from proxy.upstream.prompt_cache import CacheTrail
from proxy.wire.content import ToolDefinition
from proxy.wire.reply import Usage
from proxy.wire.request import Request

_LOOKED_BACK_REPLIES = 5  # other processes may have served the calls between
_LEAST_BYTES = 3000  # a shorter first call is too short to be cached, or to show how a model counts
_MOVING_MESSAGES = 128  # a client that changes more than these is not moving a note along
_VOIDED_SUMMARIES = 2
_MESSAGE_BYTES, _TOOL_BYTES = 100, 200
_PARSED_PER_BYTE, _SEARCHED_PER_CHAR = 2, 4  # a text, and the objects around it
_AS_READ = attrgetter("fingerprint", "results_hash", "signed", "overhead_tokens")


class Match(Struct, frozen=True):
    """What is stored for the longest prefixes of a history."""

    checkpoint: Checkpoint | None = None
    summary: SummaryRecord | None = None
    """The farthest-reaching one, if it is newer than the checkpoint's own."""
    refused: tuple[Anchor, ...] = ()
    """The checkpoints of this history that a provider has refused."""


class Head(Struct, frozen=True):
    """A prompt's tools and system text. They are decoded only when their fingerprints change."""

    tools_key: bytes
    tools: tuple[ToolDefinition, ...]
    system_key: bytes
    system_text: str


class BilledPrompt(Struct, frozen=True, kw_only=True):
    """A forwarded prompt whose usage the provider has reported, to compare the next one with."""

    at_ms: int
    conversation: str
    upstream: str
    model: str
    head: Head
    settings: dict[str, int]
    """A hash of each field that the cache depends on."""
    entries: list[Entry]
    """The client's messages, without the leading system messages."""
    checkpoint_id: str
    folded_end: int
    untouched_from: int
    unmarked: bool
    """The provider caches only up to a marker, and the history has none."""
    usage: Usage
    misses: tuple[str, ...] = ()
    """The causes of the last few misses in a row, its own last."""


@dataclass(slots=True)
class LoopState:
    """What the latest look for a loop has found. The look may end after the next call has begun."""

    looked_at_turn: int | None = None
    is_running: bool = False


@dataclass(slots=True, eq=False)
class Thread:
    """All that this process remembers of one line of a history.

    Positions leave out the leading system text.
    """

    # The request.
    scope: object = None
    root: str = ""
    entries: Sequence[Entry] = ()
    chain: Sequence[bytes] = ()
    turns: int = 0
    leading_entries: Sequence[Entry] = ()
    conventions: Conventions | None = None
    parsed: dict[int, Turn] = field(default_factory=dict)
    corpora: Corpora = field(default_factory=dict)

    # How it differs from the requests before it.
    only_grew: bool = False
    """It is the previous request with at most one more turn, so no other process has served it since."""
    changed_tails: tuple[int, int] = (0, 0)
    """How many messages at the end of the request before were changed, by each of the last two."""
    new_roots: int = 0
    """Calls in a row on which the client changed how its history begins."""
    voided_summaries: int = 0
    """Summaries in a row that the client has made useless, by changing what they cover."""
    summary_wanted: tuple[int, int] = (0, 0)
    """The end of the last summary that was wanted, and the history's length then."""

    # What its calls have shown.
    conversation: str = ""
    last_call_failed: bool = False
    context_level: str = "normal"
    cache: CacheTrail | None = None
    billed: BilledPrompt | None = None
    token_ratios: dict[tuple[str, str], float] = field(default_factory=dict)
    """By upstream and model, the provider's tokens for each of Pleat's. Forks get a copy."""
    folded_tokens: tuple[int, int] = (0, 0)
    """What its checkpoint has taken off the prompt, in Pleat's count and in the provider's."""
    loop: LoopState = field(default_factory=LoopState)

    # Its compaction.
    match: tuple[object, Match] | None = None
    """What was last found for it, with the limits and system text that it was found for."""
    next_weighing: tuple[object, int] = ((), 0)
    """For one checkpoint, summary and price, the turn before which no compaction will pay."""
    reading_ahead: asyncio.Future[None] | None = None
    """Parses a long history that Pleat has joined midway, while its calls go on."""
    last_payer: list[Sequence[bytes]] = field(default_factory=list)
    """Shared by all forks: the chain of the one that last compacted for money, if any has."""
    own_payment: Sequence[bytes] = ()

    @property
    def slides(self) -> bool:
        """Whether the client changes how its history begins on every call, so that no checkpoint lasts."""
        return self.new_roots > 1

    @property
    def settled_length(self) -> int | None:
        """Where the messages begin that the client keeps changing, as with a note that moves along."""
        return len(self.entries) - max(self.changed_tails) if all(self.changed_tails) else None

    def want_summary(self, length: int) -> bool:
        """Note that a summary of so many messages is wanted. Returns whether one is likely to be used."""
        wanted_length, wanted_at = self.summary_wanted
        if wanted_length and wanted_at < len(self.entries):
            self.voided_summaries = 0
        self.summary_wanted = (length, len(self.entries))
        return not self.slides and self.voided_summaries < _VOIDED_SUMMARIES

    def pay_for_compaction(self) -> None:
        """Note that this fork has used what the trunk has cost as a reason to compact."""
        self.own_payment = self.chain
        self.last_payer[:] = [self.chain]

    @property
    def paid_length(self) -> int:
        """The trunk whose cost another fork has already used as a reason to compact. It counts only once."""
        others = [chain for chain in self.last_payer if chain is not self.own_payment]
        return _first(map(ne, others[0], self.chain), min(len(others[0]), len(self.chain))) if others else 0

    def size_bytes(self, history: History) -> int:
        parsed_bytes = len(history.body) * len(self.parsed) // (self.turns + 1)
        searched_chars = sum(corpus.chars for corpus in list(self.corpora.values()))
        size_bytes = _PARSED_PER_BYTE * parsed_bytes + _SEARCHED_PER_CHAR * searched_chars
        if self.billed:
            head = self.billed.head
            size_bytes += sys.getsizeof(head.system_text) + _TOOL_BYTES * len(head.tools)
        if self.match and (checkpoint := self.match[1].checkpoint):
            size_bytes += checkpoint.size_bytes
        return size_bytes + _MESSAGE_BYTES * len(self.entries)


class Threads:
    """Finds the thread that a request continues: by its exact start, by a recent reply, or by its root."""

    def __init__(self, memory: Memory) -> None:
        self._threads: Cache[tuple[object, ...], Thread | bytes] = Cache(memory)
        """Under the hash of its messages, a thread. Under its root and its latest exchange, that hash."""

    def resize(self, thread: Thread, history: History) -> None:
        """Take in how much a thread holds now that its call has ended."""
        if thread.chain and self._threads.get(key := (thread.scope, thread.chain[-1])) is thread:
            self._threads.put(key, thread, thread.size_bytes(history))

    def follow(self, request: Request, name: str, *, keeps: bool = True) -> Thread:
        """A thread for this request, which later ones find if it `keeps`. `name` is the client's for it."""
        history, turns = request.history, len(request.history.turn_starts)
        if not turns and len(request.body) < _LEAST_BYTES:
            return Thread()
        scope = (history.index.seed, history.audience, request.sender.thread, name)
        earlier, is_same_line = self._earlier(history, scope)
        # Other runs may open in the same way, so the thread of a first call stays for them.
        replaces = bool(keeps and earlier and is_same_line and earlier.turns)
        thread = (
            _continued(earlier, history, is_same_line=is_same_line, replaces=replaces)
            if earlier
            else Thread()
        )
        thread.scope, thread.root, thread.turns = scope, history.root, turns
        thread.conventions = history.conventions
        thread.leading_entries, thread.entries = (
            history.entries[: history.leading],
            history.entries[history.leading :],
        )
        thread.chain, history.parsed = history.index.chain[history.leading :], thread.parsed
        if not (keeps and thread.chain):
            return thread
        if earlier and replaces:
            self._threads.drop((scope, earlier.chain[-1]))
        self._threads.put((scope, thread.chain[-1]), thread, thread.size_bytes(history))
        for alias in (thread.root, history.exchange(turns)) if turns else ():
            self._threads.put((scope, alias), thread.chain[-1])
        return thread

    def _earlier(self, history: History, scope: object) -> tuple[Thread | None, bool]:
        """The thread to go on from, and whether the request continues it, or is only its sibling."""
        for key, is_same_line in _keys(history):
            found = self._threads.get((scope, key))
            found = self._threads.get((scope, found)) if isinstance(found, bytes) else found
            if isinstance(found, Thread):
                return found, is_same_line
        return None, False


def _keys(history: History) -> Iterator[tuple[bytes | str, bool]]:
    """Where to look for an earlier request, the surest first, and whether it would be of the same line."""
    chain, starts = history.index.chain, history.turn_starts
    if len(starts) > 1:
        yield chain[starts[-1] - 1], True
    yield chain[-1], True  # a retry
    if not starts:
        return
    replies = range(len(starts), 0, -1)[:_LOOKED_BACK_REPLIES]
    for reply in replies:
        if reply > 1:  # the request that this reply answered, as it was or with changes
            yield chain[starts[reply - 1] - 1], True
            yield history.exchange(reply - 1), True
    yield history.exchange(len(starts)), False
    yield history.root, False
    yield chain[starts[0] - 1], len(starts) == 1


def _continued(earlier: Thread, history: History, *, is_same_line: bool, replaces: bool) -> Thread:
    """A thread for a history, from an earlier one. This is the one comparison of the two."""
    thread, before, now = copy(earlier), earlier.entries, history.entries[history.leading :]
    shortest, turns = min(len(before), len(now)), len(history.turn_starts)
    same_bytes = _first(map(is_not, before, now), shortest)
    same_text = same_bytes + first_change(before[same_bytes:], now[same_bytes:])
    same_start = earlier.leading_entries == history.entries[: history.leading]
    if not (
        replaces and same_start and same_bytes == len(before) and earlier.conventions is history.conventions
    ):
        thread.parsed, thread.corpora = _still_valid(earlier, history, same_bytes)
    thread.token_ratios = dict(earlier.token_ratios)
    thread.only_grew = same_text == len(before) and turns <= earlier.turns + 1
    if earlier.root != history.root:
        thread.conversation, thread.last_payer, thread.only_grew = "", [], False
    if not is_same_line:
        thread.billed, thread.loop, thread.summary_wanted = None, LoopState(), (0, 0)
        thread.own_payment = earlier.own_payment if len(earlier.own_payment) <= same_text else ()
        return thread
    if same_text == len(before) == len(now):  # a retry
        return thread
    thread.new_roots = earlier.new_roots + 1 if earlier.turns and earlier.root != history.root else 0
    # A cleared result voids the provider's cache, but neither a checkpoint nor a summary.
    pairs = list(zip(before[same_text:], now[same_text:], strict=False))
    same_messages = same_text + _first((old.fingerprint != new.fingerprint for old, new in pairs), len(pairs))
    same_results = same_text + _first(
        (old.results_hash != new.results_hash and not new.cleared for old, new in pairs), len(pairs)
    )
    changed = len(before) - same_messages
    is_tail = changed < min(len(before), _MOVING_MESSAGES)
    thread.changed_tails = (earlier.changed_tails[1], changed if is_tail else 0)
    if min(same_messages, same_results) < earlier.summary_wanted[0]:
        thread.voided_summaries, thread.summary_wanted = earlier.voided_summaries + 1, (0, 0)
    return thread


def _still_valid(earlier: Thread, history: History, same_messages: int) -> tuple[dict[int, Turn], Corpora]:
    """Copies of a thread's parsed turns and passages, as far as they are the same in this history."""
    if earlier.conventions is not history.conventions or len(earlier.leading_entries) != history.leading:
        return {}, {}
    end = history.leading + same_messages
    # Another call's worker may be adding to these, so each is copied in one step first.
    parsed, corpora = dict(earlier.parsed), dict(earlier.corpora)
    return (
        {number: turn for number, turn in parsed.items() if number and turn.end <= end},
        {key: corpus for key, corpus in corpora.items() if key[1] <= history.turns_before(end)},
    )


def first_change(before: Sequence[Entry], after: Sequence[Entry]) -> int:
    """The position of the first message that the provider reads differently, or else the shorter length."""
    return _first(map(ne, map(_AS_READ, before), map(_AS_READ, after)), min(len(before), len(after)))


def _first(flags: Iterable[object], default: int) -> int:
    return next(compress(count(), flags), default)
