"""One conversation in full: its calls, its checkpoints, and what its history is made of."""

from collections.abc import Sequence
from pathlib import Path

from proxy.errors import UserError
from proxy.history.entry import counted_text, overhead_tokens
from proxy.history.estimate import estimate_tokens
from proxy.history.message import Message
from proxy.jsonio import JsonObject
from proxy.reports.figures import call_fields
from proxy.reports.notices import notices
from proxy.reports.totals import conversation_report
from proxy.store import Scope, Store
from proxy.store.records import CallRecord
from proxy.transcripts import Transcripts

_PREVIEW_CHARS = 100
_PARTS = ("system_tokens", "tool_schema_tokens", "result_tokens", "dialogue_tokens")


def inspect(store: Store, data_dir: Path, typed_name: str) -> JsonObject:
    """One conversation's report, calls, growth and messages.

    `messages` is None where no transcript was kept. Raises UserError.
    """
    with store.read() as reader:
        name = reader.resolve(typed_name)
        found = conversation_report(reader, name) | {"notices": notices(reader, Scope(conversation=name))}
        calls = reader.calls(Scope(conversation=name))
    transcripts = Transcripts(data_dir)
    return found | {
        "calls": [call_fields(call) for call in calls],
        "growth": _by_turn(calls),
        "messages": _by_message(transcripts.load(name).messages) if transcripts.has(name) else None,
    }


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


def _by_message(messages: Sequence[Message]) -> list[JsonObject]:
    """A row for each message, with an estimate of its tokens."""
    return [
        {
            "number": number,
            "role": message.role.value,
            "tokens": estimate_tokens(counted_text(message)) + overhead_tokens(message),
            "tools": [call.name for call in message.calls],
            "preview": _preview(message),
        }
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


def _by_turn(calls: Sequence[CallRecord]) -> list[JsonObject]:
    """The tokens that each request added to the one before. Negative where the client dropped some."""
    rows = []
    before = dict.fromkeys(_PARTS, 0)
    for call in calls:
        now = {part: getattr(call, part) for part in _PARTS}
        if call.purpose == "client" and any(now.values()) and now != before:
            rows.append({"turn": call.turn} | {part: now[part] - before[part] for part in _PARTS})
            before = now
    return rows
