"""The part of a checkpoint that code extracts from the original messages."""

from proxy.compaction.digest.facts import Facts, StepFact, facts_of
from proxy.compaction.digest.stored import facts_in_digest
from proxy.compaction.digest.todos import Todo, TodoState
from proxy.compaction.digest.writer import Digest

__all__ = ["Digest", "Facts", "StepFact", "Todo", "TodoState", "facts_in_digest", "facts_of"]
