"""Read a model's summary by the headings that it was asked to write under."""

import re

_HEADING = re.compile(
    r"^[#* \d.]{0,8}(task|decisions|progress|blockers|open items|context|next steps|topics)"
    r"[* ]{0,3}(?:[:：][* ]{0,3}|$)",
    re.IGNORECASE | re.MULTILINE,
)
_OTHER_HEADING = re.compile(
    r"^(?:#{1,6} +\S|\*\*[^*\n]{1,60}\*\*:?(?: |$)|[^\W\d][\w ]{0,40}[:：])", re.MULTILINE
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
    """The summary without what stands under these headings. A section ends at any heading, known or not."""
    unwanted = {heading.lower() for heading in headings}
    for found in reversed(list(_HEADING.finditer(summary))):
        if found[1].lower() in unwanted:
            line_end = summary.find("\n", found.end()) % (len(summary) + 1)
            later = (pattern.search(summary, line_end) for pattern in (_HEADING, _OTHER_HEADING))
            end = min((heading.start() for heading in later if heading), default=len(summary))
            summary = summary[: found.start()] + summary[end:]
    return summary.strip()


def topics_of(summary: str) -> list[str]:
    topics = (
        topic.strip(" *.`")[:60]
        for line in section_of(summary, "Topics")
        for topic in re.split("[,;、，]", line)
    )
    return [topic for topic in topics if topic][:8]
