"""What Pleat itself says to the model, in a checkpoint and beside what it unfolds."""

from proxy.history.sources import Segment, Source

MARKER = "pleat:unfold"
MODE_ENDED = "[A mode was set here. It has ended since.]"
END_OF_RECORD = "[End of the record. Carry on from there.]"
OPENS_CHECKPOINT = "[Pleat: the conversation began as above."
SUMMARIZED_SINCE = "[Left out: the summary below covers it.]"
CLIENT_NOTE = "[The client added:]"
PINS = "[The user pinned these words.]"
OUTLINE = "An outline of those turns"
DETAILS = "What those turns showed and left"
RECENT_TURNS = "Recent turns with their tool calls"


def span(first: int, last: int) -> str:
    return f"turn {first}" if first == last else f"turns {first}-{last}"


def introduction(last_folded: int, left_out: int, *, can_unfold: bool) -> str:
    folded = f"turns 1 to {last_folded} are" if last_folded > 1 else "turn 1 is"
    lines = [
        f"{OPENS_CHECKPOINT} To save space, {folded} folded into what follows.",
        "The user's words and instructions below still hold, unless later ones change them.",
    ]
    if left_out:
        lines.append(f"{left_out} of the user's messages found no room.")
    if can_unfold:
        lines.append(
            "Do not guess what a folded turn said. To get it back with your next tool result, write "
            f'{MARKER} N (a turn), {MARKER} N-M or {MARKER} "some words" beside a tool call or in its '
            f"arguments (echo {MARKER} N)."
        )
    return " ".join([*lines, "Carry on from the latest turn.]"])


def summary_title(last_covered: int) -> str:
    covered = span(1, last_covered) if last_covered else "earlier turns"
    return f"A summary of {covered} only. Later turns may have done or changed what it calls open"


def label(segment: Segment, *, latest: bool = False) -> str:
    """The line before the user's words or an instruction. What came in a result says so."""
    where = f"turn {segment.turn}" + (f", in the result of {segment.tool}" if segment.tool else "")
    if segment.source is Source.INSTRUCTION:
        return f"[Instruction in force: {segment.origin or 'a system message'}; {where}]"
    who = f"The user ({segment.speaker})" if segment.speaker else "The user"
    what = (
        f"{who}: {segment.origin};" if segment.origin else f"{who}'s latest message," if latest else f"{who},"
    )
    return f"[{what} {where}]"


def asked(answer: Segment, question: str) -> str:
    verb = "proposed" if answer.origin else "asked"
    return f"[The assistant had {verb}:]\n{question}\n[The answer:]"


def latest_is_above(turn: int) -> str:
    return f"[The user's latest message is that of turn {turn}, above.]"


def media_mark(kind: str, turn: int) -> str:
    return f"[{kind}, folded with turn {turn}]"


def media_left_out(kind: str, turn: int, *, can_unfold: bool) -> str:
    """The mark for an image or file whose turn is otherwise there."""
    way_back = f" Write {MARKER} {turn} beside a tool call to see it." if can_unfold else ""
    return f"[Pleat: the {kind} of turn {turn} is left out to save space.{way_back}]"


def not_shown(segment: Segment, *, can_unfold: bool) -> str:
    way_back = f" {MARKER} {segment.turn} shows it." if can_unfold else ""
    return (
        f"[Too long to repeat here: {segment.origin or 'a system message'}, turn {segment.turn}.{way_back}]"
    )
