"""A request's messages: their bytes, their hash chain and where their turns begin."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, compress, count
from operator import attrgetter

from proxy.hashing import short_hash
from proxy.history.attribution import NO_CONVENTIONS, read_turn
from proxy.history.entry import Entry
from proxy.history.message import Message, Role, ToolCall
from proxy.history.turn import Turn

Span = tuple[int, int]
_TOKENS, _HAS_MEDIA, _CALL_IDS = attrgetter("tokens"), attrgetter("has_media"), attrgetter("call_ids")
_IMAGES, _IS_OUTPUT = attrgetter("images"), attrgetter("is_tool_output")
# Bounds on how long a turn is held together, so that an odd history can still be cut somewhere.
_UNANSWERED_MESSAGES = 64
_LED_MESSAGES = 16


@dataclass(slots=True)
class HistoryIndex:
    """All that is known of a history without its bytes. Positions count from its first message."""

    seed: bytes
    spans: list[Span] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    chain: list[bytes] = field(default_factory=list)
    """`chain[i]` hashes the messages up to `i`, without the leading system messages."""
    turn_starts: list[int] = field(default_factory=list)
    leading: int = 0
    """How many system messages it begins with."""
    late: list[int] = field(default_factory=list)
    """The positions of the messages with a result whose call is not in their own turn."""

    def extended(self, keep: int, spans: Sequence[Span], entries: Sequence[Entry]) -> "HistoryIndex":
        """The first `keep` messages, then the given ones."""
        chain, leading = self.chain[:keep], min(self.leading, keep)
        for entry in entries:
            if leading == len(chain) and entry.role is Role.SYSTEM:
                leading += 1
                chain.append(self.seed)
            else:
                chain.append(short_hash((chain[-1] if chain else self.seed) + entry.fingerprint))
        everything = [*self.entries[:keep], *entries]
        starts = self.turn_starts[: bisect_left(self.turn_starts, keep)]
        first = starts.pop() if starts else 0
        new_starts, new_late = _turns_from(everything, first)
        late, all_spans = [at for at in self.late if at < first] + new_late, [*self.spans[:keep], *spans]
        return HistoryIndex(self.seed, all_spans, everything, chain, starts + new_starts, leading, late)


def _turns_from(entries: Sequence[Entry], first: int) -> tuple[list[int], list[int]]:
    """The positions from `first` on at which a turn begins, and those of late results.

    No call is parted from a result that it waits for.
    """
    starts: list[int] = []
    late: list[int] = []
    called: set[str] = set()
    unanswered: set[str] = set()
    answered, led = True, False
    for at in range(first, len(entries)):
        entry = entries[at]
        if at == 0 and entry.server_side and not entry.call_ids:
            continue  # the provider's own summary opens the history, though in the assistant's role
        if entry.role is Role.ASSISTANT:
            length = at - starts[-1] if starts else 0
            waiting = bool(unanswered) and (length < _UNANSWERED_MESSAGES or entry.is_nested)
            # Some clients list one reply's parallel calls as call, output, call, output.
            following = led and bool(entry.call_ids) and length < _LED_MESSAGES
            if answered and not waiting and not following:
                starts.append(at)
                called.clear()
                unanswered.clear()
                led = entry.leads
            answered = False
        elif entry.role in (Role.USER, Role.TOOL):
            answered = True
            if entry.role is Role.USER and not entry.result_ids:
                unanswered.clear()
                led = False
        called.update(entry.call_ids)
        unanswered.update(() if entry.is_async else entry.call_ids)
        unanswered.difference_update(entry.result_ids)
        if not called.issuperset(entry.result_ids):
            late.append(at)
    return starts, late


class History:
    """An index together with the request body that it describes. Content is decoded only on demand."""

    __slots__ = (
        "_decode",
        "_sums",
        "audience",
        "body",
        "conventions",
        "entries",
        "index",
        "leading",
        "parsed",
        "turn_starts",
    )

    def __init__(self, body: bytes, index: HistoryIndex, decode: Callable[[bytes], Message]) -> None:
        self.body, self.index, self._decode = body, index, decode
        self.entries, self.turn_starts, self.leading = index.entries, index.turn_starts, index.leading
        self.conventions = NO_CONVENTIONS
        """How its client marks the text that it adds."""
        self.audience = b""
        """The call's tag and end user, if it has any. Different audiences share nothing."""
        self.parsed: dict[int, Turn] = {}
        """The turns that have been read, by number. A thread hands them on from one request to the next."""
        self.add_up()

    def add_up(self) -> None:
        """Recompute the running totals of the entries' sizes, after counting has changed them."""
        self._sums = list(accumulate(map(_TOKENS, self.entries), initial=0))

    def __len__(self) -> int:
        return len(self.entries)

    def raw(self, start: int, end: int | None = None) -> bytes:
        """One message as it was sent, or several with the commas between them."""
        spans = self.index.spans
        return self.body[spans[start][0] : spans[start if end is None else end - 1][1]]

    def message(self, at: int) -> Message:
        return self._decode(self.raw(at))

    def tokens(self, start: int = 0, end: int | None = None) -> int:
        """The size of the messages from `start` up to `end`."""
        return max(0, self._sums[-1 if end is None else end] - self._sums[start])

    def output_tokens(self) -> int:
        """The size of the messages that are tools' output."""
        return sum(compress(map(_TOKENS, self.entries), map(_IS_OUTPUT, self.entries)))

    def has_media(self, end: int | None = None) -> bool:
        return any(map(_HAS_MEDIA, self.entries[:end]))

    def images(self, start: int = 0, end: int | None = None) -> int:
        """How many images and files the messages from `start` up to `end` hold."""
        return sum(map(_IMAGES, self.entries[start:end]))

    def size_bytes(self, start: int, end: int) -> int:
        """The bytes of those messages, with a comma after each."""
        return self.index.spans[end - 1][1] - self.index.spans[start][0] + 1 if end > start else 0

    def key(self, end: int) -> str:
        """The hash that names the first `end` messages."""
        return self.index.chain[end - 1].hex()

    def audience_key(self, end: int) -> str:
        """Like `key`, but different for each audience."""
        key = self.index.chain[end - 1] if end else self.index.seed
        return (short_hash(key + self.audience) if self.audience else key).hex()

    def exchange(self, reply: int) -> bytes:
        """A hash of reply N and of the message that it answered, whatever came before them."""
        # A tool call has an id of its own. "Done." says little without what it answers.
        asked = b"" if self.calls_tools(reply) else self.last_input(self.turn_end(reply - 1))
        return short_hash(asked + self.last_reply(self.turn_end(reply)) + self.audience)

    def calls_tools(self, reply: int) -> bool:
        return any(map(_CALL_IDS, self.entries[self.turn_end(reply - 1) : self.turn_end(reply)]))

    def last_input(self, end: int) -> bytes:
        """The fingerprint of the last message of a user or a tool before this position."""
        return self._last((Role.USER, Role.TOOL), end)

    def last_reply(self, end: int) -> bytes:
        return self._last((Role.ASSISTANT,), end)

    def _last(self, roles: tuple[Role, ...], end: int) -> bytes:
        for at in range(end - 1, -1, -1):
            if self.entries[at].role in roles:
                return self.entries[at].fingerprint
        return b""

    @property
    def root(self) -> str:
        """The hash that the histories of one run share."""
        return self.audience_key(self.root_end)

    @property
    def opening_end(self) -> int:
        """The position of the first reply."""
        return self.turn_starts[0] if self.turn_starts else len(self.entries)

    @property
    def root_end(self) -> int:
        """The position after the first answer to the first reply: enough to tell runs of one task apart."""
        later = range(self.opening_end, len(self.entries))
        return next(
            (at + 1 for at in later if self.entries[at].role is not Role.ASSISTANT), len(self.entries)
        )

    @property
    def newest_start(self) -> int:
        """The position at which the newest turn begins."""
        return self.turn_starts[-1] if self.turn_starts else len(self.entries)

    def turns(self, first: int = 0, end: int | None = None) -> list[Turn]:
        """The turns with these numbers, decoded and attributed. Turn 0 is the opening.

        A turn is read by what came up to its end, so no later message changes whose text it is.
        """
        first_call = next(compress(count(), map(_CALL_IDS, self.entries)), len(self))
        turns = []
        for number in range(len(self.turn_starts) + 1)[first:end]:
            start, stop = self.turn_starts[number - 1] if number else 0, self.turn_end(number)
            turn = self.parsed.get(number)
            if turn is None or turn.end != stop:  # the newest turn can still grow
                messages = [self.message(at) for at in range(start, stop)]
                earlier = self._earlier_calls(start, stop)
                turn = read_turn(
                    number,
                    start,
                    messages,
                    self.conventions,
                    has_calls=first_call < stop,
                    earlier_calls=earlier,
                )
                self.parsed[number] = turn
            turns.append(turn)
        return turns

    def late_positions(self, start: int, end: int) -> list[int]:
        """Where in this stretch a result answers a call of an earlier turn."""
        late = self.index.late
        return late[bisect_left(late, start) : bisect_left(late, end)]

    def _earlier_calls(self, start: int, end: int) -> dict[str, ToolCall]:
        """By their ids, the calls that a turn's late results answer, each named with its own turn."""
        wanted = {name for at in self.late_positions(start, end) for name in self.entries[at].result_ids}
        return {
            call.id: replace(call, name=f"{call.name} (begun in turn {self.turns_before(at + 1)})")
            for at in range(start if wanted else 0)
            if not wanted.isdisjoint(self.entries[at].call_ids)
            for call in self.message(at).calls
        }

    def hidden_tokens(self, start: int, end: int) -> int:
        """The part of those messages' size that is the model's hidden reasoning."""
        return sum([entry.unseen_tokens for entry in self.entries[start:end] if entry.role is Role.ASSISTANT])

    def turn_end(self, number: int) -> int:
        """The position after a turn's last message."""
        return self.turn_starts[number] if number < len(self.turn_starts) else len(self.entries)

    def turns_before(self, end: int) -> int:
        """How many turns begin before this position, the opening apart."""
        return bisect_left(self.turn_starts, end)
