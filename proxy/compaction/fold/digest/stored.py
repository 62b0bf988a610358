"""Read a digest back from its text."""

from proxy.activity.facts import Facts, StepFact
from proxy.activity.todos import check_list
from proxy.compaction.fold.digest import layout


def sections_of(digest: str) -> dict[str, list[str]]:
    """The lines under each heading."""
    sections: dict[str, list[str]] = {heading: [] for heading in layout.ORDER}
    heading = ""
    for line in digest.split("\n"):
        # Excerpts come last and may quote anything, a heading too.
        if line in sections and heading != layout.EXCERPTS:
            heading = line
        elif heading and (line or heading == layout.EXCERPTS):
            sections[heading].append(line)
    return sections


def facts_in_digest(digest: str) -> Facts:
    """The facts that fitted its budget. A repeated step appears once."""
    sections = sections_of(digest)
    return Facts(
        steps=_steps(sections[layout.STEPS]),
        files_read=_paths(sections[layout.FILES_READ]),
        files_changed=_paths(sections[layout.FILES_CHANGED]),
        todos=check_list("\n".join(sections[layout.TODOS])),
        errors=_steps(sections[layout.ERRORS]),
        last_success=next(iter(_steps(sections[layout.LAST_SUCCESS])), None),
    )


def _steps(lines: list[str]) -> list[StepFact]:
    return [step for line in lines if (step := layout.read_step(line))]


def _paths(lines: list[str]) -> list[str]:
    return [line[2:] for line in lines if line.startswith("- ")]
