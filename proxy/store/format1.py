"""What records of format 1 lack: a checkpoint stored only its prose, and a run no conversation.

The wording below is that format's, and stays as it is whatever newer checkpoints say.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from proxy.activity import Facts, StepFact, Todo, TodoState
from proxy.compaction import CheckpointDetails, CheckpointRecord, DigestItems, QuotedWords
from proxy.store.records import Record, RunRecord

_INTRODUCTION = "[Pleat: the conversation began as above."
_FENCED = re.compile(r"<(record-[0-9a-f]{8})>.*?</\1>", re.DOTALL)
_EARLIER = re.compile(r"\[The user's earlier messages, in order(?: \((\d{1,9}) more are left out\))?\..*\]")
_SPEAKER = re.compile(
    r"^\[(?:user, turn \d+|The user pinned these words\.|The user wrote:"
    r"|The user's latest message so far, from turn \d+\.)\]$",
    re.MULTILINE,
)

_STEPS = "## Steps"
_FILES_READ = "## Files read"
_FILES_CHANGED = "## Files changed"
_TODOS = "## To-do list"
_ERRORS = "## Unresolved errors"
_LAST_SUCCESS = "## Last step that succeeded"
_NAMES = "## Exact names, by where they appeared"
_EXCERPTS = "## Excerpts, as last seen; […] marks a gap"
_HEADINGS = (_STEPS, _FILES_READ, _FILES_CHANGED, _TODOS, _ERRORS, _LAST_SUCCESS, _NAMES, _EXCERPTS)
_STEP = re.compile(r"- turn (\d{1,9})(?: \(\d{1,9} times\))?: (\S+) ?(.*)")
_TODO = re.compile(r"- \[([ >x])\] (.+)")
_FAILED = "FAILED: "


def completed(records: Iterable[Record]) -> Iterator[Record]:
    """The checkpoints and runs among these records, with what they lack."""
    for record in records:
        if isinstance(record, CheckpointRecord):
            yield replace(record, details=read_details(record.text, record.digest))
        elif isinstance(record, RunRecord):
            yield replace(record, conversation=conversation_of(record.opening, record.ordinal))


def conversation_of(opening: str, ordinal: int) -> str:
    """The name that format 1 gave to a run's conversation."""
    return (hashlib.sha256(f"{opening}/{ordinal}".encode()).hexdigest() if ordinal else opening)[:16]


def read_details(text: str, digest: str) -> CheckpointDetails:
    """The details of the checkpoint with this text and digest. What is not recognised is passed over."""
    return CheckpointDetails(_words(text), _digest_items(digest))


def _words(text: str) -> QuotedWords:
    task, introduced, rest = text.partition(_INTRODUCTION)
    if not introduced:
        return QuotedWords()
    # The user's words stand outside the fences, each after a label.
    unfenced = _FENCED.split(rest.partition("]")[2])[::2]
    later = [part.strip() for stretch in unfenced for part in _SPEAKER.split(stretch)[1:]]
    earlier = _EARLIER.match(unfenced[0].lstrip())
    return QuotedWords(task.strip(), list(filter(None, later)), int(earlier[1] or 0) if earlier else 0)


def _digest_items(digest: str) -> DigestItems:
    sections = _sections(digest)
    facts = Facts(
        steps=_steps(sections[_STEPS]),
        files_read=_bullets(sections[_FILES_READ]),
        files_changed=_bullets(sections[_FILES_CHANGED]),
        todos=[Todo(m[2], TodoState(m[1])) for line in sections[_TODOS] if (m := _TODO.fullmatch(line))],
        errors=_steps(sections[_ERRORS]),
        last_success=next(iter(_steps(sections[_LAST_SUCCESS])), None),
    )
    return DigestItems(facts)


def _sections(digest: str) -> dict[str, list[str]]:
    """The lines under each heading."""
    sections: dict[str, list[str]] = {heading: [] for heading in _HEADINGS}
    heading = ""
    for line in digest.split("\n"):
        # Excerpts come last and may quote anything, a heading too.
        if line in sections and heading != _EXCERPTS:
            heading = line
        elif heading:
            sections[heading].append(line)
    return sections


def _bullets(lines: list[str]) -> list[str]:
    return [line[2:] for line in lines if line.startswith("- ")]


def _steps(lines: list[str]) -> list[StepFact]:
    steps = []
    for line in lines:
        call, _, outcome = line.partition(" → ")
        if found := _STEP.fullmatch(call):
            failed = outcome.startswith(_FAILED)
            steps.append(StepFact(int(found[1]), found[2], found[3], outcome.removeprefix(_FAILED), failed))
    return steps
