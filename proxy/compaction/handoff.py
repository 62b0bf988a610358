"""A Markdown brief for starting a conversation afresh, without the proxy."""

import re
from collections.abc import Iterable, Sequence

from proxy.compaction.clipping import clip_chars
from proxy.compaction.digest import Facts, StepFact, TodoState, facts_in_digest, facts_of
from proxy.compaction.draft import INTRODUCTION_START, LATEST_WORDS
from proxy.compaction.summary_text import section_of
from proxy.history.turn import Turn
from proxy.store.records import CheckpointRecord

_WORDS_CHARS = 20_000
_LATER_WORDS_CHARS = 1500
_MOST_LATER_MESSAGES = 30
_LATEST = re.compile(
    re.escape(LATEST_WORDS).replace(r"\{turn\}", r"\d+") + r"\s+(.*?)(?=\s*<record-[0-9a-f]{8}>|\Z)",
    re.DOTALL,
)


def brief_from_turns(conversation: str, turns: Sequence[Turn], checkpoint: CheckpointRecord | None) -> str:
    said = [message.text for turn in turns for message in turn.user_messages if message.text.strip()]
    opening = max(1, len(turns[0].user_messages))
    later = [clip_chars(text, _LATER_WORDS_CHARS) for text in said[opening:-1][-_MOST_LATER_MESSAGES:]]
    source = f"Made from the conversation's {len(turns) - 1} turns."
    summary = checkpoint.summary if checkpoint else ""
    return _brief(
        conversation,
        source,
        "\n\n".join(said[:opening]),
        later + said[opening:][-1:],
        summary,
        facts_of(turns),
    )


def brief_from_checkpoint(conversation: str, checkpoint: CheckpointRecord) -> str:
    source = (
        f"There is no transcript, so this is made from the latest checkpoint, at turn {checkpoint.turn}. "
        "The turns that it kept in full, and all later ones, are missing here."
    )
    task, found, rest = checkpoint.text.partition(INTRODUCTION_START)
    latest = _LATEST.findall(rest)[-1:]
    return _brief(
        conversation,
        source,
        task if found else "",
        latest,
        checkpoint.summary,
        facts_in_digest(checkpoint.digest),
    )


def _brief(conversation: str, source: str, task: str, later: list[str], summary: str, facts: Facts) -> str:
    remaining = [todo.text for todo in facts.todos if todo.state is not TodoState.DONE]
    remaining = remaining or section_of(summary, "Open items") + section_of(summary, "Next steps")
    sections = {
        "Task": _block(task or "\n".join(section_of(summary, "Task"))),
        "What the user said later": "\n\n".join(map(_block, later)),
        "Summary": _block(summary),
        "Files changed": _bullets(map(_code, facts.files_changed)),
        "Remaining tasks": _bullets(f"[ ] {_escaped(item)}" for item in dict.fromkeys(remaining)),
        "Last successful step": _step(facts.last_success) if facts.last_success else "",
        "Errors": _bullets(map(_step, facts.errors)),
    }
    body = "".join(f"\n## {title}\n\n{text or 'None recorded.'}\n" for title, text in sections.items())
    return f"# Handoff: {_code(conversation)}\n\n{source}\n{body}"


def _step(step: StepFact) -> str:
    return f"Turn {step.turn}: {_code(f'{step.tool} {step.argument}')} gave {_code(step.outcome)}"


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


# The conversation's text stays text: it cannot open a heading, a link or an HTML tag in the brief.


def _ticks(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _block(text: str) -> str:
    text = clip_chars(text.strip(), _WORDS_CHARS)
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}" if text else ""


def _code(text: str) -> str:
    text = " ".join(text.split()) or "nothing"
    gap = " " if "`" in text else ""
    return f"{_ticks(text, 1)}{gap}{text}{gap}{_ticks(text, 1)}"


def _escaped(text: str) -> str:
    return re.sub(r"([\\<\[\]])", r"\\\1", " ".join(text.split()))
