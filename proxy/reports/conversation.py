"""One conversation in full: its calls, its checkpoints, and what its history is made of."""

import operator
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from proxy.compaction import CheckpointRecord
from proxy.errors import UserError
from proxy.history.entry import counted_text, overhead_tokens
from proxy.history.message import Message
from proxy.history.tokens import estimate_tokens
from proxy.ledger.transcripts import Transcripts
from proxy.reports.avoidable import AvoidableCost, avoidable_costs
from proxy.reports.figures import Inline, LedgerRow
from proxy.reports.totals import ReportRow, notices
from proxy.store import Assignment, Conversation, Reader, Scope, Store, Sums
from proxy.store.records import CallRecord, HoldoutGroup, ScoreRecord

_PREVIEW_CHARS = 100
_JITTER_SHARE = 0.05


class ConversationReport(Struct):
    """One conversation's labels, totals, threads, checkpoints and scores."""

    conversation: Inline[Conversation]
    holdout_group: HoldoutGroup
    totals: Sums
    avoidable: list[AvoidableCost]
    threads: list[ReportRow]
    checkpoints: list[CheckpointRecord]
    scores: list[ScoreRecord]


class TurnGrowth(Struct):
    """The tokens that a request added to the one before. They are negative where the client dropped some."""

    turn: int
    system_tokens: int
    tool_schema_tokens: int
    result_tokens: int
    dialogue_tokens: int


class MessageRow(Struct):
    """A message of a transcript, with an estimate of its tokens."""

    number: int
    role: str
    tokens: int
    tools: list[str]
    preview: str


class Breakdown(Struct):
    """A conversation's report, with its calls and what its history is made of."""

    report: Inline[ConversationReport]
    notices: list[str]
    calls: list[LedgerRow]
    growth: list[TurnGrowth]
    messages: list[MessageRow] | None
    """None where no transcript was kept."""


def conversation_report(reader: Reader, name: str) -> ConversationReport:
    """Raises UserError."""
    found, scope = reader.conversation(name), Scope(conversation=name)
    if found is None:
        raise UserError(f"There is no conversation {name!r}; it may have been forgotten.")
    whole = reader.totals(scope)
    return ConversationReport(
        conversation=found,
        holdout_group=(reader.holdout_of(name) or Assignment()).group,
        totals=whole,
        avoidable=avoidable_costs(reader, scope, whole),
        threads=[
            ReportRow({"thread": thread}, sums) for thread, sums in reader.sums("thread", scope).items()
        ],
        checkpoints=reader.checkpoints(name),
        scores=reader.scores(name),
    )


def breakdown(store: Store, data_dir: Path, typed_name: str) -> Breakdown:
    """Raises UserError."""
    with store.read() as reader:
        name = reader.resolve(typed_name)
        scope = Scope(conversation=name)
        report, told, calls = conversation_report(reader, name), notices(reader, scope), reader.calls(scope)
    transcripts = Transcripts(data_dir)
    messages = _by_message(transcripts.load(name).messages) if transcripts.has(name) else None
    return Breakdown(report, told, list(map(LedgerRow.of, calls)), _by_turn(calls), messages)


def checkpoint_text(store: Store, typed_name: str, number: int) -> str:
    """The text of a conversation's checkpoint.

    Checkpoints are numbered from 1, oldest first. Raises UserError.
    """
    with store.read() as reader:
        listed = reader.checkpoints(reader.resolve(typed_name))
    if not 1 <= number <= len(listed):
        raise UserError(f"There is no checkpoint {number}; this conversation has {len(listed)}.")
    whole = store.checkpoint(listed[number - 1].id)
    if whole is None:
        raise UserError(f"Checkpoint {number} was damaged and has been dropped; try another.")
    return whole.text


def _by_message(messages: Sequence[Message]) -> list[MessageRow]:
    return [
        MessageRow(
            number=number,
            role=message.role.value,
            tokens=estimate_tokens(counted_text(message)) + overhead_tokens(message),
            tools=[call.name for call in message.calls],
            preview=_preview(message),
        )
        for number, message in enumerate(messages, 1)
    ]


def _preview(message: Message) -> str:
    pieces = [
        *(f"{call.name}({call.arguments[:_PREVIEW_CHARS]})" for call in message.calls),
        message.text[: 4 * _PREVIEW_CHARS],
        *(result.text[: 4 * _PREVIEW_CHARS] for result in message.results),
        *(f"[{media.kind}]" for media in message.media),
    ]
    line = " ".join(" ".join(pieces).split())
    return line if len(line) <= _PREVIEW_CHARS else line[: _PREVIEW_CHARS - 1] + "…"


def _by_turn(calls: Sequence[CallRecord]) -> list[TurnGrowth]:
    rows, before = [], (0, 0, 0, 0)
    for call in calls:
        now = (call.system_tokens, call.tool_schema_tokens, call.result_tokens, call.dialogue_tokens)
        if call.purpose == "client" and any(now) and now != before:
            # The same text is counted a little differently from one call to the next.
            fixed = (
                new - old if abs(new - old) > _JITTER_SHARE * old else 0
                for new, old in zip(now[:2], before, strict=False)
            )
            rows.append(TurnGrowth(call.turn, *fixed, *map(operator.sub, now[2:], before[2:])))
            before = now
    return rows
