"""Which calls belong together, and what this process remembers of each conversation."""

import contextlib
from dataclasses import dataclass

import structlog

from proxy.bounded import BoundedCache
from proxy.call import CacheState
from proxy.history.entry import short_hash
from proxy.history.history import History
from proxy.history.message import Role
from proxy.spend.write_queue import WriteQueue
from proxy.store import StoreUnavailable
from proxy.store.gateway import StoreGateway
from proxy.store.records import CallRecord, RunRecord
from proxy.upstream.cache_lifetimes import CacheLifetimes, CacheOwner
from proxy.wire.request import Request

CACHEABLE_TOKENS = 2000
"""Providers cache no prompt that is much shorter."""
_ID_CHARS = 16
_RECENT_OPENINGS = 20_000

log = structlog.get_logger()


@dataclass(slots=True)
class ConversationState:
    """What one call of a conversation leaves for the next. It is lost with the process."""

    id: str
    lifetimes: CacheLifetimes
    last_call_ms: int | None = None
    uncached_calls: int = 0
    writes_billed: bool = False
    context_level: str = "normal"
    last_owner: CacheOwner = ("", "", "")
    expected_lifetime_seconds: float = 0
    cached_shares: tuple[float, ...] = ()
    """Of the last two prompts that extended the one before. One miss is no pattern."""
    last_input_tokens: int = 0
    last_checkpoint_id: str = ""

    def cache_state(self, request: Request, now_ms: int, usual_lifetime_seconds: float) -> CacheState:
        if self.last_call_ms is None:
            return CacheState()
        stated = request.wire.cache_lifetime_seconds(request, writes_billed=self.writes_billed)
        pause_seconds = (now_ms - self.last_call_ms) / 1000
        self.expected_lifetime_seconds = stated or usual_lifetime_seconds
        warm = self.lifetimes.outlives(self.last_owner, pause_seconds, self.expected_lifetime_seconds)
        return CacheState(warm, self.uncached_calls, max(self.cached_shares, default=1))

    def observe(self, row: CallRecord) -> None:
        """Take in a call whose usage the provider reported."""
        owner = (row.upstream, row.request_model, row.caller)
        if row.input_tokens > CACHEABLE_TOKENS:
            # A cache that holds only the system text does little for a history.
            half_tokens = min(row.input_tokens, self.last_input_tokens) / 2
            same_prompt = (owner, row.checkpoint_id) == (self.last_owner, self.last_checkpoint_id)
            if same_prompt and self.last_call_ms and not self.uncached_calls:
                pause_seconds = (row.at_ms - self.last_call_ms) / 1000
                hit = row.cache_read_tokens > half_tokens
                self.lifetimes.observe(owner, pause_seconds, self.expected_lifetime_seconds, hit=hit)
            cached_tokens = row.input_tokens - row.uncached_tokens
            if same_prompt and half_tokens:
                self.cached_shares = (*self.cached_shares[-1:], min(1, cached_tokens / (2 * half_tokens)))
            cached = cached_tokens > half_tokens * same_prompt
            self.uncached_calls = 0 if cached else self.uncached_calls + 1
        self.last_call_ms, self.last_owner = row.at_ms, owner
        self.last_input_tokens, self.last_checkpoint_id = row.input_tokens, row.checkpoint_id
        self.writes_billed |= row.cache_write_tokens > 0


class Conversations:
    """Finds a history's conversation.

    Runs that open with the same messages are numbered. A first call belongs to the next free number.
    """

    def __init__(self, gateway: StoreGateway, queue: WriteQueue) -> None:
        self._gateway, self._queue = gateway, queue
        self._lifetimes = CacheLifetimes()
        self._by_root: BoundedCache[str, ConversationState] = BoundedCache(2**24)
        self._next_ordinal: BoundedCache[str, int] = BoundedCache(2**23)

    async def load_recent(self) -> None:
        """Read which numbers are taken, so that a restart does not reuse them."""
        with contextlib.suppress(StoreUnavailable):
            known = await self._gateway.read(lambda store: store.next_ordinals(_RECENT_OPENINGS))
            for opening, ordinal in known.items():
                self._next_ordinal.put(opening, max(ordinal, self._next_ordinal.get(opening) or 0))

    def peek(self, history: History) -> ConversationState:
        """The conversation that this process knows, or a new one that it does not keep."""
        if history.turn_starts and (known := self._by_root.get(history.key(history.root_end))):
            return known
        opening = _opening_key(history)
        return ConversationState(
            _conversation_id(opening, self._next_ordinal.get(opening) or 0), self._lifetimes
        )

    async def find(self, history: History, at_ms: int) -> ConversationState:
        """The history's conversation. One that has had its first reply claims its number."""
        opening, root = _opening_key(history), history.key(history.root_end)
        if not history.turn_starts or self._by_root.get(root):
            return self.peek(history)
        run = RunRecord(root, opening, self._next_ordinal.get(opening) or 0, at_ms)
        try:
            ordinal = await self._gateway.write(lambda store: store.claim_run(run))
        except StoreUnavailable:
            ordinal = run.ordinal
            self._queue.append(run)
        self._next_ordinal.put(opening, max(ordinal + 1, run.ordinal))
        state = self._by_root.get(root) or ConversationState(
            _conversation_id(opening, ordinal), self._lifetimes
        )
        self._by_root.put(root, state, 400)
        return state


class Warnings:
    """Logs each warning once for a conversation."""

    def __init__(self) -> None:
        self._logged: BoundedCache[tuple[str, str], bool] = BoundedCache(2**22)

    def once(self, conversation: str, warning: str) -> None:
        if warning and not self._logged.get(key := (conversation, warning)):
            self._logged.put(key, True)
            log.warning(warning, conversation=conversation)


def task_id(history: History) -> str:
    """An id for every run that the user began with the same words, whatever the caller or model."""
    opening = history.entries[: history.opening_end]
    return short_hash(b"".join([e.fingerprint for e in opening if e.role is Role.USER])).hex()[:_ID_CHARS]


def _opening_key(history: History) -> str:
    return history.key(history.opening_end) if history.opening_end else history.index.seed.hex()


def _conversation_id(opening: str, ordinal: int) -> str:
    return (short_hash(f"{opening}/{ordinal}".encode()).hex() if ordinal else opening)[:_ID_CHARS]
