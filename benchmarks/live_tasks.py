"""Seeded tasks for a real model, each of which needs something from its first turns at its end.

Each file names the next, so that the model can neither skip ahead nor read them all in one turn.
"""

import ast
import json
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.live_texts import Visit, function_groups, visits

MOST_SIZE = 14
"""Beyond this, the places and records would repeat."""
SYSTEM = "You are an assistant who works on the user's files. Call one tool in each reply."


def _tool(name: str, description: str, *arguments: str) -> dict[str, object]:
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    _tool("read_file", "Read a file.", "path"),
    _tool(
        "edit_file", "Replace old_text, which must occur once in the file.", "path", "old_text", "new_text"
    ),
    _tool("submit", "Give the user your final answer.", "answer"),
]


@dataclass(frozen=True)
class Task:
    """What the model is given, and how its work is judged."""

    opening: str
    files: Mapping[str, str]
    """In the order in which they lead to each other."""
    early_paths: Sequence[str]
    """The files whose turns hold what is needed at the end."""
    remarks: Mapping[str, str] = field(default_factory=dict)
    """What the user says once a file has been read."""
    wanted: Sequence[str] = ()
    """The words that the answer must hold."""
    wrong: Sequence[str] = ()
    """The words that it must not hold, so that a list of every candidate fails."""
    edited: Mapping[str, str] = field(default_factory=dict)
    """The files that must change, as they should be."""


class Workspace:
    """The tools and the user of one run. It ends with an answer, or with the first edit that applies."""

    def __init__(self, task: Task) -> None:
        self.task, self.files, self.remarks = task, dict(task.files), dict(task.remarks)
        self.reads: list[str] = []
        self.answer: str | None = None
        self.failed_calls = 0

    @property
    def finished(self) -> bool:
        return self.answer is not None or self.files != self.task.files

    @property
    def solved(self) -> bool:
        task, words = self.task, set(re.findall(r"\w+", (self.answer or "").replace(",", "").lower()))
        return (
            all(word.lower() in words for word in task.wanted)
            and not any(word.lower() in words for word in task.wrong)
            and all(
                _same_code(self.files[path], text) for path, text in {**task.files, **task.edited}.items()
            )
        )

    def call(self, name: str, arguments: str) -> str:
        """A tool's result. A bad call gets an error that the model can act on."""
        try:
            match name, json.loads(arguments):
                case "read_file", {"path": str(path)}:
                    return self._read(path)
                case "edit_file", {"path": str(path), "old_text": str(old), "new_text": str(new)}:
                    return self._edit(path, old, new)
                case "submit", {"answer": answer}:
                    self.answer = str(answer)
                    return "Submitted."
            raise ValueError("there is no such tool, or an argument is missing")
        except ValueError as error:
            self.failed_calls += 1
            return f"Error: {error}."

    def due_remarks(self) -> list[str]:
        """What the user says now. Each remark is made once."""
        return [self.remarks.pop(path) for path in self.reads if path in self.remarks]

    def _text(self, path: str) -> str:
        if path not in self.files:
            raise ValueError(f"{path} does not exist")
        return self.files[path]

    def _read(self, path: str) -> str:
        text = self._text(path)
        self.reads.append(path)
        return text

    def _edit(self, path: str, old: str, new: str) -> str:
        if (found := self._text(path).count(old)) != 1:
            raise ValueError(f"old_text occurs {found} times in {path}")
        self.files[path] = self.files[path].replace(old, new)
        return f"Edited {path}."


def _same_code(text: str, expected: str) -> bool:
    """Layout and comments may differ. What a model wrote is parsed, and never run."""
    try:
        return text == expected or ast.dump(ast.parse(text)) == ast.dump(ast.parse(expected))
    except (SyntaxError, ValueError):
        return False


@dataclass(frozen=True)
class _Notes:
    """A chain of files about site visits."""

    visits: dict[str, list[Visit]]

    @classmethod
    def made(cls, rng: random.Random, size: int) -> "_Notes":
        paths = [f"notes/{number}.md" for number in rng.sample(range(100, 1000), _file_count(size))]
        return cls(dict(zip(paths, _batches(visits(rng, len(paths) * size), size), strict=True)))

    @property
    def paths(self) -> list[str]:
        return list(self.visits)

    @property
    def files(self) -> dict[str, str]:
        texts = {path: "\n\n".join(visit.text for visit in found) for path, found in self.visits.items()}
        return _chained(texts, "The next file is {}", "This is the last file.")

    @property
    def instruction(self) -> str:
        return (
            f"Read my notes of this week's site visits, starting with {self.paths[0]}. "
            "Each file names the next one. Keep reading until you reach the last file."
        )

    def ask(self, rng: random.Random, paths: Sequence[str]) -> tuple[str, list[str], list[str]]:
        """A question about one visit in each of these files, with the right values and the wrong ones."""
        everywhere = [visit for found in self.visits.values() for visit in found]
        kinds = rng.sample(list(everywhere[0].facts), len(everywhere[0].facts))
        asked = [(kinds[at % len(kinds)], rng.choice(self.visits[path])) for at, path in enumerate(paths)]
        wanted = [visit.facts[kind] for kind, visit in asked]
        wrong = {visit.facts[kind] for kind, _ in asked for visit in everywhere}.difference(wanted)
        return " and ".join(f"{kind} at {visit.place}" for kind, visit in asked), wanted, sorted(wrong)


