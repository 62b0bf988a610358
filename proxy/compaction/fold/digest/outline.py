"""The outline: every folded turn in order, with its dialogue and a line for each step or run of steps."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from proxy.activity import Action
from proxy.compaction.fold.digest import tuning
from proxy.compaction.fold.wording import span
from proxy.history.message import Role
from proxy.history.sources import Source
from proxy.history.turn import Turn
from proxy.text.lines import GAP, head_and_tail, one_line, rough_tokens, short_paths

Entry = tuple[int, str]
"""A line or paragraph, and the last turn that it covers."""

_BOOKKEEPING = "updated the to-do list"
_NOT_SHOWN = "dialogue, not shown"
_REPORTER = "Sub-agent's report"
_SOURCE_OUTCOMES = {
    Source.USER: "the user answered",
    Source.INSTRUCTION: "gave an instruction",
    Source.AGENT: "reported back",
}
_ARGUMENT_CHARS, _OUTCOME_CHARS, _CHANGE_CHARS, _NAME_CHARS = 110, 130, 70, 40
_STEPS_IN_TURN = 12
_SAID_TOKENS = 7  # the turn's number and the speaker
_COMMAND_BLOCK = re.compile(r"\s*```[^\n]*\n.*\n```\s*$|\s*<([a-z_]{3,40})>.*</\1>\s*$", re.DOTALL)
_HIT = re.compile(
    r"^(?:\.?[\w/@\[\]][\w./@\[\]-]*/|\./)?([\w@\[][\w.@\[\]-]*\.[A-Za-z]\w{0,6})(?::|-\d|$)", re.MULTILINE
)
_LINE_COUNT = re.compile(r"\d+ lines?(?=$|, ending)")
_VERDICT = re.compile(
    r"(?i)\b(?:pass|fail|ok\b|error|warning|success|done|finish|complet|clean|found|built|total)"
)
_PROGRAM = re.compile(r"\s*(\S+)(?: +-\S+)*+(?: +((?:run +)?[A-Za-z.][\w./:-]*)(?!\S))?")
"""A command's first word, and its sub-command or script."""
_THOUGHT_LABEL = re.compile(r"^\W{0,2}(?:THOUGHT|Thought|DISCUSSION)\W{1,4}(?<=\s)")
_BLANK_LINES = re.compile(r"\n\s*\n")
_RULER = re.compile(r"([=*#_-])\1{3,}")


@dataclass(frozen=True, slots=True, eq=False)
class _Said:
    """An answer, a remark or a report, whole and short."""

    turn: int
    speaker: str
    whole: str
    short: str
    is_remark: bool


