"""What a tool's output says: whether the step failed, and the gist in one line."""

import re
from dataclasses import dataclass

from proxy.activity.envelopes import EXIT_CODE, WRAPPING, unwrapped, without_wrapping
from proxy.history.message import ToolResult
from proxy.text.lines import SCAN_CHARS, head_and_tail, one_line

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
