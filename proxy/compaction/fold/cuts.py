"""Where a history is cut, and which of the kept turns can stay as they are."""

from collections.abc import Sequence

from proxy.history.history import History
from proxy.history.message import Role
from proxy.history.turn import Turn


def turns_that_fit(history: History, turns: Sequence[Turn], most_turns: int, budget_tokens: int) -> int:
    """How many of the turns before the newest can be kept. At least one turn is always folded."""
    kept = 0
    for turn in reversed(turns[2:-1]):
        budget_tokens -= history.tokens(turn.start, turn.end)
        if kept == most_turns or budget_tokens < 0:
            break
        kept += 1
    return kept


def untouched_from(turns: Sequence[Turn], first_kept: int, flatten: str, unsettled: int = 0) -> int:
    """The number of the turn from which on everything is forwarded as the client sent it.

    `unsettled` turns before the newest are still being changed by the client, and are treated like it.
    """
    first = len(turns)
    flatten = "completed" if unsettled and flatten == "all" else flatten
    while first > first_kept and _can_stay(turns[first - 1], flatten, newest=first >= len(turns) - unsettled):
        first -= 1
    return first


def _can_stay(turn: Turn, flatten: str, *, newest: bool) -> bool:
    """Whether a kept turn can be forwarded as it was sent."""
    # Signed thinking is bound to the prompt that produced it, and a compaction changes that prompt.
    if flatten == "everything" or any(message.signed for message in turn.messages):
        return False
    if not turn.all_steps or flatten == "none":
        return True
    unfinished = turn.messages[-1].role is Role.ASSISTANT
    return newest and (flatten == "completed" or unfinished)


def summary_end(history: History, keep_turns: int, settled_end: int | None = None) -> int:
    """How far a summary begun now should reach.

    Not into the newest turn, and not into plain dialogue that a checkpoint would keep as it is: some
    clients rebuild that tail on every call, and the summary would never be recognised again.
    """
    end = history.newest_start
    for start in reversed(history.turn_starts[1:-1][-keep_turns:]):
        if any(entry.is_tool_output for entry in history.entries[start:]):
            break
        end = start
    if settled_end is None:
        return end
    return min(end, history.turn_end(max(0, history.turns_before(settled_end + 1) - 1)))
