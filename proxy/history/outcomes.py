"""How a step went: its result without the agent's envelope, and whether it failed."""

import re
from dataclasses import dataclass
from itertools import takewhile

from proxy import jsonio
from proxy.history.message import ToolResult
from proxy.text import SCAN_CHARS, head_and_tail, one_line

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

CLEARED = "output cleared by the client"
NO_RESULT = "no result"
_GIST_CHARS = 90
_ERROR_CHARS = 200
_LOOKED_AT_CHARS = 3000
_REFUSAL = re.compile(
    r"\W{0,9}(?:tool_use_error|(?:error|fatal|exception)\b(?![-./\w])|traceback \(|错误|エラー"
    r"|(?:[a-z]{1,20} ){0,2}failed\b|could not |cannot |unable to )",
    re.IGNORECASE,
)
_NOT_RUN = re.compile(
    r"\W{0,9}(?:(?:tool_use_)?error\W{1,6})?"
    r"(?:the user (?:doesn't want to (?:proceed|take)|rejected permission|has specified a rule)"
    r"|[a-z ]{1,20} rejected by user|operation cancelled\]|please always provide exactly one action)",
    re.IGNORECASE,
)
_FAILED_RUN = re.compile(
    r"^(?:Traceback \(most|FAILED\b|(?:--- )?FAIL\b|panic: |fatal: |npm (?:ERR!|error)|error(?:\[\w+\])?: )"
    r"|: (?:command not found|error\b)",
    re.MULTILINE,
)
_STATED_ERROR = re.compile(r"(?:[Ee]rror|Exception|fatal|panic)(?: ?\[?\w{1,20}\]?)?:|^E  |\bFAIL(?:ED)?\b")
_ERROR_WORD = re.compile(
    r"error\b|exception|fail(?:ed|ing|ure)|fatal|panic|denied|not found|no such|错误|失败|エラー", re.I
)
_MATCH = re.compile(r"(?:\S{1,90}[:-])?\d{1,7}[:-]|\S+$|[-+}]")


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


@dataclass(slots=True)
class StepOutcome:
    """How a step went."""

    gist: str
    failed: bool = False
    output: str = ""
    """The tool's own text, out of any JSON envelope and of bounded length."""
    ran: bool = True
    """False where the user or the client turned the call down."""


def outcome_of(result: ToolResult | None, *, ran_command: bool, read_file: bool) -> StepOutcome:
    """Judge a result by the client's error flag, its exit code and its wording."""
    if result is None:
        return StepOutcome(NO_RESULT)
    if result.is_running:
        return StepOutcome("still running", output=result.text)
    if result.cleared:
        return StepOutcome(CLEARED, result.failed)
    output, exit_code = unwrapped(result.text)
    sample = head_and_tail(output, _LOOKED_AT_CHARS)
    if exit_code is None and ran_command and (stated := EXIT_CODE.search(head_and_tail(sample, 400))):
        exit_code = int(stated[1])
    lines = [line for line in map(str.strip, sample.split("\n")) if line and not WRAPPING.match(line)]
    output = without_wrapping(output)
    if exit_code == 1 and not lines and not result.failed:
        return StepOutcome("exit 1, no output")  # How a search says that it found nothing.
    if exit_code is None and lines and _NOT_RUN.match(lines[0]):
        return StepOutcome(_error_gist(lines[:1], None), True, output, ran=False)
    refused = exit_code is None and bool(lines) and _REFUSAL.match(lines[0]) is not None
    refused = refused and not (read_file and len(lines) > 2)  # A file may begin with such words.
    # A pipe hides the exit code of a test run, so its output is believed over a zero.
    broke = ran_command and not read_file and _FAILED_RUN.search(sample) is not None
    if result.failed or exit_code or refused or broke:
        return StepOutcome(_error_gist(lines, exit_code), True, output)
    if not lines:
        return StepOutcome("image" if result.media else "no output", output=output)
    length = (result.text if len(result.text) > SCAN_CHARS else output).rstrip().count("\n") + 1
    if len(lines) <= 2 and not read_file:
        return StepOutcome(one_line(" ".join(lines), _GIST_CHARS), output=output)
    # A build or a test run ends with its verdict. A search ends with one match among many.
    verdict = ran_command and not read_file and len(lines[-1]) <= _GIST_CHARS and not _MATCH.match(lines[-1])
    last = f", ending {one_line(lines[-1], _GIST_CHARS)}" if verdict else ""
    return StepOutcome(f"{length} line{'s' if length > 1 else ''}{last}", output=output)


def _error_gist(lines: list[str], exit_code: int | None) -> str:
    # Python names the error last; compilers and most other tools name the first one first.
    ordered = lines[::-1] if any(line.startswith("Traceback (") for line in lines) else lines
    likely = (line for pattern in (_STATED_ERROR, _ERROR_WORD) for line in ordered if pattern.search(line))
    said = next(likely, lines[-1] if lines else "")
    said = one_line(said.replace("<tool_use_error>", "").replace("</tool_use_error>", ""), _ERROR_CHARS)
    return ", ".join(filter(None, [f"exit {exit_code}" if exit_code else "", said])) or "no output"
