"""Tool turns as plain text.

Models imitate calls that appear as assistant text, and then stop calling tools. So this text always
stands in a user message, inside a fence that says what it is (`proxy.text.fence`).
"""

from collections.abc import Callable

from proxy import jsonio
from proxy.history.message import ToolCall
from proxy.history.turn import Step, Turn

Shorten = Callable[[str], str]


def turn_text(turn: Turn, shorten: Shorten = str) -> str:
    """A turn's reply and steps as text, without the user's own words."""
    lines = [f"[turn {turn.number}]"]
    if turn.prose:
        lines.append(f"The assistant wrote: {shorten(turn.prose)}")
    lines += [_step_text(step, shorten) for step in turn.steps]
    return "\n".join(lines)


def _step_text(step: Step, shorten: Shorten) -> str:
    lines = [f"The assistant called {step.call.name}{_arguments(step.call, shorten)}"] if step.call else []
    if step.result:
        shown = "".join(f"\n[{media.kind}]" for media in step.result.media)
        lines.append(
            f"{'It failed' if step.result.failed else 'Result'}:\n{shorten(step.result.text)}{shown}"
        )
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
