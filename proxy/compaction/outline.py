"""The outline of folded turns: what the agent said, and a line for each step or each run of steps."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from proxy import jsonio
from proxy.compaction.packer import Packer
from proxy.compaction.wording import span
from proxy.history.actions import Action
from proxy.history.message import Role
from proxy.history.sources import Source
from proxy.history.turn import Turn
from proxy.text import GAP, head_and_tail, one_line, short_paths

IN_LINE_CHARS = 130
"""A step's line shows an output of this length whole."""
_ARGUMENT_CHARS = {"workspace": 240, "gathering": 2000}
"""A query is hard to write again, and its result means nothing without it."""
_SHORT_CHARS = {"answer": 420, "remark": 200, "report": 1000}
"""The short forms. Their start and their end have the conclusion."""
_NAME_CHARS = 70
_RUNS, _SHORTEST_RUN_TURNS, _NAMES_IN_RUN = 16, 5, 4
"""The coarse outline has about this many lines whatever the length of the history."""

_BY_SOURCE = {
    Source.USER: "the user answered",
    Source.INSTRUCTION: "gave an instruction",
    Source.AGENT: "reported back",
}
_COMMAND_BLOCK = re.compile(r"(?<!\s)\s*+(?:```[^\n]*\n.*\n```|<([a-z_]{3,40})>.*</\1>)\s*$", re.DOTALL)
_HIT = re.compile(
    r"^(?:\.?[\w/@\[\]][\w./@\[\]-]*/|\./)?([\w@\[][\w.@\[\]-]*\.[A-Za-z]\w{0,6})(?::|-\d|$)", re.MULTILINE
)
_LINE_COUNT = re.compile(r"\d+ lines?(?=$|, ending)")
_VERDICT = re.compile(r"(?i)\b(?:pass|fail|ok\b|error|warning|success|done|finish|complet|clean|found|built)")
_PROGRAM = re.compile(r"\s*(\S+)(?: +-\S+)*+(?: +((?:run +)?[A-Za-z.][\w./:-]*)(?!\S))?")
"""A command's first word, and its sub-command or script."""
_THOUGHT_LABEL = re.compile(r"^\W{0,2}(?:THOUGHT|Thought|DISCUSSION)\W{1,4}(?<=\s)")
_RULER = re.compile(r"([=*#_-])\1{3,}")

Kind = Literal["answer", "remark", "steps", "report"]


@dataclass(frozen=True, slots=True, eq=False)
class Note:
    """One thing that the outline can say of a turn, in its short form and whole."""

    turn: int
    kind: Kind
    short: str
    whole: str
    gathers: bool = False
    """Without it, gathered material would be lost or unexplained."""


