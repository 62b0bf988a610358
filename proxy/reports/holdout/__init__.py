"""Compare the conversations that were held out of compaction with the others. See `docs/holdout.md`."""

from proxy.reports.holdout.document import holdout_report

__all__ = ["holdout_report"]
