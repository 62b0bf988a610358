"""Tool turns as plain text.

Models imitate calls that appear as assistant text, and then stop calling tools. So this text always
stands in a user message, inside a fence that says what it is (`proxy.text.fence`).
"""

from collections.abc import Callable

from proxy import jsonio
from proxy.history.message import ToolCall
from proxy.history.sources import Source, Step
from proxy.history.turn import Turn

_QUOTED_APART = {Source.USER: "the user's answer", Source.INSTRUCTION: "an instruction"}
Shorten = Callable[[str], str]


def turn_text(turn: Turn, shorten: Shorten = str, *, with_notes: bool = False) -> str:
    """A turn's reply, steps and reports as text, without the user's words and instructions.

    `with_notes` keeps what the client added to the results, and the calls that it interrupted.
    """
    lines = [f"[turn {turn.number}]"]
    if turn.prose:
        lines.append(f"The assistant wrote: {shorten(turn.prose)}")
    lines += [
        _step_text(step, shorten, with_notes) for step in (turn.all_steps if with_notes else turn.steps)
    ]
    reports = [
        segment
        for segment in turn.segments
        if segment.source is Source.AGENT and not segment.tool and not with_notes
    ]
    return "\n".join([*lines, *(f"A sub-agent reported: {shorten(report.text)}" for report in reports)])


def _step_text(step: Step, shorten: Shorten, with_notes: bool) -> str:
    lines = [f"The assistant called {step.call.name}{_arguments(step.call, shorten)}"] if step.call else []
    if step.source in (Source.USER, Source.INSTRUCTION):
        lines.append(f"Its result is {_QUOTED_APART[step.source]}, quoted outside this record.")
    elif step.result:
        text = shorten(step.result.text if with_notes else step.output)
        shown = "".join(f"\n[{media.kind}]" for media in step.result.media if not media.loads)
        loaded = f"\nNow loaded: {', '.join(step.result.loads)}" if step.result.loads else ""
        lines.append(f"{'It failed' if step.result.failed else 'Result'}:\n{text}{shown}{loaded}")
    return "\n".join(lines)


def _arguments(call: ToolCall, shorten: Shorten) -> str:
    """A call's arguments without JSON's escapes, which cost tokens and hide the lines of an edit."""
    try:
        lines = _fields(jsonio.loads_exact(call.arguments), "")
    except (ValueError, RecursionError):
        lines = [call.arguments]
    return " with\n" + shorten("\n".join(lines)) if any(lines) else ""


def _fields(value: object, path: str) -> list[str]:
    if isinstance(value, dict):
        return [
            line for key, inner in value.items() for line in _fields(inner, f"{path}.{key}" if path else key)
        ]
    if isinstance(value, list) and any(isinstance(inner, dict | list | str) for inner in value):
        return [line for at, inner in enumerate(value) for line in _fields(inner, f"{path}[{at}]")]
    text = value if isinstance(value, str) else jsonio.dumps(value).decode()
    gap = "\n" if "\n" in text else " "
    return [f"{path}:{gap}{text}" if path else text]
