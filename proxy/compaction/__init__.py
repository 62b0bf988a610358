"""Decide what a call forwards in place of a long history.

`Engine` is the way in. It asks `policy` whether to compact, finds and stores `checkpoint`s, has one made by
`fold` with the text from `summary`, and lets `recall` attach folded passages again.
"""

from proxy.compaction.checkpoint.view import View
from proxy.compaction.engine import Engine
from proxy.compaction.plan import Plan
from proxy.compaction.policy.rules import hard_limit_tokens
from proxy.compaction.summary.jobs import TASK_NAME as SUMMARY_TASK_NAME

__all__ = ["SUMMARY_TASK_NAME", "Engine", "Plan", "View", "hard_limit_tokens"]
