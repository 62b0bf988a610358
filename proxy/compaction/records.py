"""Checkpoints and summaries as they are stored. A field added later needs a default.

The fields marked "exact" must come back from the store unchanged whatever they hold.
"""

from typing import Any, Literal

from msgspec import Struct, field

from proxy.history.facts import Facts

Method = Literal["media", "summary", "digest", "window", "clip", "repair", "recall"]
"""How a checkpoint was made. A `recall` is an unfolding: it adds to the one before, and is no compaction."""


class Prefix(Struct, frozen=True):
    """The exact start of a history that a checkpoint or summary stands for."""

    root: str
    """Shared by all histories with the same caller, opening and first reply. Look-ups go by it."""
    key: str
    length: int
    """Its messages, without the leading system messages."""


class SummaryRecord(Struct, kw_only=True, tag="summary"):
    """A model's summary of a prefix."""

    id: str
    at_ms: int
    conversation: str
    prefix: Prefix
    result_hashes: bytes
    text: str  # exact


class DigestItems(Struct, frozen=True):
    """What the folded turns did."""

    facts: Facts = field(default_factory=Facts)


class QuotedWords(Struct, frozen=True):
    """The user's own words, as far as a checkpoint repeats them."""

    task: str = ""
    later: list[str] = []
    """Later messages and pinned passages, in the checkpoint's order."""
    left_out: int = 0
    """How many messages found no room."""


class CheckpointDetails(Struct, frozen=True):
    """What a checkpoint's text says, as data, so that nothing has to read it back from the prose."""

    words: QuotedWords = field(default_factory=QuotedWords)
    digest: DigestItems = field(default_factory=DigestItems)


class CheckpointRecord(Struct, kw_only=True, tag="checkpoint"):
    """What is forwarded in place of a prefix, and the record of the compaction that made it."""

    id: str
    at_ms: int
    conversation: str
    call_id: str
    turn: int
    prefix: Prefix
    generation: int
    result_hashes: bytes
    method: Method
    reason: str
    shadow: bool = False
    messages_before: int
    messages_after: int
    tokens_before: int
    tokens_after: int
    topics: list[str] = []
    recalled: list[dict[str, Any]] = []
    """For a `recall`: the `source`, `score` and `trigger` of each thing that it brought back."""
    text: str  # exact
    """Everything that Pleat wrote for the model, in order."""
    summary: str  # exact
    digest: str  # exact
    details: CheckpointDetails = field(default_factory=CheckpointDetails)  # exact
    layout: bytes
    """The forwarded form. `view.Layout` decodes it."""
