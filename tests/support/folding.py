"""Put a history to the pure core, without a socket, and see what it would forward."""

import json
from dataclasses import dataclass

from proxy.compaction import (
    Case,
    Checkpoint,
    CheckpointRecord,
    Sizes,
    Summary,
    TokenPrices,
    View,
    compact_for_limit,
    compact_for_money,
)
from proxy.history.tokens import estimate_tokens
from proxy.settings import Settings
from proxy.wire import WIRES
from proxy.wire.reader import RequestReader

PRICES = TokenPrices(read=1, write=25, output=100, summary_input=1)


def request_of(history, api="chat"):
    """`history` is a body, or the messages of one."""
    body = history if isinstance(history, dict) else {"model": "model", "messages": history}
    return RequestReader(Settings()).read(WIRES[api], json.dumps(body).encode(), b"caller")


def case_of(
    history,
    limit_tokens=None,
    *,
    api="chat",
    after=None,
    summary="",
    summary_turns=None,
    window_tokens=None,
    **settings,
):
    """`after` is an earlier `Folded`. A summary has read all but the newest turn, or `summary_turns`."""
    request = request_of(history, api)
    end = request.history.newest_start if summary_turns is None else request.history.turn_end(summary_turns)
    view, sizes = (
        View(request, after and after.view.checkpoint),
        Sizes(window_tokens=window_tokens, may_clip=True),
    )
    written = Summary(summary, end) if summary else Summary()
    return Case(view, sizes, written, Settings(**settings), estimate_tokens, limit_tokens)


@dataclass
class Folded:
    record: CheckpointRecord
    view: View

    @classmethod
    def of(cls, case, record):
        return record and cls(record, View(case.view.request, Checkpoint.of(record)))

    @property
    def text(self):
        """All that Pleat wrote."""
        return self.record.text

    @property
    def sent(self):
        return json.loads(self.view.body())["messages"]

    @property
    def kept_turns(self):
        """How many turns before the newest are there in full."""
        history = self.view.request.history
        return len(history.turn_starts) - 1 - history.turns_before(self.view.folded_end)


def at_limit(history, limit_tokens=None, *, repair=False, **options):
    case = case_of(history, limit_tokens, **options)
    compaction = compact_for_limit(case, "asked for", forced=True, repair=repair)
    return Folded.of(case, compaction and compaction.record)


def for_money(history, prices=PRICES, **options):
    """None if no compaction is due."""
    case = case_of(history, **options)
    return Folded.of(case, compact_for_money(case, prices, can_summarize=False).record)
