"""Which conversation a call belongs to, and what this process remembers of it."""

import contextlib
from dataclasses import dataclass

from proxy.bounded import BoundedCache
from proxy.history.entry import short_hash
from proxy.history.history import History
from proxy.history.message import Role
from proxy.spend.write_queue import WriteQueue
from proxy.store import StoreUnavailable
from proxy.store.gateway import StoreGateway
from proxy.store.records import RunRecord

_ID_CHARS = 16
_RECENT_OPENINGS = 20_000


@dataclass(slots=True)
class ConversationState:
    conversation: str
    last_call_ms: int | None = None
    uncached_calls: int = 0
    """Calls in a row for which the provider reported no use of a cache."""
    context_level: str = "normal"
    writes_billed: bool = False

    @property
    def provider_caches(self) -> bool:
        # The first call finds no cache, and nor does the first after a compaction.
        return self.uncached_calls < 3


class Conversations:
    """Runs that open with the same messages are numbered. A first call belongs to the next free number."""

    def __init__(self, gateway: StoreGateway, ledger: WriteQueue) -> None:
        self._gateway, self._ledger = gateway, ledger
        self._by_root: BoundedCache[str, ConversationState] = BoundedCache(2**24)
        self._next_ordinal: BoundedCache[str, int] = BoundedCache(2**23)

    async def recall_openings(self) -> None:
        with contextlib.suppress(StoreUnavailable):
            known = await self._gateway.read(lambda store: store.next_ordinals(_RECENT_OPENINGS))
            for opening, ordinal in known.items():
                self._next_ordinal.put(opening, max(ordinal, self._next_ordinal.get(opening) or 0))

    def peek(self, history: History) -> ConversationState:
        """The session that this process knows, or a new one that it does not keep."""
        if history.turn_starts and (session := self._by_root.get(history.key(history.root_end))):
            return session
        opening = _opening_key(history)
        return ConversationState(_conversation_id(opening, self._next_ordinal.get(opening) or 0))

    async def find(self, history: History, at_ms: int) -> ConversationState:
        opening, root = _opening_key(history), history.key(history.root_end)
        if not history.turn_starts or self._by_root.get(root):
            return self.peek(history)
        run = RunRecord(root, opening, self._next_ordinal.get(opening) or 0, at_ms)
        try:
            ordinal = await self._gateway.write(lambda store: store.claim_run(run))
        except StoreUnavailable:
            ordinal = run.ordinal
            self._ledger.book(run)
        self._next_ordinal.put(opening, max(ordinal + 1, run.ordinal))
        session = self._by_root.get(root) or ConversationState(_conversation_id(opening, ordinal))
        self._by_root.put(root, session, 400)
        return session


def task_id(history: History) -> str:
    """The same for every run that the user began with the same words, whatever the caller or model."""
    opening = history.entries[: history.opening_end]
    return short_hash(b"".join([e.fingerprint for e in opening if e.role is Role.USER])).hex()[:_ID_CHARS]


def _opening_key(history: History) -> str:
    return history.key(history.opening_end) if history.opening_end else history.index.seed.hex()


def _conversation_id(opening: str, ordinal: int) -> str:
    return (short_hash(f"{opening}/{ordinal}".encode()).hex() if ordinal else opening)[:_ID_CHARS]