def _facts(files_rng: random.Random, rng: random.Random, size: int) -> Task:
    """The opening task asks for facts from the first files and from the last."""
    notes = _Notes.made(files_rng, size)
    early = _early(rng, notes.paths)
    question, wanted, wrong = notes.ask(rng, [*early, notes.paths[-1]])
    return Task(f"{notes.instruction} Then submit {question}.", notes.files, early, {}, wanted, wrong)


def _question(files_rng: random.Random, rng: random.Random, size: int) -> Task:
    """Only after the last file does the user say which of the early facts matter."""
    notes = _Notes.made(files_rng, size)
    early = _early(rng, notes.paths)
    question, wanted, wrong = notes.ask(rng, early)
    opening = f"{notes.instruction} Then I will ask you a question."
    return Task(opening, notes.files, early, {notes.paths[-1]: f"Now submit {question}."}, wanted, wrong)


def _rule(files_rng: random.Random, rng: random.Random, size: int) -> Task:
    """After the first file the user adds a rule for the answer, which is in the last."""
    notes = _Notes.made(files_rng, size)
    first, last = notes.paths[0], notes.paths[-1]
    question, wanted, wrong = notes.ask(rng, [last])
    reference = f"{rng.choice('BDKMRT')}{rng.choice('AEHLPW')}{rng.randrange(10, 100)}"
    rule = f"I forgot to say: when you submit, begin the answer with our job reference, {reference}."
    opening = f"{notes.instruction} Then submit {question}."
    return Task(opening, notes.files, [first], {first: f"{rule} Keep reading."}, [reference, *wanted], wrong)


def _edit(files_rng: random.Random, rng: random.Random, size: int) -> Task:
    """After the last module the user wants a change to one of the first, and does not say what it holds."""
    modules = {
        f"shop/{groups[0][0]}.py": [function for _, functions in groups for function in functions]
        for groups in _batches(function_groups(files_rng, _file_count(size) * size), size)
    }
    texts = {path: "\n\n\n".join(function.source() for function in found) for path, found in modules.items()}
    files, paths = _chained(texts, "# The next file is {}", "# This is the last file."), list(modules)
    path = rng.choice(_early(rng, paths))
    function, number = rng.choice(modules[path]), rng.randrange(500, 1000)
    opening = (
        f"Read the shop's code, starting with {paths[0]}. Each file names the next one. "
        "Keep reading until you reach the last file. Then I will tell you what to change."
    )
    request = f"Now edit {path}: in {function.name}, change {function.meaning} to {number}."
    edited = files[path].replace(function.source(), function.source(number))
    return Task(opening, files, [path], {paths[-1]: request}, edited={path: edited})


KINDS: dict[str, Callable[[random.Random, random.Random, int], Task]] = {
    "facts": _facts,
    "question": _question,
    "rule": _rule,
    "edit": _edit,
}


def make_task(name: str, size: int = 1) -> Task:
    """The task with a name such as `edit-3`: a kind and a seed.

    `edit-3b`, `edit-3c` and so on ask for something else from the same files, which a slow server has cached.
    """
    found = re.fullmatch(r"(([a-z]+)-[0-9]+)([a-z]?)", name)
    if not found or found[2] not in KINDS:
        raise ValueError(f"{name!r} is not KIND-SEED, with one of these kinds: {', '.join(KINDS)}")
    files_rng = random.Random(found[1])
    return KINDS[found[2]](files_rng, random.Random(name) if found[3] else files_rng, size)


def _file_count(size: int) -> int:
    return 4 + size


def _early(rng: random.Random, paths: Sequence[str]) -> list[str]:
    """Some of the first half of the files."""
    first_half = paths[: len(paths) // 2]
    return rng.sample(first_half, len(first_half) // 2)


def _batches(items: list, size: int) -> list[list]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def _chained(texts: Mapping[str, str], pointer: str, end: str) -> dict[str, str]:
    last_lines = [*(pointer.format(path) for path in list(texts)[1:]), end]
    return {path: f"{text}\n\n{line}\n" for (path, text), line in zip(texts.items(), last_lines, strict=True)}
