"""Rules that hold for any client: the names and wordings that many agents and frameworks share."""

import re

from proxy.history.sources import Place, Rule, Source
from proxy.settings import Settings

WRAPPERS = ("system-reminder",)
SESSION_HEADERS = ("x-session-id", "session-id", "session_id")
OWN_SUMMARY = (
    r"(?i)\W*(?:this session is being continued|(?:(?:here|this|below|the following) is )?(?:an? |the )?"
    r"(?:summary of (?:the |our |your )?(?:previous |earlier |prior )?(?:conversation|session|work)"
    r"|(?:(?:previous|earlier|prior) )?(?:conversation|session|context) summary|summary so far))"
)
"""How a client's own summary begins, where it stands in place of the history."""

_QUESTION = ("question", "questions", "label", "options", "choices", "prompt", "message", "query", "text")
_NAME = r'"(?:skill|skill_?name|name)"\s*:\s*"(?P<name>[^"]{1,200})"|\Z'
_RULE_FILE = r"(?P<name>[^\s\"']{0,300}\b(?:SKILL|AGENTS|CLAUDE|GEMINI|QWEN)\.md)"

RULES = (
    Rule(
        Source.NOTE,
        Place.RESULT,
        # A bare "cancelled" is as likely the state of an order.
        r"(?i:\W*(?:error\W+)?(?:"
        r"(?:(?:the|this|tool|call|use|execution|request|operation|command|was|has|been)\W+){0,5}"
        r"(?:cancell?ed|aborted|interrupted)\W+(?:by\W+(?:the\W+)?user|before\W+execution)"
        r"|tool\W+(?:call|use|execution)\W+(?:was\W+)?(?:cancell?ed|aborted|interrupted)"
        r"|(?:the\W+)?user\W+(?:cancell?ed|aborted|interrupted)\W+(?:the\W+|this\W+)?(?:tool|command|call)"
        r")).{0,120}$",
        says="interrupted",
    ),
    Rule(
        Source.NOTE,
        Place.RESULT,
        r"(?i:[^\n]{0,400}?\bunchanged\W+since\W+(?:your\W+|the\W+)?last\W+read).{0,600}$",
        says="unchanged",
    ),
    Rule(
        Source.USER,
        Place.RESULT,
        tools=r"(?i:ask_?(?:the_?)?(?:user|human)\w*|ask_?(?:follow_?up_?)?questions?|questions?|human"
        r"|(?:request|get)_?(?:user|human)_?input)",
        asked_in=_QUESTION,
    ),
    Rule(
        Source.INSTRUCTION,
        Place.RESULT,
        tools=r"(?i:(?:load|use|activate|read|get)?_?skills?(?:_view)?)",
        arguments=_NAME,
        origin="the skill {name}",
        slot="skill {arguments}",
    ),
    Rule(
        Source.INSTRUCTION,
        Place.RESULT,
        tools=r"(?i:read|read_?file|view|view_?file)",
        arguments=rf'"{_RULE_FILE}"',
        origin="the file {name}",
        slot="file {arguments}",
    ),
    Rule(
        Source.AGENT,
        Place.RESULT,
        tools=r"(?i:task|agent|(?:run_|call_|spawn_)?sub_?agents?|delegate(?:_\w+)?)",
        origin="a sub-agent's report",
    ),
    Rule(
        Source.OUTPUT,
        Place.USER,
        r"(?i:<(?:output|stdout|observation|function_results?|tool[_-]?(?:result|response|output)s?)[\s>]"
        r"|(?:observation|tool (?:output|result|response)|code output|command output)(?: \d+)?:"
        r"|execution result of |exit ?code: -?\d|call id: \S+\s+observation:"
        r'|\{\s*"(?:returncode|exit_code|stdout)"\s*:)',
    ),
)
UNKNOWN_REMINDERS = (
    Rule(Source.INSTRUCTION, Place.MESSAGE, wrapper="system-reminder", presumed=True),
    Rule(Source.INSTRUCTION, Place.RESULT_END, wrapper="system-reminder", tools="(?i:read)", presumed=True),
)
"""Agents reword their reminders often, so one that no other rule knows is kept."""


def rules_in(settings: Settings) -> tuple[Rule, ...]:
    """The rules that the settings add."""

    def tools(names: tuple[str, ...]) -> str:
        return "|".join(map(re.escape, names)) or "(?!)"

    answers, instructions = tools(settings.user_answer_tools), tools(settings.instruction_tools)
    return (
        Rule(Source.USER, Place.RESULT, tools=answers, asked_in=_QUESTION),
        Rule(Source.INSTRUCTION, Place.RESULT, tools=instructions, origin="rules", slot="rules {arguments}"),
        *(Rule(Source.NOTE, Place.MESSAGE, pattern) for pattern in settings.note_patterns),
    )
