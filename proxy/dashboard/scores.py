"""Scores that an evaluation harness attaches to a call or a conversation."""

import msgspec

from proxy.dashboard.query import NotFound
from proxy.errors import UserError
from proxy.jsonio import TypedDecoder
from proxy.reports.periods import now_ms
from proxy.store import Store
from proxy.store.records import ScoreRecord

_EXAMPLE = '{"conversation": "NAME", "score": 0.8, "success": true} or {"call_id": "ID", "score": 0.8}'


class Score(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a posted score."""

    conversation: str | None = None
    call_id: str | None = None
    score: float | None = None
    success: bool | None = None


def parse(body: bytes) -> Score:
    try:
        score = TypedDecoder(Score).decode(body.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeError) as fault:
        raise UserError(f"{fault}; send {_EXAMPLE}.") from None
    if not (score.conversation or score.call_id):
        raise UserError(f"Name a conversation or a call_id; send {_EXAMPLE}.")
    if score.score is None and score.success is None:
        raise UserError(f"Give a score or a success flag; send {_EXAMPLE}.")
    return score


def attach(store: Store, score: Score) -> ScoreRecord:
    """Store a score, or raise UserError. Names must be whole, so that it never lands on the wrong run."""
    with store.read() as reader:
        if score.call_id:
            call = reader.call(score.call_id)
            if call is None:
                raise NotFound("There is no such call; send the x-pleat-call-id header of its reply.")
            if score.conversation and score.conversation != call.conversation:
                raise UserError(f"That call belongs to {call.conversation!r}; leave the conversation out.")
            conversation, call_id = call.conversation, call.id
        elif found := reader.conversation(score.conversation or ""):
            conversation, call_id = found.name, ""
        else:
            raise NotFound("There is no such conversation; send the x-pleat-conversation header of a reply.")
    record = ScoreRecord(
        at_ms=now_ms(), conversation=conversation, call_id=call_id, score=score.score, success=score.success
    )
    store.write([record])
    return record
