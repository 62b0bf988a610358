"""Which agent sent a call, and on which thread of its session."""

import re
from collections.abc import Mapping

from msgspec import Struct

from proxy.agents import AGENTS, Agent, Helper, Sessions, agent_by_headers, agent_by_system_text
from proxy.bounded import BoundedCache
from proxy.history.message import Role
from proxy.spend.labels import label
from proxy.wire.request import Request

MAIN = "main"
_UNKNOWN = Sessions()
_READ_CHARS = 3000
_LAST_MESSAGE_BYTES = 2**15
_ID_CHARS = 8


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


class Senders:
    """Recognises senders. A system text is read once."""

    def __init__(self) -> None:
        self._by_system: BoundedCache[tuple[Agent | None, bytes], Sender] = BoundedCache(2**21)

    def of(self, request: Request, headers: Mapping[str, str]) -> Sender:
        agent, system = agent_by_headers(headers), system_key(request)
        if (sender := self._by_system.get((agent, system))) is None:
            sender = _by_system_text(agent, request.system_text()[:_READ_CHARS])
            self._by_system.put((agent, system), sender)
        if name := _subagent_name(sender.sessions, headers):
            return Sender(sender.agent, label(f"subagent {name}"))
        if helper := sender.helper or _helper_in(sender.sessions, request, headers):
            return Sender(sender.agent, helper.thread, helper)
        return sender


def system_key(request: Request) -> bytes:
    """Equal for requests with the same system text."""
    leading = request.history.entries[: request.history.leading]
    return b"".join([entry.fingerprint for entry in (request.system, *leading) if entry])


def _by_system_text(agent: Agent | None, text: str) -> Sender:
    # The side calls of an agent that sends no header of its own have no other mark than their text.
    for one in [agent] if agent else [one for one in AGENTS.values() if not one.headers]:
        for helper in one.sessions.helpers:
            if helper.system and re.search(f"^(?:{helper.system})", text, re.MULTILINE):
                return Sender(one, helper.thread, helper)
    return Sender(agent or agent_by_system_text(text))


_SUBAGENT_HEADERS = [
    (header, sessions.id_header if header == sessions.parent_header else header)
    for sessions in (agent.sessions for agent in AGENTS.values())
    for header in (sessions.subagent_header, sessions.parent_header)
    if header
]
"""A header that only a sub-agent sends, and the one that has its id."""


def _subagent_name(sessions: Sessions, headers: Mapping[str, str]) -> str:
    for mark, id_header in _SUBAGENT_HEADERS:
        if mark in headers:
            header, pattern = sessions.subagent_name
            found = header and re.search(pattern, headers.get(header, ""))
            return found["name"] if found else headers.get(id_header, "")[-_ID_CHARS:] or "?"
    return ""


def _helper_in(sessions: Sessions, request: Request, headers: Mapping[str, str]) -> Helper | None:
    history, last_text = request.history, None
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
