"""What Pleat itself says to the model, in a checkpoint and beside what it unfolds."""

import re

from proxy.history.message import Media
from proxy.history.sources import Segment, Source
from proxy.text import one_line

MARKER = "pleat:unfold"
BRIDGE = "(A record of the conversation follows.)"
"""The assistant's line between two messages of the user's, where roles must alternate."""
MODE_ENDED = "[A mode was set here. It has ended since.]"
END_OF_RECORD = "[End of the record. Carry on from there.]"
OPENS_CHECKPOINT = "[Pleat: the conversation began as above."
INTRODUCTION = re.compile(r"^\[Pleat: [^\n]* folded\b[^\n]*\]$", re.MULTILINE)
SUMMARIZED_SINCE = "[Left out: the summary below covers it.]"
CLIENT_NOTE = "[The client added:]"
PINS = "[The user pinned these words.]"
OUTLINE = "An outline of those turns"
EXCERPTS = "Files and outputs from those turns, without line numbers; […] marks a gap"
LATE_RESULT = "A result for a tool call that is folded"
RECENT_TURNS = "Recent turns with their tool calls"


def span(first: int, last: int) -> str:
    return f"turn {first}" if first == last else f"turns {first}-{last}"


def introduction(folded: range, left_out: int, unread: range, *, can_unfold: bool) -> str:
    """The first words of a checkpoint, or of a chapter that is added to one."""
    which = f"{span(folded[0], folded[-1])} {'are' if len(folded) > 1 else 'is'}"
    if folded[0] > 1:
        lines, can_unfold = [f"[Pleat: {which} folded too, into what follows."], False
    else:
        lines = [
            f"{OPENS_CHECKPOINT} To save space, {which} folded into what follows.",
            "The user's words and instructions below still hold, unless later ones change them.",
        ]
    if unread:
        lines.append(
            f"No summary has read {span(unread[0], unread[-1])}, so only what is below is known of that."
        )
    if left_out:
        lines.append(f"{left_out} of the user's messages found no room.")
    if can_unfold:
        lines.append(
            "Do not guess what a folded turn said. To get it back with your next tool result, write "
            f'{MARKER} N (a turn), {MARKER} N-M or {MARKER} "some words" beside a tool call or in its '
            f"arguments (echo {MARKER} N)."
        )
    return " ".join(lines) + "]"


def state_title(last_turn: int) -> str:
    return f"Where the work stood after turn {last_turn}"


def summary_title(last_covered: int) -> str:
    covered = span(1, last_covered) if last_covered else "earlier turns"
    return f"A summary of {covered} only. Later turns may have done or changed what it calls open"


def label(segment: Segment) -> str:
    """The line before the user's words or an instruction. What came in a result says so."""
    where = f"turn {segment.turn}" + (f", in the result of {segment.tool}" if segment.tool else "")
    if segment.presumed:
        return f"[The client added, in {where}, what may still hold:]"
    if segment.source is Source.INSTRUCTION:
        return f"[Instruction in force: {segment.origin or 'a system message'}; {where}]"
    who = f"The user ({segment.speaker})" if segment.speaker else "The user"
    return f"[{who}: {segment.origin}; {where}]" if segment.origin else f"[{who}, {where}]"


def asked(answer: Segment, question: str) -> str:
    verb = "proposed" if answer.origin else "asked"
    return f"[The assistant had {verb}:]\n{question}\n[The answer:]"


def latest_again(turn: int) -> str:
    return f"[The user's latest message, of turn {turn}, once more:]"


def latest_is_above(turn: int) -> str:
    return f"[The user's latest message is that of turn {turn}, above.]"


def _named(media: Media) -> str:
    name = one_line(media.name, 200).replace("]", ")")
    return f"{media.kind} {name}" if name else media.kind


def media_mark(media: Media, turn: int) -> str:
    return f"[{_named(media)}, folded with turn {turn}]"


def media_left_out(media: Media, turn: int, *, can_unfold: bool) -> str:
    """The mark for an image or file whose turn is otherwise there."""
    way_back = f" Write {MARKER} {turn} beside a tool call to see it." if can_unfold else ""
    return f"[Pleat: the {_named(media)} of turn {turn} is left out to save space.{way_back}]"


def not_shown(segment: Segment, *, can_unfold: bool) -> str:
    way_back = f" {MARKER} {segment.turn} shows it." if can_unfold else ""
    return (
        f"[Too long to repeat here: {segment.origin or 'a system message'}, turn {segment.turn}.{way_back}]"
    )
