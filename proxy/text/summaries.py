"""Read a model's summary by the headings that it was asked to write under."""

import re
from itertools import pairwise

_HEADING = re.compile(
    r"^[#* \d.]{0,8}(task|decisions|progress|blockers|open items|context|next steps|topics)"
    r"[* ]{0,3}(?:[:：][* ]{0,3}|$)",
    re.IGNORECASE | re.MULTILINE,
)


def section_of(summary: str, heading: str) -> list[str]:
    """The lines under one of the summary's headings, without their bullets."""
    parts = _HEADING.split(summary)
    found = {name.lower(): text for name, text in zip(parts[1::2], parts[2::2], strict=True)}
    lines = (
        re.sub(r"^\s*(?:[-*]|\d+[.)])\s+", "", line).strip()
        for line in found.get(heading.lower(), "").split("\n")
    )
    return [line for line in lines if line and line.lower().rstrip(".") != "none"]


def without_sections(summary: str, *headings: str) -> str:
    """The summary without what stands under these headings."""
    found, unwanted = list(_HEADING.finditer(summary)), {heading.lower() for heading in headings}
    starts = [*(heading.start() for heading in found), len(summary)]
    kept = (
        summary[a:b]
        for one, (a, b) in zip(found, pairwise(starts), strict=True)
        if one[1].lower() not in unwanted
    )
    return "".join([summary[: starts[0]], *kept]).strip()


def topics_of(summary: str) -> list[str]:
    topics = (
        topic.strip(" *.`")[:60]
        for line in section_of(summary, "Topics")
        for topic in re.split("[,;、，]", line)
    )
    return [topic for topic in topics if topic][:8]
