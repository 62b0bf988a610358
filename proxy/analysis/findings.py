"""What was found in a run, in words. The same lines go to the terminal, the files and the model."""

from collections.abc import Callable

from proxy.jsonio import JsonObject
from proxy.text import markdown

_MOST_FOR_MODEL = 10
Quote = Callable[[str], str]
"""Sets the conversation's own text apart."""


def finding_lines(run: JsonObject, quote: Quote = str) -> dict[str, list[str]]:
    return {
        "Tool errors": [
            f"Turn {step['turn']}: {quote(step['tool'] + ' ' + step['argument'])}: {quote(step['outcome'])}"
            for step in run["tool_errors"]
        ],
        "Loops": [_loop_line(loop, quote) for loop in run["loops"]],
        "Skills": [
            f"Turn {use['turn']}: {use['use']} {quote(use['skill'])}"
            + (f" ({quote(use['path'])})" if use["path"] else "")
            for use in run["skills"]
        ],
        "Files changed": [quote(path) for path in run["files_changed"]],
    }


def verdict(run: JsonObject) -> str:
    """What the evaluation harness said, if anything."""
    said = [] if run["score"] is None else [f"score {run['score']:g}"]
    return ", ".join(said + {None: [], True: ["succeeded"], False: ["failed"]}[run["success"]])


def for_model(run: JsonObject) -> str:
    lines = [f"It has {len(run['trajectory'])} turns. An evaluation says: {verdict(run) or 'nothing'}."]
    for heading, found in finding_lines(run).items():
        lines += [f"{heading} ({len(found)}):", *found[-_MOST_FOR_MODEL:]] if found else []
    return "\n".join(lines)


def as_markdown(run: JsonObject) -> str:
    sections = {}
    if run["account"]:
        sections[f"Account by {markdown.code(run['account_model'])}"] = markdown.block(run["account"])
    sections |= {name: markdown.bullets(found) for name, found in finding_lines(run, markdown.code).items()}
    facts = [f"Model {markdown.code(run['model'])}", f"{len(run['trajectory'])} turns", verdict(run)]
    lead = ", ".join(filter(None, facts)) + "."
    return markdown.document(f"Analysis: {markdown.code(run['conversation'])}", lead, sections)


def _loop_line(loop: JsonObject, quote: Quote) -> str:
    steps = ", then ".join(map(quote, loop["steps"]))
    how = "ran {} times in a row to the same effect" if loop["kind"] == "cycle" else "failed alike {} times"
    return f"Turns {loop['first_turn']} to {loop['last_turn']}: {steps} {how.format(loop['times'])}"
