"""A Markdown brief for starting a conversation afresh, without the proxy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.compaction.fold.digest import Facts, StepFact, TodoState, facts_in_digest, facts_of
from proxy.compaction.fold.draft import INTRODUCTION_START, LATEST_WORDS
from proxy.compaction.summary.text import section_of
from proxy.history.turn import Turn
from proxy.store.records import CheckpointRecord
from proxy.text.clipping import clip_chars
from proxy.text.markdown import block, bullets, code, document, escaped

_LATER_WORDS_CHARS = 40_000
_LEAST_MESSAGE_CHARS = 300
_REPLY_CHARS = 4000
_RECORD = re.compile(r"<(record-[0-9a-f]{8})>.*?</\1>", re.DOTALL)
_LATEST = re.compile(re.escape(LATEST_WORDS).replace(r"\{turn\}", r"\d+"))


@dataclass(frozen=True, slots=True)
class _Said:
    task: str
    later: Sequence[str]
    last_reply: str = ""


def brief_from_turns(conversation: str, turns: Sequence[Turn], checkpoint: CheckpointRecord | None) -> str:
    words = [message.text for turn in turns for message in turn.user_messages if message.text.strip()]
    opening = max(1, sum(bool(message.text.strip()) for message in turns[0].user_messages))
    earlier, latest = words[opening:-1], words[opening:][-1:]
    said = _Said(
        "\n\n".join(words[:opening]),
        _thinned(earlier) + latest,
        clip_chars(next((turn.prose for turn in reversed(turns) if turn.prose.strip()), ""), _REPLY_CHARS),
    )
    source = f"Made from the whole conversation, up to turn {turns[-1].number}."
    if checkpoint and checkpoint.summary:
        source += f" The summary is that of the checkpoint at turn {checkpoint.turn}."
    return _brief(conversation, source, said, checkpoint.summary if checkpoint else "", facts_of(turns))


def brief_from_checkpoint(conversation: str, checkpoint: CheckpointRecord) -> str:
    source = (
        f"There is no transcript, so this is made from the latest checkpoint, at turn {checkpoint.turn}. "
        "The turns that it kept in full, and all later ones, are missing here."
    )
    task, found, rest = checkpoint.text.partition(INTRODUCTION_START)
    # After the introduction, the user's words are what stands between the fenced records.
    between = _RECORD.split(rest.partition("]")[2])[::2]
    latest = [part for text in between[1:] for part in _LATEST.split(text)[1:]]
    said = _Said(task if found else "", [text for text in (between[0], *latest) if text.strip()])
    return _brief(conversation, source, said, checkpoint.summary, facts_in_digest(checkpoint.digest))


def _thinned(messages: Sequence[str]) -> list[str]:
    """Any of them may hold a rule that still binds, so the longest are clipped and none is left out."""
    most_chars = _LATER_WORDS_CHARS
    while most_chars > _LEAST_MESSAGE_CHARS and (
        sum(min(len(text), most_chars) for text in messages) > _LATER_WORDS_CHARS
    ):
        most_chars //= 2
    return [clip_chars(text, most_chars) for text in messages]


def _brief(conversation: str, source: str, said: _Said, summary: str, facts: Facts) -> str:
    remaining = [todo.text for todo in facts.todos if todo.state is not TodoState.DONE]
    if not facts.todos:  # the agent's own list is newer than any summary
        remaining = section_of(summary, "Open items") + section_of(summary, "Next steps")
    sections = {
        "Task": block(said.task or "\n".join(section_of(summary, "Task"))),
        "What the user said later": "\n\n".join(map(block, said.later)),
        "Summary": block(summary),
        "Files changed": bullets(map(code, facts.files_changed)),
        "Remaining tasks": bullets(f"[ ] {escaped(item)}" for item in dict.fromkeys(remaining)),
        "Last successful step": step_line(facts.last_success) if facts.last_success else "",
        "Errors": bullets(map(step_line, facts.errors)),
    }
    if said.last_reply:
        sections["The agent's last words"] = block(said.last_reply)
    return document(f"Handoff: {code(conversation)}", source, sections)


def step_line(step: StepFact) -> str:
    return f"Turn {step.turn}: {code(f'{step.tool} {step.argument}')} gave {code(step.outcome)}"
