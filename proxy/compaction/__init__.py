"""What to forward in place of a long history: values in, a checkpoint out.

Nothing here knows a socket, a store, a clock or the ledger. `policy` says when to compact, `fold` what a
checkpoint holds, `render` how it is written, and `plan` puts them together. `proxy.compactor` does the rest.
"""

from proxy.compaction.fold import Summary
from proxy.compaction.limits import AUTO_SHARE, FULL_SHARE, CompactMode, Sizes, hard_limit_tokens
from proxy.compaction.plan import (
    Case,
    Compaction,
    Offer,
    compact_for_limit,
    compact_for_money,
    may_pay,
    renumbered,
    without_old_media,
)
from proxy.compaction.policy import SUMMARY_TOKENS, Pressure, TokenPrices, Urgency, pressure_on
from proxy.compaction.prefixes import (
    Origin,
    begins_with,
    end_of,
    has_results,
    origin_in,
    prefix_of,
    record_id,
    result_hashes,
    system_hash,
    with_origin,
)
from proxy.compaction.records import (
    CheckpointDetails,
    CheckpointRecord,
    DigestItems,
    Method,
    Prefix,
    QuotedWords,
    SummaryRecord,
)
from proxy.compaction.search import Corpora, Corpus, Passage, folded_corpora, split_passages, with_headings
from proxy.compaction.summary import SummaryTask, instruction, summary_task, why_no_summary, without_own_marks
from proxy.compaction.triggers import Forgetting, read_signs
from proxy.compaction.unfold import Found, attached, find_missed, tokens_of_found, within_caps
from proxy.compaction.view import Checkpoint, Kept, Layout, View, Written, increment_in, joined

__all__ = [
    "AUTO_SHARE",
    "FULL_SHARE",
    "SUMMARY_TOKENS",
    "Case",
    "Checkpoint",
    "CheckpointDetails",
    "CheckpointRecord",
    "CompactMode",
    "Compaction",
    "Corpora",
    "Corpus",
    "DigestItems",
    "Forgetting",
    "Found",
    "Kept",
    "Layout",
    "Method",
    "Offer",
    "Origin",
    "Passage",
    "Prefix",
    "Pressure",
    "QuotedWords",
    "Sizes",
    "Summary",
    "SummaryRecord",
    "SummaryTask",
    "TokenPrices",
    "Urgency",
    "View",
    "Written",
    "attached",
    "begins_with",
    "compact_for_limit",
    "compact_for_money",
    "end_of",
    "find_missed",
    "folded_corpora",
    "hard_limit_tokens",
    "has_results",
    "increment_in",
    "instruction",
    "joined",
    "may_pay",
    "origin_in",
    "prefix_of",
    "pressure_on",
    "read_signs",
    "record_id",
    "renumbered",
    "result_hashes",
    "split_passages",
    "summary_task",
    "system_hash",
    "tokens_of_found",
    "why_no_summary",
    "with_headings",
    "with_origin",
    "within_caps",
    "without_old_media",
    "without_own_marks",
]