class Outline:
    """Outlines one history, for any cut and budget."""

    def __init__(self, turns: Sequence[Turn], actions: Sequence[Sequence[Action]]) -> None:
        self._actions = {turn.number: found for turn, found in zip(turns, actions, strict=True)}
        self._said = [said for turn in turns[1:] for said in _dialogue(turn)]
        self._steps = {turn.number: _step_lines(turn, self._actions[turn.number]) for turn in turns[1:]}

    def whole_tokens(self, folded: int) -> tuple[float, float]:
        """What the dialogue and the steps take, with nothing shortened."""
        return (
            sum(rough_tokens(said.whole) + _SAID_TOKENS for said in self._said if said.turn < folded),
            sum(rough_tokens(lines) + 4 for number, lines in self._steps.items() if number < folded),
        )

    def latest_answers_tokens(self, folded: int) -> float:
        return sum(rough_tokens(said.whole) + _SAID_TOKENS for said in self._latest_answers(folded))

    def _latest_answers(self, folded: int) -> list[_Said]:
        answers = [s for s in self._said if s.turn < folded and not s.is_remark and s.speaker != _REPORTER]
        return answers[: -tuning.RECENT_ANSWERS - 1 : -1]

    def write(
        self, folded: int, breaks: Collection[int], dialogue_tokens: float, steps_tokens: float
    ) -> list[Entry]:
        """The entries for the turns before `folded`. No run of turns goes on past one of `breaks`."""
        said: dict[int, list[str]] = {}
        for one, text in self._fitting_dialogue(folded, dialogue_tokens):
            said.setdefault(one.turn, []).append(f"{one.speaker}: {text}")
        first_detailed, left = folded, steps_tokens
        if self.whole_tokens(folded)[1] > steps_tokens:
            left *= tuning.DETAILED_STEPS_SHARE
        while first_detailed - 1 in self._steps:
            if (left := left - rough_tokens(self._steps[first_detailed - 1]) - 4) < 0:
                break
            first_detailed -= 1
        detailed = list(self._detailed(first_detailed, folded, said, breaks))
        room = steps_tokens - sum(rough_tokens(self._steps[n]) + 4 for n in range(first_detailed, folded))
        entries = [*self._coarse(first_detailed, said, breaks, room), *detailed]
        # The label of the user's words already names such a turn.
        return [(n, text) for n, text in entries if not (n in breaks and text == f"[turn {n}] {_NOT_SHOWN}")]

    def _fitting_dialogue(self, folded: int, budget_tokens: float) -> list[tuple[_Said, str]]:
        """The latest answers whole, since the user refers to them. Then the rest short, then whole."""
        latest_first = [said for said in reversed(self._said) if said.turn < folded]
        answers = [said for said in latest_first if not said.is_remark]
        # A remark that only announces a step says less than the step's own line.
        distinct = {said.whole: said for said in reversed(latest_first) if said.is_remark}.values()
        remarks = sorted(distinct, key=lambda said: (_only_announces(said), -said.turn))
        recent = self._latest_answers(folded)
        wishes = [(said, said.whole) for said in recent] + [(said, said.short) for said in answers]
        wishes += [(said, said.short) for said in remarks] + [
            (said, said.whole) for said in answers + remarks
        ]
        chosen: dict[_Said, str] = {}
        for said, text in wishes:
            had = rough_tokens(chosen[said]) if said in chosen else -_SAID_TOKENS
            if 0 < (cost := rough_tokens(text) - had) <= budget_tokens:
                chosen[said], budget_tokens = text, budget_tokens - cost
        return [(said, chosen[said]) for said in reversed(latest_first) if said in chosen]

    def _detailed(
        self, first: int, end: int, said: dict[int, list[str]], breaks: Collection[int]
    ) -> Iterator[Entry]:
        """A paragraph for each turn. Turns in a row that would read alike share one."""
        start = first
        bodies = {n: self._body(n, said.get(n, [])) for n in range(first, end)}
        for number, body in bodies.items():
            if bodies.get(number + 1) != body or number in breaks:
                yield number, f"[{span(start, number)}] {body}"
                start = number + 1

    def _body(self, number: int, said: list[str]) -> str:
        reports = [text for text in said if text.startswith(_REPORTER)]
        replies = [text for text in said if text not in reports]
        return "\n".join(filter(None, [*replies, self._steps[number], *reports])) or _NOT_SHOWN

    def _coarse(
        self, end: int, said: dict[int, list[str]], breaks: Collection[int], budget_tokens: float
    ) -> list[Entry]:
        """A line for each run of the turns before `end`, with the runs as short as the budget allows."""
        length, names = tuning.SHORTEST_RUN_TURNS, tuning.NAMES_IN_RUN
        while True:
            runs = list(_runs(end, length, breaks))
            lines = [self._run_line(run, names) for run in runs]
            if not names or sum(map(rough_tokens, lines)) <= budget_tokens:
                break
            length, names = (2 * length, names) if len(runs) > len(breaks) + 2 else (length, names // 2)
        entries = []
        for run, line in zip(runs, lines, strict=True):
            spoken = [f"[turn {number}] {text}" for number in run for text in said.get(number, ())]
            if any(map(self._actions.get, run)) or any(number not in said for number in run):
                spoken.insert(0, line)
            entries.append((run[-1], "\n".join(spoken)))
        return entries

    def _run_line(self, run: range, most_names: int) -> str:
        actions = [action for number in run for action in self._actions.get(number, ())]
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
            + (f" and {len(names) - most_names} more" if len(names) > most_names else "")
            for kind, names in kinds.items()
            if names and most_names
        ]
        told = told or [f"{len(actions)} step{'s' * (len(actions) > 1)}" if actions else _NOT_SHOWN]
        if failed := sum(action.outcome.failed for action in actions):
            told.append(f"{failed} failed")
        return f"[{span(run[0], run[-1])}] {'; '.join(told)}"


def _only_announces(said: _Said) -> bool:
    return said.whole.endswith((":", "：")) and ". " not in said.whole


