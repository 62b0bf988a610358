"""Write the handoff: Markdown for starting a conversation afresh, without the proxy."""

from collections.abc import Sequence

from proxy.compaction import CheckpointRecord, QuotedWords
from proxy.history.facts import Facts, StepFact, TodoState, facts_of
from proxy.history.turn import Turn
from proxy.text import (
    clip_chars,
    escaped,
    markdown_block,
    markdown_bullets,
    markdown_code,
    markdown_document,
    section_of,
)

_LATER_WORDS_CHARS = 40_000
_LEAST_MESSAGE_CHARS = 300
_REPLY_CHARS = 4000


def handoff_from_turns(conversation: str, turns: Sequence[Turn], checkpoint: CheckpointRecord | None) -> str:
    """The handoff of a whole history. A checkpoint adds its summary."""
    task, *later = [turn.user_text for turn in turns if turn.user_text.strip()] or [""]
    words = QuotedWords(task, _clipped_to_fit(later[:-1]) + later[-1:])
    lead = f"Made from the whole conversation, up to turn {turns[-1].number}."
    if checkpoint and checkpoint.summary:
        lead += f" The summary is that of the checkpoint at turn {checkpoint.turn}."
    sections = _sections(words, checkpoint.summary if checkpoint else "", facts_of(turns))
    if last_reply := next((turn.prose for turn in reversed(turns) if turn.prose.strip()), ""):
        sections["The agent's last words"] = markdown_block(clip_chars(last_reply, _REPLY_CHARS))
    return markdown_document(f"Handoff: {markdown_code(conversation)}", lead, sections)


def handoff_from_checkpoint(conversation: str, checkpoint: CheckpointRecord) -> str:
    """The handoff of as much as one checkpoint holds."""
    details = checkpoint.details
    lead = (
        f"There is no transcript, so this is made from the latest checkpoint, at turn {checkpoint.turn}. "
        "The turns that it kept in full, and all later ones, are missing here."
    )
    if details.words.left_out:
        lead += f" It had no room for {details.words.left_out} of the user's earlier messages."
    sections = _sections(details.words, checkpoint.summary, details.digest.facts)
    return markdown_document(f"Handoff: {markdown_code(conversation)}", lead, sections)


def _clipped_to_fit(messages: Sequence[str]) -> list[str]:
    """The messages with the longest clipped. None is left out, since any may hold a rule that binds."""
    most_chars = _LATER_WORDS_CHARS
    while most_chars > _LEAST_MESSAGE_CHARS and (
        sum(min(len(text), most_chars) for text in messages) > _LATER_WORDS_CHARS
    ):
        most_chars //= 2
    return [clip_chars(text, most_chars) for text in messages]


def _sections(words: QuotedWords, summary: str, facts: Facts) -> dict[str, str]:
    remaining = [todo.text for todo in facts.todos if todo.state is not TodoState.DONE]
    if not facts.todos:  # the agent's own list is newer than any summary
        remaining = section_of(summary, "Open items") + section_of(summary, "Next steps")
    return {
        "Task": markdown_block(words.task or "\n".join(section_of(summary, "Task"))),
        "What the user said later": "\n\n".join(map(markdown_block, words.later)),
        "Summary": markdown_block(summary),
        "Files changed": markdown_bullets(map(markdown_code, facts.files_changed)),
        "Remaining tasks": markdown_bullets(f"[ ] {escaped(item)}" for item in dict.fromkeys(remaining)),
        "Last successful step": _step_line(facts.last_success) if facts.last_success else "",
        "Errors": markdown_bullets(map(_step_line, facts.errors)),
    }


def _step_line(step: StepFact) -> str:
    action = markdown_code(f"{step.tool} {step.argument}")
    return f"Turn {step.turn}: {action} gave {markdown_code(step.outcome)}"