class Outline:
    """The notes on a stretch of turns, and the outline that a choice of them gives."""

    def __init__(
        self, turns: Sequence[Turn], actions: Sequence[Action], breaks: Collection[int], first_detailed: int
    ) -> None:
        """The user's words will stand after each turn of `breaks`. Earlier workspace steps get no notes."""
        self._turns, self._breaks = turns, breaks
        self._actions: dict[int, list[Action]] = {turn.number: [] for turn in turns}
        for action in actions:
            self._actions[action.turn].append(action)
        self._notes = {
            turn.number: list(_notes_on(turn, self._actions[turn.number]))
            if turn.number >= first_detailed or not _only_works(turn)
            else []
            for turn in turns
        }

    def notes(self, *kinds: Kind) -> list[Note]:
        """The notes of these kinds, the newest first."""
        return [note for notes in reversed(self._notes.values()) for note in notes if note.kind in kinds]

    def entries(self, packer: Packer, *, brief: bool) -> list[tuple[int, str]]:
        """Each paragraph with the last turn that it covers. Steps that the packer does not hold share lines.

        In the `brief` outline, those lines only count the steps between the user's messages.
        """
        names_in_run = 0 if brief else _NAMES_IN_RUN
        length = max(_SHORTEST_RUN_TURNS, len(self._turns) // _RUNS) if names_in_run else len(self._turns)
        entries: list[tuple[int, str]] = []
        run: list[int] = []
        said: list[str] = []

        def end_run() -> None:
            if run:
                entries.append((run[-1], "\n".join([self._run_line(run, names_in_run), *said])))
            run.clear()
            said.clear()

        for number, notes in self._notes.items():
            body = "\n".join(packer.text(note) for note in notes if note in packer)
            is_bare = not notes and self._turns[number - self._turns[0].number].all_steps
            if is_bare or any(note.kind == "steps" and note not in packer for note in notes):
                run.append(number)
                said += [f"[turn {number}] {body}"] if body else []
            else:
                end_run()
                entries += [(number, f"[turn {number}] {body}")] if body else []
            if len(run) == length or number in self._breaks:
                end_run()
        end_run()
        return list(_without_repeats(entries, self._breaks))

    def _run_line(self, run: Sequence[int], most_names: int) -> str:
        actions = [action for number in run for action in self._actions[number]]
        kinds: dict[str, Counter[str]] = {"read": Counter(), "changed": Counter(), "ran": Counter()}
        for action in actions:
            kinds["changed"].update(_file_name(edit.path) for edit in action.files.edits)
            kinds["read"].update(map(_file_name, action.files.read))
            if not (action.files.edits or action.files.read or action.is_bookkeeping):
                program = _PROGRAM.match(action.argument[:300]) if action.call.command else None
                words = " ".join(filter(None, program.groups())) if program else action.call.tool
                kinds["ran"][one_line(words, _NAME_CHARS)] += 1
        told = [
            f"{kind} {', '.join(name for name, _ in names.most_common(most_names))}"
            + (" and others" if len(names) > most_names else "")
            for kind, names in kinds.items()
            if names and most_names
        ]
        told = told or [_several(len(actions), "step") if actions else "steps"]
        if failed := sum(action.outcome.failed for action in actions):
            told.append(f"{failed} failed")
        return f"[{span(run[0], run[-1])}] {'; '.join(told)}"


def _without_repeats(
    entries: Sequence[tuple[int, str]], breaks: Collection[int]
) -> Iterator[tuple[int, str]]:
    """The entries, with one for turns in a row that read alike."""
    first = 0
    for (number, text), following in zip(entries, [*entries[1:], None], strict=False):
        body = text.removeprefix(f"[turn {number}] ")
        if following == (number + 1, f"[turn {number + 1}] {body}") and number not in breaks:
            first = first or number
        else:
            yield number, f"[{span(first, number)}] {body}" if first else text
            first = 0


def _only_works(turn: Turn) -> bool:
    """Whether a turn has nothing but steps in the workspace."""
    return bool(turn.steps) and not turn.segments and not any(action.gathers for action in turn.actions)


def _notes_on(turn: Turn, actions: Sequence[Action]) -> Iterator[Note]:
    prose = head_and_tail(turn.prose.strip())
    if any(step.call is None for step in turn.steps):  # the step's line has the command
        prose = _THOUGHT_LABEL.sub("", _COMMAND_BLOCK.sub("", prose, count=1))
    is_remark = bool(turn.steps) and not turn.user_words
    # A remark that only announces a step says less than the step's own line.
    if prose and not (is_remark and prose.endswith((":", "：")) and ". " not in prose):
        name = next((one_line(m.name, _NAME_CHARS) for m in turn.messages if m.role is Role.ASSISTANT), "")
        yield _said(
            turn.number,
            "remark" if is_remark else "answer",
            f"Assistant ({name})" if name else "Assistant",
            prose,
        )
    if turn.all_steps:
        lines: list[str] = []
        lines += ["a call was interrupted"] if len(turn.steps) < len(turn.all_steps) else []
        media = Counter(
            m.kind for step in turn.steps if step.result for m in step.result.media if not m.loads
        )
        lines += [f"with {_several(times, kind)}, folded" for kind, times in media.items()]
        short, whole = (
            "\n".join(
                [*(line for line, _ in groupby(step_line(action, whole=whole) for action in actions)), *lines]
            )
            for whole in (False, True)
        )
        yield Note(turn.number, "steps", short, whole, any(action.gathers for action in actions))
    for report in turn.segments:
        if report.source is Source.AGENT and report.text:
            yield _said(turn.number, "report", "Sub-agent's report", report.text)


def _said(turn: int, kind: Kind, speaker: str, text: str) -> Note:
    short = head_and_tail(text, _SHORT_CHARS[kind]).replace(f"\n{GAP}\n", f" {GAP} ")
    short = " ".join(short.split()) if kind == "remark" else short
    return Note(turn, kind, f"{speaker}: {short}", f"{speaker}: {text}", gathers=kind == "report")


def call_words(action: Action) -> str:
    """A step's tool, and what it was given."""
    call = action.call
    if not action.gathers or action.source is Source.AGENT:
        given = one_line(short_paths(action.argument[:1000]), _ARGUMENT_CHARS["workspace"])
    else:
        arguments = call.command or jsonio.dumps(call.given).decode(errors="replace").removeprefix("{}")
        given = one_line(arguments, _ARGUMENT_CHARS["gathering"])
    return f"{call.tool} {given}".rstrip()


def step_line(action: Action, *, whole: bool = False) -> str:
    """A step, and what came of it. With `whole`, a script is there as it was written."""
    if action.is_bookkeeping and not action.outcome.failed:
        return "updated the to-do list"
    is_script = whole and len(action.argument) > _ARGUMENT_CHARS["workspace"] and not action.files.edits
    call = (
        f"{action.call.tool} {head_and_tail(action.argument, 4000)}\n"
        if is_script
        else f"{call_words(action)} "
    )
    return f"{call}→ {'FAILED: ' if action.outcome.failed else ''}{_outcome(action)}"


def _outcome(action: Action) -> str:
    outcome, edits = action.outcome, action.files.edits
    if action.source in _BY_SOURCE:
        return _BY_SOURCE[action.source]
    if outcome.failed:
        return short_paths(_RULER.sub(" ", outcome.gist))
    if edits and (edits[0].before or edits[0].after):
        before, after = edits[0].before.split("\n"), edits[0].after.split("\n")
        if edits[0].whole:
            return f"wrote {_several(len(after), 'line')}"
        for verb, lines, others in ("added", after, set(before)), ("removed", before, set(after)):
            if changed := [line for line in lines if line not in others and any(map(str.isalpha, line))]:
                more = f" and more, {len(changed)} lines" if len(changed) > 1 else ""
                return f"{verb} `{one_line(changed[0], _NAME_CHARS)}`{more}"
    if action.files.printed or (edits and not action.call.command) or not outcome.output.strip():
        return outcome.gist
    if len(outcome.output) <= IN_LINE_CHARS:
        return one_line(outcome.output, IN_LINE_CHARS)
    if action.gathers:  # its first words are as likely a banner as an answer
        return f"{len(outcome.output):,} characters"
    length = _LINE_COUNT.match(outcome.gist)
    if not length or _VERDICT.search(outcome.gist, length.end()):
        return one_line(short_paths(_RULER.sub(" ", outcome.gist)), IN_LINE_CHARS)
    if files := list(dict.fromkeys(_HIT.findall(outcome.output[:5000]))):
        more = " and others" if len(files) > _NAMES_IN_RUN else ""
        return f"{length[0]}, naming {', '.join(files[:_NAMES_IN_RUN])}{more}"
    return length[0]


def _several(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _file_name(path: str) -> str:
    return one_line(path.rpartition("/")[2], _NAME_CHARS)
