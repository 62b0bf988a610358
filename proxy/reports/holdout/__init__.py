"""Compare the conversations that were held out of compaction with the others. See `docs/holdout.md`."""

from proxy.reports.holdout.document import HoldoutReport, holdout_report

__all__ = ["HoldoutReport", "holdout_report"]
