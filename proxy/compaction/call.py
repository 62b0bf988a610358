"""What the engine is told of a call, and what it answers."""

from dataclasses import dataclass
from typing import Literal

from proxy.compaction.checkpoint.view import View
from proxy.conversations import ConversationState
from proxy.settings import ModelSettings
from proxy.store.records import CallRecord, CheckpointRecord
from proxy.upstream.target import Target
from proxy.upstream.windows import Window
from proxy.wire.request import Request

CompactMode = Literal["", "off", "force"]


@dataclass(slots=True)
class Call:
    request: Request
    target: Target
    row: CallRecord
    """Its ledger row, which already names the call, conversation, caller and model."""
    own: ModelSettings
    session: ConversationState
    wish: CompactMode = ""
    ratio: float = 1.0
    """The provider's tokens for each of Pleat's."""
    window_tokens: int | None = None
    """The usable window, in the provider's tokens."""
    near_limit: bool = False
    """By its rough size, it could be over a hard limit."""
    may_clip: bool = False
    """The window and the sizes are sure enough to clip on, without the provider's refusal."""
    lesson: Window | None = None
    """What an overflow on this call has said. It holds for other calls only once heeding it has helped."""
    counted: bool = False
    """The sizes in the row are counted ones, not rough."""
    cache_warm: bool | None = None
    """None when this process has not seen the conversation's previous call."""

    def scaled(self, own_tokens: int) -> int:
        return round(own_tokens * self.ratio)

    def unscaled(self, provider_tokens: int | None) -> int | None:
        return None if provider_tokens is None else int(provider_tokens / self.ratio)


@dataclass(slots=True)
class Plan:
    view: View
    note: str
    """What was done, or why nothing."""
    compaction: CheckpointRecord | None = None
    """The compaction that happened on this call."""

    @property
    def switched(self) -> bool:
        return self.compaction is not None

    @classmethod
    def unchanged(cls, view: View, why: str) -> "Plan":
        return cls(view, f"{'reused' if view.checkpoint else 'none'}: {why}")
