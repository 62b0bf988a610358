"""The known agents, and which of them sent a request from which part of its session."""

import re
from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct

from proxy.agents import (
    aider,
    claude_code,
    cline,
    codex,
    gemini_cli,
    general,
    mini_swe_agent,
    opencode,
    pi,
    qwen_code,
)
from proxy.agents.agent import Agent, Helper, Sessions
from proxy.history.attribution import Conventions
from proxy.history.history import History
from proxy.history.message import Role
from proxy.history.sources import Rule
from proxy.text import label

_SYSTEM_CHARS = 3000
_MODULES = (aider, claude_code, cline, codex, gemini_cli, mini_swe_agent, opencode, pi, qwen_code)
AGENTS: dict[str, Agent] = {module.AGENT.name: module.AGENT for module in _MODULES}
_MARKS = [
    (name, re.compile(value), agent) for agent in AGENTS.values() for name, value in agent.headers.items()
]

MAIN = "main"
_UNKNOWN = Sessions()
_READ_CHARS = 3000
_LAST_MESSAGE_BYTES = 2**15
_ID_CHARS = 8
_SUBAGENT_HEADERS = [
    (header, sessions.id_header if header == sessions.parent_header else header)
    for sessions in (agent.sessions for agent in AGENTS.values())
    for header in (sessions.subagent_header, sessions.parent_header)
    if header
]
"""A header that only a sub-agent sends, and the one that has its id."""


def agent_by_headers(headers: Mapping[str, str]) -> Agent | None:
    return next((a for name, value, a in _MARKS if name in headers and value.match(headers[name])), None)


def agent_by_system_text(text: str) -> Agent | None:
    start = text[:_SYSTEM_CHARS]
    return next((a for a in AGENTS.values() if a.system_text and re.search(a.system_text, start)), None)


@lru_cache(maxsize=64)
def conventions_for(
    agent: Agent | None = None, own_rules: tuple[Rule, ...] = (), output_patterns: tuple[str, ...] = ()
) -> Conventions:
    """The user's own rules, the agent's, and the general ones. An unknown client gets every agent's."""
    agents = [agent] if agent else list(AGENTS.values())
    wrappers = [*general.WRAPPERS, *(wrapper for known in agents for wrapper in known.wrappers)]
    rules = [*own_rules, *(rule for known in agents for rule in known.rules), *general.RULES]
    rules += agent.rules_if_recognised if agent else ()
    rules += general.UNKNOWN_REMINDERS
    sections = tuple(section for known in agents for section in known.sections)
    markers = tuple(marker for known in agents for marker in known.end_markers)
    return Conventions(
        tuple(dict.fromkeys(wrappers)), tuple(dict.fromkeys(rules)), output_patterns, sections, markers
    )


class Sender(Struct, frozen=True):
    """An agent, if it is a known one, and the part of it that is calling."""

    agent: Agent | None = None
    thread: str = MAIN
    helper: Helper | None = None

    @property
    def name(self) -> str:
        return self.agent.name if self.agent else ""

    @property
    def sessions(self) -> Sessions:
        return self.agent.sessions if self.agent else _UNKNOWN


UNKNOWN_SENDER = Sender()


def sender_by_system_text(agent: Agent | None, text: str) -> Sender:
    """The sender as far as the system text shows it. `agent` is the one that the headers name."""
    text = text[:_READ_CHARS]
    # The side calls of an agent that sends no header of its own have no other mark than their text.
    for candidate in [agent] if agent else [known for known in AGENTS.values() if not known.headers]:
        for helper in candidate.sessions.helpers:
            if helper.system and re.search(f"^(?:{helper.system})", text, re.MULTILINE):
                return Sender(candidate, helper.thread, helper)
    return Sender(agent or agent_by_system_text(text))


def with_thread(sender: Sender, history: History, headers: Mapping[str, str]) -> Sender:
    """The sender, with the sub-agent or side call that the headers or the last message show."""
    if name := _subagent_name(sender.sessions, headers):
        return Sender(sender.agent, label(f"subagent {name}"))
    if not sender.helper and (helper := _helper_in(sender.sessions, history, headers)):
        return Sender(sender.agent, helper.thread, helper)
    return sender


def _subagent_name(sessions: Sessions, headers: Mapping[str, str]) -> str:
    for mark, id_header in _SUBAGENT_HEADERS:
        if mark in headers:
            header, pattern = sessions.subagent_name
            found = header and re.search(pattern, headers.get(header, ""))
            return found["name"] if found else headers.get(id_header, "")[-_ID_CHARS:] or "?"
    return ""


def _helper_in(sessions: Sessions, history: History, headers: Mapping[str, str]) -> Helper | None:
    last_text = None
    for helper in sessions.helpers:
        name, value = helper.header
        if name and re.search(value, headers.get(name, "")):
            return helper
        if helper.last_message and history.entries[-1].role in (Role.USER, Role.SYSTEM):
            if last_text is None:
                is_short = history.size_bytes(len(history) - 1, len(history)) < _LAST_MESSAGE_BYTES
                last_text = history.message(len(history) - 1).text if is_short else ""
            if re.search(f"^(?:{helper.last_message})", last_text, re.MULTILINE):
                return helper
    return None
