"""What this process remembers of a conversation."""

import asyncio
from dataclasses import dataclass

from proxy.call import CacheState
from proxy.conversations.starts import Start
from proxy.spend.labels import Labels
from proxy.store.records import CallRecord
from proxy.upstream.cache_lifetimes import CacheLifetimes, CacheOwner
from proxy.wire.request import Request

CACHEABLE_TOKENS = 2000
"""Providers cache no prompt that is much shorter."""


@dataclass(slots=True)
class ConversationState:
    """What one call leaves for the next on its thread of a conversation. It is lost with the process."""

    id: str
    lifetimes: CacheLifetimes
    root: str
    start: Start | None = None
    """Set on a conversation's first call."""
    storing: asyncio.Task[None] | None = None
    """Ends once other processes can find that call."""
    new_roots: int = 0
    """Calls in a row on which the client changed how its history begins."""
    last_call_failed: bool = False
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

    def follow(self, root: str) -> None:
        self.root, self.new_roots = root, 0 if root == self.root else self.new_roots + 1

    def cache_state(self, request: Request, labels: Labels, usual_lifetime_seconds: float) -> CacheState:
        if self.last_call_ms is None:
            return CacheState()
        stated = request.wire.cache_lifetime_seconds(request, writes_billed=self.writes_billed)
        pause_seconds = (labels.at_ms - self.last_call_ms) / 1000
        self.expected_lifetime_seconds = stated or usual_lifetime_seconds
        warm = self.lifetimes.outlives(self.last_owner, pause_seconds, self.expected_lifetime_seconds)
        cached_share, (last_upstream, last_model, _) = max(self.cached_shares, default=1), self.last_owner
        other_model = (
            last_model if last_upstream == labels.upstream and last_model != labels.request_model else ""
        )
        return CacheState(warm, self.uncached_calls, cached_share, self.writes_billed, other_model)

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
