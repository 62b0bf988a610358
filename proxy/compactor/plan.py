"""The engine's answer for one call."""

from msgspec import Struct

from proxy.call import Call
from proxy.compaction import CheckpointRecord, Forgetting, View
from proxy.upstream.limits import PromptSize


class Plan(Struct, frozen=True):
    """What a call is to forward, and why."""

    call: Call
    """With the sizes that this plan was made for."""
    view: View
    note: str
    """What was done, or why nothing."""
    compaction: CheckpointRecord | None = None
    """The compaction that happened on this call."""
    forgetting: Forgetting = Forgetting()
    assumes_summary: bool = False
    """In shadow mode, a summary would have been bought for its compaction."""

    @property
    def switched(self) -> bool:
        """Whether this call is the first on its checkpoint."""
        return self.compaction is not None

    @property
    def is_untried(self) -> bool:
        """Whether it has a checkpoint that no reply has followed yet."""
        return self.switched or bool(
            self.view.checkpoint and self.view.made_at == len(self.call.request.history)
        )

    @property
    def size(self) -> PromptSize:
        return PromptSize(
            self.call.sizes.scaled(self.view.tokens()), self.view.size_bytes(), self.view.images()
        )

    @property
    def fits(self) -> bool:
        """Whether it is within every limit of the provider's that is known."""
        return self.call.sizes.fit(self.view)

    @classmethod
    def unchanged(cls, call: Call, view: View, why: str) -> "Plan":
        """A plan that makes no new checkpoint."""
        return cls(call, view, f"{'reused' if view.checkpoint else 'none'}: {why}")
