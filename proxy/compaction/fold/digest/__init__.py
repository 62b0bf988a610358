"""The part of a checkpoint that code extracts from the original messages."""

from proxy.activity.facts import Facts, StepFact, facts_of
from proxy.activity.todos import Todo, TodoState
from proxy.compaction.fold.digest.stored import facts_in_digest
from proxy.compaction.fold.digest.writer import Digest

__all__ = ["Digest", "Facts", "StepFact", "Todo", "TodoState", "facts_in_digest", "facts_of"]
