"""Which of an agent's skills a run read, ran or changed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from proxy.activity.actions import Action
from proxy.text.lines import one_line

Use = Literal["read", "ran", "changed"]
_SKILL_TOOLS = frozenset({"skill", "skills"})
_LISTING = frozenset({"list", "search", "find"})
_CHANGING = frozenset({"create", "write", "edit", "update", "patch", "delete", "save", "add", "remove"})
_NAME_KEYS = ("skill", "skillname", "name", "skillid", "command")
_OF_MANIFEST = re.compile(r"(?:^|([^/]{1,200})/)SKILL\.md$", re.IGNORECASE)
# A skill is a folder or a Markdown file. `src/skills/models.py` is a program's own code.
_IN_FOLDER = re.compile(r"(?:^|/)\.?skills/(?:\.\w{1,40}/)?([^/*]{1,200}?)(?:/.|\.md$)", re.IGNORECASE)
_RUN = re.compile(r"(?:^|[;&|] ?)(?:(?:python[\d.]*|uv run|bash|sh|node|bun) )?([\w./~$-]{1,300})")
_NAME_CHARS = 200


@dataclass(frozen=True, slots=True)
class SkillUse:
    """One use of a skill in one turn."""

    skill: str
    use: Use
    turn: int
    path: str
    """Empty where a tool was given the skill's name."""


def find_skills(actions: Sequence[Action]) -> list[SkillUse]:
    return list(dict.fromkeys(use for action in actions for use in _uses(action)))


def _uses(action: Action) -> Iterator[SkillUse]:
    call, files = action.call, action.files
    if call.is_named(_SKILL_TOOLS):
        name = one_line(call.first(*_NAME_KEYS), _NAME_CHARS)
        changes = call.is_named(_CHANGING) or call.first("action").partition("_")[0] in _CHANGING
        if name and not action.outcome.failed and not call.is_named(_LISTING):
            yield SkillUse(name, "changed" if changes else "read", action.turn, "")
        return
    paths: dict[Use, list[str]] = {
        "read": files.read,
        "changed": [edit.path for edit in files.edits],
        "ran": _RUN.findall(call.command.partition("\n")[0][:2000]),
    }
    for use, touched in paths.items():
        for path in touched:
            plain = path.replace("\\", "/")
            if found := _OF_MANIFEST.search(plain) or _IN_FOLDER.search(plain):
                yield SkillUse(one_line(found[1] or "SKILL.md", _NAME_CHARS), use, action.turn, path)
