"""What the ledger knows of a run, and the runs of one task side by side."""

import statistics
from collections.abc import Sequence

from proxy.jsonio import JsonObject
from proxy.reports.figures import fields_of
from proxy.reports.totals import totals
from proxy.store import Reader, Scope

_COST_FIELDS = ("cost_usd", "estimated_calls", "unpriced_calls", "subscription_calls")


def metadata_of(reader: Reader, name: str) -> JsonObject:
    """It needs no transcript."""
    conversation = reader.conversation(name)
    assert conversation  # its name came from the same reader
    scores = reader.scores(name)
    whole = next((score for score in scores if not score.call_id), None)
    return fields_of(conversation) | {
        "score": whole.score if whole else None,
        "success": whole.success if whole else None,
        "call_scores": {s.call_id: s.score for s in scores if s.call_id and s.score is not None},
        "totals": fields_of(totals(reader, Scope(conversation=name))),
    }


def group_by_task(reader: Reader, runs: Sequence[JsonObject]) -> list[JsonObject]:
    """Given the runs' metadata. A group can be of one run."""
    by_task: dict[str, list[JsonObject]] = {}
    for run in runs:
        if run["task"]:
            by_task.setdefault(run["task"], []).append(run)
    return [
        {"task": task, "runs_left_out": max(0, len(reader.runs_of(task)) - len(alike))} | compared(alike)
        for task, alike in by_task.items()
    ]


def compared(runs: Sequence[JsonObject]) -> JsonObject:
    """A run without a score or a success flag is left out of that figure; it does not count as 0."""
    scores = [run["score"] for run in runs if run["score"] is not None]
    flags = [run["success"] for run in runs if run["success"] is not None]
    spend = {name: sum(run["totals"][name] for run in runs) for name in _COST_FIELDS}
    return {
        "conversations": [run["conversation"] for run in runs],
        "scored_runs": len(scores),
        "mean_score": statistics.mean(scores) if scores else None,
        "score_deviation": statistics.pstdev(scores) if scores else None,
        "min_score": min(scores, default=None),
        "max_score": max(scores, default=None),
        "judged_runs": len(flags),
        "successes": sum(flags),
        **spend,
        "mean_cost_usd": round(spend["cost_usd"] / len(runs), 9),
    }
