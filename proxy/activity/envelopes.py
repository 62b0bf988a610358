"""Take a tool's own output out of what an agent puts around it."""

import re
from itertools import takewhile

from proxy import jsonio
from proxy.text.lines import SCAN_CHARS, head_and_tail

EXIT_CODE = re.compile(
    r"^\W{0,3}(?:\w{1,10} ){0,3}(?:exit(?:ed with)?[ _]?(?:code|status)|returncode)\W{1,3}(-?\d{1,4})\b",
    re.IGNORECASE | re.MULTILINE,
)
WRAPPING = re.compile(
    r"(?:</?\w{1,20}>(?:-?\d{1,4}</\w{1,20}>)?|output:|script (?:completed|error:)|wall time \d.{0,80}"
    r"|(?:wall time|chunk id|total output lines|original token count):.{0,40}"
    r"|(?:\w{1,10} ){0,3}exit(?:ed with)? ?code:? -?\d{1,4}|\[.{1,400}\] result:|observation:)$",
    re.IGNORECASE,
)
_SCRIPT_HEADER = re.compile(r"Script completed\nWall time [^\n]*\nOutput:\n+")
_SHELL_REPORT = re.compile(
    r"Command: .{0,4000}?\nDirectory: [^\n]*\nOutput: "
    r"(?:\(empty\)(?=\nError: ))?+(?P<output>.*)\nError: [^\n]*"
    r"\nExit Code: (?P<code>-?\d{1,4})\nSignal: [^\n]*\nProcess Group PGID: [^\n]*",
    re.DOTALL,
)
_UNTRUSTED = re.compile(r"<untrusted_context[^>\n]*>\n(?P<inner>.*)\n</untrusted_context>", re.DOTALL)
_SHORT_SHELL_REPORT = re.compile(
    r"Output: (?:\(empty\)(?=\n))?+(?P<output>.*?)(?:\nExit Code: (?P<code>-?\d{1,4}))?"
    r"\nProcess Group PGID: \d+",
    re.DOTALL,
)
_TAGGED_FILE = re.compile(
    r"<path>[^\n]*</path>\n<type>\w+</type>\n<(?P<tag>content|entries)>\n?(?P<inner>.*?)"
    r"(?:\n\((?:End of file|\d+ entries)[^\n]*\))?\n</(?P=tag)>\s*",
    re.DOTALL,
)
_PART_OF_FILE = re.compile(
    r"\s*IMPORTANT: The file content has been truncated\.\n.{0,600}?--- FILE CONTENT \(truncated\) ---\n",
    re.DOTALL,
)


def unwrapped(text: str) -> tuple[str, int | None]:
    """The output and exit code inside an agent's envelope, or else the text as it is."""
    if header := _SCRIPT_HEADER.match(text):  # Codex
        text = text[header.end() :]
    if report := _SHELL_REPORT.match(head_and_tail(text)):  # Qwen Code
        return report["output"], int(report["code"])
    if tagged := _TAGGED_FILE.fullmatch(head_and_tail(text)):  # opencode
        return tagged["inner"].strip("\n"), None
    if wrapped := _UNTRUSTED.fullmatch(head_and_tail(text)):  # Gemini CLI, as are the next two
        text = wrapped["inner"]
    if report := _SHORT_SHELL_REPORT.fullmatch(head_and_tail(text)):
        return report["output"], int(report["code"] or 0)
    if header := _PART_OF_FILE.match(text):
        return head_and_tail(text[header.end() :]), None
    if not text.startswith(("{", '[{"query":')) or len(text) > SCAN_CHARS:
        return head_and_tail(text), None
    try:
        parsed = jsonio.loads(text)
    except ValueError:
        return text, None
    if isinstance(parsed, list):  # Cline
        return _batch_output(list(map(jsonio.as_object, parsed))) or (text, None)
    envelope = jsonio.as_object(parsed)
    fields = jsonio.as_object(envelope.get("metadata")) | envelope
    code = fields.get("exit_code", fields.get("returncode"))
    keys = ("output", "output_head", "output_tail", "stdout", "stderr")
    streams = [part for key in keys if isinstance(part := fields.get(key), str)]
    if streams and isinstance(code, int):
        return "\n".join(streams), code
    return text, None


def _batch_output(results: list[jsonio.JsonObject]) -> tuple[str, int | None] | None:
    """The joined output of several commands or reads, with an exit code if one of them failed."""
    if not all("success" in result for result in results):
        return None
    output = "\n".join(jsonio.as_text(result.get("result") or result.get("error")) for result in results)
    errors = [jsonio.as_text(result.get("error")) for result in results if not result["success"]]
    if not errors:
        return output, None
    stated = EXIT_CODE.search(errors[0])
    return output.removeprefix(f"[{errors[0]}]\n"), int(stated[1]) if stated else 1


def without_wrapping(output: str) -> str:
    """Drops the lines that the agent's own code puts around a command's output."""
    *head, rest = output.split("\n", 5)
    wrapped = len(list(takewhile(WRAPPING.match, head)))
    return "\n".join([*head[wrapped:], rest]).removesuffix("</output>") if wrapped else output