def step_line(action: Action) -> str:
    """A step, and what came of it."""
    if action.is_bookkeeping and not action.outcome.failed:
        return _BOOKKEEPING
    call = f"{action.call.tool} {one_line(short_paths(action.argument[:1000]), _ARGUMENT_CHARS)}".rstrip()
    return f"{call} → {'FAILED: ' * action.outcome.failed}{_outcome(action)}"


def _outcome(action: Action) -> str:
    outcome, edits = action.outcome, action.files.edits
    if action.source in _SOURCE_OUTCOMES:
        return _SOURCE_OUTCOMES[action.source]
    if edits and not outcome.failed and (edits[0].before or edits[0].after):
        before, after = edits[0].before.split("\n"), edits[0].after.split("\n")
        if edits[0].whole:
            return f"wrote {len(after)} lines"
        for verb, lines, others in ("added", after, set(before)), ("removed", before, set(after)):
            if changed := [line for line in lines if line not in others and any(map(str.isalpha, line))]:
                more = f" and more, {len(changed)} lines" if len(changed) > 1 else ""
                return f"{verb} `{one_line(changed[0], _CHANGE_CHARS)}`{more}"
    length = _LINE_COUNT.match(outcome.gist)
    if outcome.failed or action.files.printed or not length or _VERDICT.search(outcome.gist, length.end()):
        return one_line(short_paths(_RULER.sub(" ", outcome.gist)), _OUTCOME_CHARS + 70 * outcome.failed)
    if len(outcome.output) <= _OUTCOME_CHARS:
        return one_line(outcome.output, _OUTCOME_CHARS)
    if files := list(dict.fromkeys(_HIT.findall(outcome.output[:5000]))):
        return f"{length[0]}, naming {', '.join(files[:4])}{' and more' * (len(files) > 4)}"
    start = short_paths(_RULER.sub(" ", outcome.output[:400])).strip().replace("\n", " / ")
    return f"{length[0]}, beginning {one_line(start, _CHANGE_CHARS)}"


def _step_lines(turn: Turn, actions: Sequence[Action]) -> str:
    lines = [line for line, _ in groupby(map(step_line, actions))]
    if len(lines) > _STEPS_IN_TURN:
        lines[_STEPS_IN_TURN - 1 :] = [f"and {len(lines) - _STEPS_IN_TURN + 1} more steps"]
    lines += ["a call was interrupted"] * (len(turn.steps) < len(turn.all_steps))
    media = Counter(m.kind for step in turn.steps if step.result for m in step.result.media if not m.loads)
    lines += [f"with {times} {kind}{'s' * (times > 1)}, folded" for kind, times in media.items()]
    return "\n".join(lines)


def _dialogue(turn: Turn) -> Iterator[_Said]:
    prose = head_and_tail(turn.prose.strip(), tuning.LONGEST_ANSWER_CHARS)
    if any(step.call is None for step in turn.steps):  # the step's line has the command
        thought = _THOUGHT_LABEL.sub("", _COMMAND_BLOCK.sub("", prose, count=1))
        prose = head_and_tail(_BLANK_LINES.sub("\n", thought), tuning.LONGEST_THOUGHT_CHARS)
    if prose:
        name = next((one_line(m.name, _NAME_CHARS) for m in turn.messages if m.role is Role.ASSISTANT), "")
        is_remark = bool(turn.steps) and not turn.user_words
        short = head_and_tail(prose, tuning.SHORT_REMARK_CHARS if is_remark else tuning.SHORT_ANSWER_CHARS)
        speaker = f"Assistant ({name})" if name else "Assistant"
        yield _Said(turn.number, speaker, prose, short.replace(f"\n{GAP}\n", f" {GAP} "), is_remark)
    for report in turn.segments:
        if report.source is Source.AGENT and report.text:
            whole, short = (head_and_tail(report.text, chars, 0.4) for chars in tuning.REPORT_CHARS)
            yield _Said(turn.number, _REPORTER, whole, short, False)


def _runs(end: int, length: int, breaks: Collection[int]) -> Iterator[range]:
    start = 1
    for number in range(1, end):
        if number + 1 in (end, start + length) or number in breaks:
            yield range(start, number + 1)
            start = number + 1


def _file_name(path: str) -> str:
    return one_line(path.rpartition("/")[2], _NAME_CHARS)
